"""Transcription over HTTP with the `openai` package, on whisper-tiny and Piper's speech. Also speech in chat."""

import base64
import re
from pathlib import Path

import numpy as np
import openai
import pytest
from openai.types import audio as replies

from stagegraph import Graph, Pipeline, RequestError
from stagegraph.client import Client
from tests.support.api_client import CHAT, sse_events
from tests.support.audio.files import KINDS, encode, wav
from tests.support.models import tiny_lm
from tests.support.models.whisper_stages import STORY, speech
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import refused_param
from tests.support.texts.chapter import read_cues

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("transcription")]

ROUTE, TINY, RATE = "/v1/audio/transcriptions", "openai/whisper-tiny", 16_000
SENTENCE, OTHER = STORY[5], STORY[7]
GAP_S = 70


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    chat = tiny_lm.save_lm(tmp_path_factory.mktemp("lm"))
    with serve_in_process(model=str(chat), transcription_model=TINY, max_body_mb=1) as client:
        client.openai = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="none", max_retries=0)
        yield client


@pytest.fixture(scope="module")
def clip():
    return speech(SENTENCE)[0]


@pytest.fixture(scope="module")
def long():
    """Two sentences far apart, in a file over `max_body_mb`, and their words' true times."""
    (first, early), (second, late) = speech(SENTENCE), speech(OTHER)
    file = wav(np.r_[first, np.zeros(GAP_S * RATE), second])
    return file, np.r_[early, late + len(first) / RATE + GAP_S]


def plain(text):
    return re.findall(r"[a-z]+", text.lower())


def create(api, file, model="whisper-1", **fields):
    return api.openai.audio.transcriptions.create(file=("a", file), model=model, **fields)


def valid(reply, kind):
    """The package checks no reply by itself."""
    return kind.model_validate(reply.to_dict())


def test_json_and_a_stream_have_the_same_text_and_logprobs(api, long):
    whole = valid(create(api, long[0], "gpt-4o-mini-transcribe", include=["logprobs"]), replies.Transcription)
    assert plain(whole.text) == plain(f"{SENTENCE} {OTHER}")
    assert (whole.usage.seconds, whole.languages[0].code) == (-(-(len(long[0]) - 44) // (2 * RATE)), "en")
    assert "".join(each.token for each in whole.logprobs) == f" {whole.text}"
    *deltas, done = create(api, long[0], "gpt-transcribe", stream=True)
    assert len(deltas) == 2
    assert "".join(valid(each, replies.TranscriptionTextDeltaEvent).delta for each in deltas) == whole.text
    assert valid(done, replies.TranscriptionTextDoneEvent).text == whole.text


def test_words_and_segments_have_the_recordings_times(api, long):
    file, true = long
    reply = create(api, file, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    reply = valid(reply, replies.TranscriptionVerbose)
    assert (reply.language, reply.duration) == ("english", pytest.approx(true[-1, 1], abs=0.5))
    np.testing.assert_allclose([word.start for word in reply.words], true[:, 0], atol=0.3)
    last = len(SENTENCE.split()) - 1
    sentences = [(true[0, 0], true[last, 1]), (true[last + 1, 0], true[-1, 1])]
    np.testing.assert_allclose([(each.start, each.end) for each in reply.segments], sentences, atol=0.3)
    assert " ".join(word.word for word in reply.words) == reply.text


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_subtitles(api, clip, kind):
    subtitles = create(api, wav(np.r_[np.zeros(5 * RATE), clip]), response_format=kind)
    [(start_ms, _, text)] = read_cues(subtitles)
    assert (plain(text), start_ms) == (plain(SENTENCE), pytest.approx(5650, abs=200))
    assert subtitles.startswith("WEBVTT") == (kind == "vtt")


def test_a_translation_of_a_quiet_browser_recording_in_opposite_phase(api, clip):
    file = ("blob", encode(np.outer([0.02, -0.02], clip), "chrome"))
    text = api.openai.audio.translations.create(file=file, model="whisper-1", response_format="text")
    assert plain(text) == plain(SENTENCE)


@pytest.mark.long
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_file_gives_the_words(api, clip, kind):
    assert plain(create(api, encode(clip, kind)).text) == plain(SENTENCE)


@pytest.mark.parametrize("level", [0, 0.001, 0.1])
def test_silence_and_noise_give_no_words(api, level):
    file = wav(np.random.default_rng(0).normal(0, level, 10 * RATE))
    assert create(api, file).text == ""
    assert create(api, file, response_format="vtt") == "WEBVTT\n\n"
    assert create(api, file, response_format="verbose_json").segments == []
    assert [(event.type, event.text) for event in create(api, file, stream=True)] == [("transcript.text.done", "")]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": "diarized_json"},
        {"known_speaker_names[]": "Ada"},
        {"language": "klingon"},
        {"languages[]": ["en", "de"]},
        {"keywords[]": ["some words"] * 100},
        {"temperature": "2"},
        {"timestamp_granularities[]": "word"},
        {"stream": "true", "response_format": "srt"},
        {"chunking_strategy[type]": "semantic"},
        {"use_beam_search": "true"},
        {"to_language": "de"},
        {"task": "translate"},
        {"model": "another"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_be_honoured_is_refused_by_name(api, fields):
    reply = api.post(ROUTE, data=fields, files={"file": wav(np.zeros(RATE))})
    assert refused_param(reply) == next(iter(fields)).partition("[")[0]


def test_bad_files_are_refused_and_json_may_bring_one(api, clip):
    assert refused_param(api.post(ROUTE, data={"language": "en"}, files={"other": b"a"})) == "file"
    assert "truncated" in api.post(ROUTE, data={"stream": "true"}, files={"file": wav(clip)[:-9000]}).text
    assert "at most 8 MiB" in api.post(ROUTE, files={"file": wav(np.zeros(270 * RATE))}).text
    fields = {"file": base64.b64encode(wav(clip)).decode(), "language": "en-US", "stream": True, "colour": 1}
    reply = api.post(ROUTE, json=fields)
    assert plain(sse_events(reply.text.removesuffix("data: [DONE]\n\n"))[-1]["text"]) == plain(SENTENCE)
    assert reply.headers["x-ignored-fields"] == "colour"


def test_chat_reads_speech_as_it_would_its_transcript(api, clip):
    def answers(part, text="text"):
        content = [{"type": text, "text": "Listen:"}, part]
        return [{"role": "user", "content": content}]

    def chat(part):
        reply = api.openai.chat.completions.create(model="gpt-4o", messages=answers(part), n=2, seed=1, max_tokens=6)
        return [choice.message.content for choice in reply.choices], reply.usage.prompt_tokens

    spoken = {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav(clip)).decode(), "format": "wav"}}
    written = chat({"type": "text", "text": create(api, wav(clip)).text})
    assert chat(spoken) == written != chat({"type": "text", "text": ""})
    response = api.openai.responses.create(model="gpt-4o", input=answers(spoken, "input_text"), max_output_tokens=2)
    assert response.usage.input_tokens == written[1]
    broken = api.post(CHAT, json={"messages": answers({"type": "input_audio", "input_audio": {"data": "AAAA"}})})
    assert (refused_param(broken), "input_audio: is damaged" in broken.text) == ("messages", True)


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"n": 2}], ids=str)
def test_chat_refuses_a_recording_with_no_speech(api, more):
    silence = {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav(np.zeros(RATE))).decode()}}
    reply = api.post(CHAT, json={"messages": [{"role": "user", "content": [silence]}], "max_tokens": 2, **more})
    assert (refused_param(reply), "no speech" in reply.text) == ("messages", True)


