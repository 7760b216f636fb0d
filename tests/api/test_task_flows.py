"""Flows with `task=` on the OpenAI routes, and the handles by which flows call models."""

import asyncio
import io
import json
import wave
from unittest import mock

import av
import numpy as np
import openai
import pytest
from PIL import Image, ImageOps

from stagegraph import Graph
from stages.speech.encoding import encode
from tests.support import videos
from tests.support.api_client import data_url, decode_image, encode_image
from tests.support.graphs import events_in, file_in, noise, same
from tests.support.models.tiny_lm import save_lm
from tests.support.servers.in_process import serve_in_process

FAST = {"size": "64x64", "num_inference_steps": 2}
TONES = [np.sin(np.arange(12_000, dtype=np.float32) * pitch) / 2 for pitch in (0.1, 0.2)]
CLIP = videos.encode_video(videos.numbered_frames(5))
requests = []


@pytest.fixture(scope="module")
def client(checkpoint, tmp_path_factory):
    graph = Graph()
    painter = graph.model(checkpoint, name="painter")
    writer = graph.model(save_lm(tmp_path_factory.mktemp("lm")), name="writer")

    @graph.stage
    def invert(picture):
        return ImageOps.invert(picture)

    @graph.flow(task="images")
    async def negative(request):
        """Paints, or edits, and inverts."""
        fields = {"size": request.size, "num_inference_steps": request.num_inference_steps, "seed": request.seed * 4}
        if request.image:
            return await invert((await painter.edit(request.prompt, request.image, **fields))[0])
        return await invert((await painter.images(request.prompt, **fields))[0])

    @graph.flow(task="images")
    async def probe(request):
        requests.append(request)
        for seed in range(3):
            yield [] if request.prompt == "wrong" else noise(seed=seed)

    @graph.flow(task="text")
    async def relay(request):
        yield "> "
        async for output in writer.stream("text", messages=request.messages, max_tokens=request.max_tokens, seed=1):
            yield output.text

    @graph.flow(task="speech")
    async def whole(request):
        return b'{"error": "quota"}' if request.input == "wrong" else encode(TONES[0], "wav", 24_000)

    @graph.flow(task="speech")
    async def pieces(request):
        if request.input == "split":
            file = encode(np.concatenate(TONES), "wav", 24_000)
            for start in range(0, len(file), 9999):
                yield file[start : start + 9999]
        else:
            for tone in TONES:
                yield encode(tone, request.input, 24_000)

    @graph.flow(task="video")
    async def film(request):
        requests.append(request)
        for piece in {"wrong": [b"text"], "twice": [CLIP, CLIP]}.get(request.prompt, [CLIP[:99], CLIP[99:]]):
            yield piece

    @graph.flow
    async def both(prompt: str):
        reply, pictures = await asyncio.gather(
            writer.chat(prompt, max_tokens=6, seed=2, top_k=None), painter.images(prompt, n=2, seed=5, **FAST)
        )
        return {
            "text": reply["choices"][0]["message"]["content"],
            "pictures": pictures,
            "seed": pictures[1].info["seed"],
        }

    with serve_in_process(graph) as client:
        client.openai = openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="-", max_retries=0)
        yield client


def painted(client, route="generations", **fields):
    reply = client.post(f"/v1/images/{route}", json={"model": "painter", "prompt": "a", **FAST, **fields})
    return [decode_image(item["b64_json"]) for item in reply.json()["data"]]


def written(client, **fields):
    reply = client.post(
        "/v1/chat/completions", json={"model": "writer", "messages": [{"role": "user", "content": "a"}], **fields}
    )
    return reply.json()["choices"][0]["message"]["content"]


def samples_in(file):
    with av.open(io.BytesIO(file)) as opened:
        return opened.format.name, sum(frame.samples / frame.sample_rate for frame in opened.decode(audio=0))


