"""The speech routes over tiny Qwen3-TTS checkpoints: named, uploaded and endless voices."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import httpx
import numpy as np
import openai
import pytest

from graph.media import audio_files
from graph.storage.voice_store import VoiceStore
from stages.speech.audio import to_pcm
from tests.support.api_client import sse_events, wait_until
from tests.support.models.tiny_speech import WIDTH, save_qwen3_aligner, save_qwen3_tts
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import (
    SPEECH,
    VOICES,
    SpeechSocket,
    audio_url,
    post_speech,
    recording,
    refused_param,
    same_audio,
    samples,
    speech_samples,
    stream_speech,
    tone,
    upload_voice,
)

pytestmark = pytest.mark.slow

TEXT = "Hello there. Good day."


def written(wave, container, codec, rate=24_000, layout="mono"):
    buffer = io.BytesIO()
    with av.open(buffer, "w", container) as file:
        stream = file.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.stack([wave] * (1 + (layout == "stereo"))), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    model, aligner = save_qwen3_tts(tmp_path_factory.mktemp("tts")), save_qwen3_aligner(tmp_path_factory.mktemp("al"))
    with serve_in_process(model=str(model), aligner=str(aligner)) as api:
        yield api


@pytest.fixture(scope="module")
def cloning(tmp_path_factory):
    model, folder = save_qwen3_tts(tmp_path_factory.mktemp("base"), "Base", endless=True), tmp_path_factory.mktemp("v")
    with serve_in_process(model=str(model), aligner="none", voices_dir=folder) as api:
        api.folder = folder
        yield api


def test_four_voices_at_once_equal_their_solo_runs_however_delivered(named):
    orders = list(zip(("One.", "Two more.", TEXT, "And a fourth."), ("Vivian", "ryan", "serena", "eric"), strict=True))
    alone = [speech_samples(named, text, voice=voice) for text, voice in orders]
    with ThreadPoolExecutor(4) as pool:
        together = pool.map(
            lambda order: stream_speech(named, order[0], voice=order[1], response_format="pcm")[0], orders
        )
    assert all(map(same_audio, alone, map(samples, together)))
    assert same_audio(alone[0], speech_samples(named, "One.", voice="alloy", task_type="CustomVoice"))


def test_each_field_reaches_the_talker(named):
    changes = [{}, {"seed": 2}, {"speaker": "aiden"}, {"language": "de"}, {"instructions": "Softly."}, {"top_k": 2}]
    assert len({post_speech(named, TEXT, **change).content for change in changes}) == len(changes)
    assert same_audio(
        speech_samples(named, TEXT, temperature=0), speech_samples(named, TEXT, seed=2, extra_params={"temperature": 0})
    )
    assert len(speech_samples(named, TEXT, speed=2)) == pytest.approx(len(speech_samples(named, TEXT)) / 2, rel=0.1)
    for field, value in (("temperature", "hot"), ("language", "klingon"), ("ref_audio", audio_url(recording()))):
        assert refused_param(named.post(SPEECH, json={"input": TEXT, field: value})) == field


@pytest.mark.parametrize("delivery", [None, "audio", "sse"])
def test_only_events_have_a_place_for_stage_metrics(named, delivery):
    reply = post_speech(named, "Hi.", return_stage_metrics=True, stream_format=delivery)
    if delivery == "sse":
        assert "x-ignored-fields" not in reply.headers
        assert sse_events(reply.text)[-1]["metrics"]["stage_metrics"]["0"]["stage_name"] == "talker"
    else:
        assert reply.headers.get("x-ignored-fields") == "return_stage_metrics"


def test_word_times_from_qwens_aligner(named):
    audio, sentences, _ = stream_speech(named, "No no no. 你好。", word_timestamps=True, response_format="pcm")
    assert [[word["word"] for word in words] for words in sentences] == [["No", "no", "no"], ["你", "好"]]
    times = [word[edge] for words in sentences for word in words for edge in ("start_ms", "end_ms")]
    assert times == sorted(times)
    assert 0 < times[-1] <= len(audio) / 48


def test_a_whole_reply_gives_word_times_or_refuses_before_speaking(named, monkeypatch):
    reply = post_speech(named, "go on " * 42, word_timestamps=True, max_new_tokens=4)
    assert len(json.loads(reply.headers["x-word-timestamps"])) == 84
    monkeypatch.setattr(named.links["talker"].stage, "open", None)
    assert (
        refused_param(named.post(SPEECH, json={"input": "go on " * 55, "word_timestamps": True})) == "word_timestamps"
    )


def test_a_model_that_never_stops_is_an_error(cloning):
    asked = {"input": "Hi.", "speaker_embedding": [0.1] * WIDTH}
    reply = cloning.post(SPEECH, json=asked)
    assert (reply.status_code, "did not finish saying 'Hi.' in 3 attempts" in reply.text) == (500, True)
    assert sse_events(cloning.post(SPEECH, json=asked | {"stream": True}).text)[-1]["type"] == "speech.audio.error"
    with pytest.raises(httpx.TransportError):
        cloning.post(SPEECH, json=asked | {"stream_format": "audio"})


def test_a_passage_that_does_not_stop_is_sampled_again_and_its_seed_repeats_it(named, monkeypatch):
    talker, opened, usual = named.links["talker"].stage, [], speech_samples(named, "Hi.")

    def first_attempt_runs_out(passage):
        opened.append(passage)
        return 2 if len(opened) % 2 else 99

    with monkeypatch.context() as patch:
        patch.setattr("stages.models.qwen3_tts.talker.frame_limit", first_attempt_runs_out)
        first, again = post_speech(named, "Hi."), post_speech(named, "Hi.")
    assert first.content == again.content
    code2wav = named.links["code2wav"].stage
    wave = np.concatenate([code2wav.run_alone(chunk)[0].wave for chunk in talker.run_alone(opened[1])])
    assert same_audio(samples(first.content), to_pcm(wave))
    assert (first.headers["x-audio-truncated"], same_audio(samples(first.content), usual)) == ("false", False)


def test_a_cut_that_the_request_asked_for_is_a_result(cloning):
    voice = {"speaker_embedding": [0.1] * WIDTH}
    reply = post_speech(cloning, "Hi.", max_new_tokens=3, ref_text="La.", **voice)
    assert (reply.headers["x-audio-truncated"], reply.headers["x-ignored-fields"]) == ("true", "ref_text")
    done = stream_speech(cloning, "Hi.", max_new_tokens=3, **voice)[2][-1]
    assert (done["finish_reason"], done["truncated"], done["usage"]["output_tokens"]) == ("length", True, 3)
    with SpeechSocket(cloning, max_new_tokens=3, **voice) as ws:
        assert ws.utter("Hi.")[-2]["truncated"]


def test_a_listener_who_leaves_frees_the_talker(cloning):
    asked = {"input": "Hi.", "speaker_embedding": [0.1] * WIDTH, "max_new_tokens": 4096, "stream": True}
    talker, steps = cloning.links["talker"], []
    with cloning.stream("POST", SPEECH, json=asked):
        wait_until(lambda: talker.load() == (1, 0))
    wait_until(lambda: steps.extend(talker.loop.backlog().work) or talker.load() == (0, 0))
    assert min(steps, default=4096) > 3000


def test_a_failure_after_the_first_audio_is_not_taken_for_the_end(named, monkeypatch):
    stage, calls = named.links["code2wav"].stage, []

    def second_fails(jobs, step=stage.step):
        calls.append(jobs)
        return step(jobs) if len(calls) % 2 else 1 / 0

    monkeypatch.setattr(stage, "step", second_fails)
    first, last = sse_events(post_speech(named, TEXT, stream=True).text)
    assert (first["type"], last["type"], last["error"]["action"]) == (
        "speech.audio.delta",
        "speech.audio.error",
        "discard",
    )
    with pytest.raises(httpx.TransportError):
        post_speech(named, TEXT, stream_format="audio")
    with SpeechSocket(named, stream_audio=True, split_granularity="sentence") as ws:
        ws.send("input.text", text="Hello there. More")
        *_, error, done = ws.until("audio.done")
        assert (error["partial_audio"], done["error"]) == (True, True)
        assert [message["type"] for message in ws.utter(" to be dropped.")] == ["session.done"]


def test_an_uploaded_voice_speaks_as_its_recording_until_it_is_deleted(cloning):
    sdk = openai.OpenAI(base_url=f"{cloning.base_url}/v1", api_key="unused")
    made = sdk.audio.voices.create(name="Zoë 1", consent="c", audio_sample=recording(), extra_body={"ref_text": "La."})
    assert (made.id, cloning.get(VOICES).json()["voices"]) == ("Zoë 1", ["Zoë 1"])
    assert cloning.get(VOICES).json()["uploaded_voices"][0]["mime_type"] == "audio/wav"

    def heard(**voice):
        return speech_samples(cloning, "Hi.", max_new_tokens=4, **voice)

    stored = heard(voice="zoë 1")
    assert same_audio(stored, heard(ref_audio=audio_url(recording()), ref_text="La."))
    assert same_audio(stored, heard(references=[{"audio_path": audio_url(recording()), "text": "La."}]))
    assert not same_audio(stored, heard(ref_audio=audio_url(recording())))
    assert upload_voice(cloning, "ZOË 1", recording(pitch=900), ref_text="La.").json()["replaced"]
    assert not same_audio(stored, heard(voice={"id": "Zoë 1"}))
    assert [cloning.delete(f"{VOICES}/Zoë 1").status_code for _ in range(2)] == [200, 404]
    assert refused_param(cloning.post(SPEECH, json={"input": "Hi.", "voice": "Zoë 1"})) == "voice"

    vector = [0.25] * WIDTH
    form = {"name": "v", "consent": "c", "speaker_embedding": json.dumps(vector)}
    for words in ({}, {"ref_text": "La."}):
        assert cloning.post(VOICES, data=form | words).is_success
        assert same_audio(heard(voice="v"), heard(speaker_embedding=vector, **words))
    cloning.delete(f"{VOICES}/v")


def test_a_bad_upload_stores_nothing(cloning):
    playlist = f"ffconcat version 1.0\nfile '{__file__}'\n".encode()
    for file in (b"x", b"RIFF" + bytes(99), playlist, recording(seconds=0.2), recording("flac", seconds=61)):
        assert refused_param(upload_voice(cloning, "a", file)) == "audio_sample"
    for name in ("../a", "a\n", "alloy", "a" * 129):
        assert refused_param(upload_voice(cloning, name, recording())) == "name"
    assert refused_param(upload_voice(cloning, "a", recording(), consent="")) == "consent"
    assert refused_param(cloning.post(VOICES, json={"name": "a", "consent": "c"})) == "audio_sample"
    assert (
        refused_param(upload_voice(cloning, "a", written(np.full(24_000, np.nan, np.float32), "wav", "pcm_f32le")))
        == "audio_sample"
    )
    for vector in ([1], [1e5] * WIDTH, [float("nan")] * WIDTH):
        wrong = json.dumps({"name": "a", "consent": "c", "speaker_embedding": vector})
        assert refused_param(cloning.post(VOICES, content=wrong)) == "speaker_embedding"
    assert (
        refused_param(cloning.post(SPEECH, json={"input": "Hi.", "ref_audio": f"{cloning.base_url}/health"}))
        == "ref_audio"
    )
    assert list(cloning.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("container", "codec", "rate", "layout"),
    [
        ("wav", "pcm_s24le", 44_100, "stereo"),
        ("wav", "pcm_u8", 8000, "mono"),
        ("mp3", "libmp3lame", 44_100, "stereo"),
        ("ipod", "aac", 48_000, "mono"),
        ("webm", "libopus", 48_000, "stereo"),
    ],
)
def test_recordings_as_people_have_them(container, codec, rate, layout):
    wave, _ = audio_files.decode(written(tone(rate=rate), container, codec, rate, layout), 24_000, "ref_audio")
    assert (len(wave), wave.std()) == pytest.approx((24_000, tone().std()), rel=0.1)
    assert np.abs(np.fft.rfft(wave)).argmax() * 24_000 / len(wave) == pytest.approx(220, abs=2)


def test_a_voice_stored_in_format_1_opens(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "golden/voices_1", tmp_path / "voices")
    (folder / "stray.safetensors").write_text("not a voice")
    store = VoiceStore(folder)
    voice = store.get(None, "KEPT", 8000)
    assert ([card["name"] for card in store.describe_all(None)], voice.text) == (["Kept"], "La.")
    np.testing.assert_allclose(voice.wave, tone(0.05, rate=8000), atol=1e-6)