def test_chat_names_raw_samples_as_the_cause(api):
    raw = {"type": "input_audio", "input_audio": {"data": "AAAA" * 999, "format": "pcm16"}}
    assert "raw samples" in api.post(CHAT, json={"messages": [{"role": "user", "content": [raw]}]}).text


def test_a_long_prompt_is_read_from_its_end(api, clip):
    replies = [
        create(api, wav(clip), prompt=start + " ".join(STORY) * 3, language="en", include=["logprobs"])
        for start in ("", "An earlier chunk. " * 1000)
    ]
    assert replies[0].logprobs
    assert replies[0].logprobs == replies[1].logprobs


def test_the_client_a_pipeline_and_a_graphs_handle_transcribe(api, clip, tmp_path):
    (path := tmp_path / "clip.mp3").write_bytes(encode(clip, "mp3"))
    graph = Graph()
    ears = graph.model(TINY, name="ears")

    @graph.flow
    async def hear(name: str) -> str:
        return await ears.transcribe(Path(name), response_format="text")

    with Client(str(api.base_url)) as client, Pipeline(graph) as pipeline:
        texts = [client.transcribe(path)["text"], pipeline.transcribe(path, response_format="text")]
        assert [*map(plain, [*texts, pipeline.flow("hear", name=str(path))])] == [plain(SENTENCE)] * 3
        with pytest.raises(RequestError, match="file: is empty"):
            pipeline.transcribe(b"")


@pytest.mark.parametrize("pause_s", [0.5, 3])
def test_a_far_speaker_is_heard_after_a_near_one(api, clip, pause_s):
    far = speech(OTHER)[0]
    wave = np.r_[clip, np.zeros(round(pause_s * RATE)), far * 10 ** (-50 / 20) / abs(far).max()]
    assert plain(create(api, wav(wave)).text) == plain(f"{SENTENCE} {OTHER}")