def test_a_chain_equals_its_steps_and_runs_once_for_each_output(client):
    reply = client.openai.images.generate(model="negative", prompt="a", n=2, extra_body={"seed": 3, **FAST})
    for item, seed in zip(reply.data, (3, 4), strict=True):
        assert item.seed == seed
        assert same(decode_image(item.b64_json), ImageOps.invert(painted(client, seed=seed * 4)[0]))
    assert reply.size == "64x64"
    assert {"painter/ar", "painter/dit", "painter/vae", "invert"} < reply.metrics["stage_durations"].keys()
    assert [each.id for each in client.openai.models.list()][:3] == ["painter", "writer", "negative"]


def test_an_edit_is_chained_with_no_encoding_but_the_last(client):
    source = data_url(noise((64, 64)))
    [expected] = painted(client, "edits", image=source, seed=4)
    with (
        mock.patch("stages.flow.decoder.encode_image_file", side_effect=AssertionError),
        mock.patch.object(Image.Image, "save", side_effect=AssertionError),
    ):
        [picture] = painted(client, "edits", model="negative", image=source, seed=1)
    assert same(picture, ImageOps.invert(expected))


def test_handles_give_what_the_routes_give(client):
    reply = client.post("/v1/flows/both", json={"prompt": "a"}).json()
    assert (reply["text"], reply["seed"]) == (written(client, max_tokens=6, seed=2), 6)
    assert all(map(same, map(decode_image, reply["pictures"]), painted(client, n=2, seed=5)))


def test_a_model_s_refusal_is_the_chain_s(client):
    reply = client.post("/v1/images/generations", json={"model": "negative", "prompt": "a", "size": "9999x9"})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "size")


@pytest.mark.parametrize("seed", [None, 0, 2**63 - 1, -(2**63)])
def test_the_request_has_none_for_what_was_left_out_and_a_small_seed(client, seed):
    fields = {"model": "probe", "prompt": "a", "seed": seed, "negative_prompt": "b", "extra_params": {"style": "ink"}}
    reply = client.post("/v1/images/generations", json=fields)
    request = requests.pop()
    assert (request.size, request.n, request.output_format, request.image) == (None, None, None, None)
    assert (request.negative_prompt, request.extra_params) == ("b", {"style": "ink"})
    assert request.seed == reply.json()["seed"] % 2**32
    assert {"extra_params", "negative_prompt"} <= set(reply.headers["x-ignored-fields"].split(","))  # it read neither


def test_the_last_picture_is_the_result_and_the_others_are_previews(client):
    fields = {"model": "probe", "prompt": "a", "stream": True, "partial_images": 2}
    events = events_in(client.post("/v1/images/generations", json=fields).text)
    assert [name.partition(".")[2] for name, _ in events] == ["partial_image", "partial_image", "completed"]
    assert all(same(decode_image(event["b64_json"]), noise(seed=seed)) for seed, (_, event) in enumerate(events))
    reply = client.openai.images.generate(model="probe", prompt="a", output_format="jpeg", response_format="url")
    assert Image.open(io.BytesIO(client.get(reply.data[0].url).content)).format == "JPEG"


@pytest.mark.parametrize(
    ("route", "model", "words"), [("images/generations", "probe", "gave a list"), ("videos/sync", "film", "MP4")]
)
def test_a_result_of_the_wrong_kind_is_explained(client, route, model, words):
    reply = client.post(f"/v1/{route}", json={"model": model, "prompt": "wrong"})
    assert (reply.status_code, words in reply.json()["error"]["message"]) == (500, True)


def test_text_is_passed_on_as_it_comes(client):
    ask = {"model": "relay", "messages": [{"role": "user", "content": "a"}], "max_completion_tokens": 40}
    expected = "> " + written(client, max_tokens=40, seed=1)
    reply = client.openai.chat.completions.create(**ask, n=2)
    assert ([each.message.content for each in reply.choices], reply.usage.completion_tokens) == ([expected] * 2, 80)
    chunks = [chunk.choices[0] for chunk in client.openai.chat.completions.create(**ask, stream=True)]
    assert ("".join(each.delta.content or "" for each in chunks), chunks[-1].finish_reason) == (expected, "stop")
    assert len(chunks) > 3


def test_speech_is_converted_only_if_another_format_is_asked_for(client):
    ask = {"model": "whole", "input": "a", "voice": "alloy"}
    assert client.openai.audio.speech.create(**ask).content == encode(TONES[0], "wav", 24_000)
    assert client.openai.audio.speech.create(**ask, response_format="pcm").content == encode(TONES[0], "pcm", 24_000)
    reply = client.post("/v1/audio/speech", json=ask | {"response_format": "mp3"})
    assert (reply.headers["content-type"], samples_in(reply.content)) == (
        "audio/mpeg",
        ("mp3", pytest.approx(0.5, abs=0.1)),
    )
    reply = client.post("/v1/audio/speech", json=ask | {"sample_rate": 8000})
    with wave.open(io.BytesIO(reply.content)) as file:
        assert (file.getframerate(), file.getnframes()) == (8000, 4000)


@pytest.mark.parametrize("given", ["split", "wav", "flac"])
def test_the_pieces_of_speech_make_one_file(client, given):
    ask, joined = {"model": "pieces", "input": given, "response_format": "wav"}, np.concatenate(TONES)
    assert client.post("/v1/audio/speech", json=ask).content == encode(joined, "wav", 24_000)
    reply = client.post("/v1/audio/speech", json=ask | {"response_format": "pcm", "stream_format": "sse"})
    *deltas, (_, done) = events_in(reply.text)
    assert b"".join(file_in(delta["audio"]) for _, delta in deltas) == encode(joined, "pcm", 24_000)
    assert (len(deltas), done["type"]) == (1 if given == "split" else 2, "speech.audio.done")


@pytest.mark.parametrize("given", ["mp3", "opus"])
def test_several_lossy_files_are_joined_too(client, given):
    for wanted in ("flac", given):
        reply = client.post("/v1/audio/speech", json={"model": "pieces", "input": given, "response_format": wanted})
        assert samples_in(reply.content)[1] == pytest.approx(1, abs=0.1)
        assert reply.content.count(b"OpusHead") + reply.content.count(b"ID3\4") <= 1


@pytest.mark.parametrize("wanted", ["wav", "mp3"])
def test_bytes_that_are_no_audio_are_not_sent_as_audio(client, wanted):
    reply = client.post("/v1/audio/speech", json={"model": "whole", "input": "wrong", "response_format": wanted})
    assert (reply.status_code, "not an audio file" in reply.text) == (500, True)


def test_a_second_video_is_not_lost_in_silence(client):
    reply = client.post("/v1/videos/sync", json={"model": "film", "prompt": "twice"})
    assert (reply.status_code, "several MP4 files" in reply.text) == (500, True)


@pytest.mark.parametrize("field", [{"subtitles": "srt"}, {"word_timestamps": True}, {"bitrate": 64}])
def test_what_a_speech_flow_cannot_honour_is_refused(client, field):
    reply = client.post("/v1/audio/speech", json={"model": "whole", "input": "a", **field})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *field)


@pytest.mark.filterwarnings("ignore:The Sora API")
def test_a_video_flow_answers_at_once_and_as_a_job(client):
    reply = client.post("/v1/videos/sync", json={"model": "film", "prompt": "a"})
    assert (reply.content, "queue_wait_ms" in json.loads(reply.headers["x-stage-durations"])) == (CLIP, True)
    frame = encode_image(noise())
    job = client.openai.videos.create_and_poll(model="film", prompt="a", input_reference=frame, poll_interval_ms=50)
    assert (job.status, job.num_frames, job.seed) == ("completed", 5, requests[-1].seed)
    assert same(requests[-1].input_reference, noise())
    assert requests[-1].fps is None
    assert client.openai.videos.download_content(job.id).content == CLIP
