"""The routes, as the `openai` package and plain HTTP clients use them."""

import io
import os
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from PIL import Image

from tests.support.api_client import (
    CHAT,
    EDITS,
    GENERATIONS,
    QUICK,
    abandoned_request,
    batched_steps,
    decode_image,
    encode_image,
    generate_image,
    images_of,
    in_flight,
    pixel_distance,
    sse_events,
    stage_status,
    wait_until,
)
from tests.support.models.tiny_glm import photo

ARGUMENTS = {"prompt": "a cat", "size": "64x64", "extra_body": {"seed": 1, "num_inference_steps": 8}}


@pytest.fixture
def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")


@pytest.mark.parametrize("size", [(500, 500), (1280, 720), (33, 2048)])
def test_any_size_comes_back_exactly(client, size):
    assert generate_image(client, size="{}x{}".format(*size), num_inference_steps=1).size == size


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "gif"])
def test_formats_and_urls(sdk, kind):
    inline = decode_image(sdk.images.generate(**ARGUMENTS, output_format=kind, model="dall-e-2").data[0].b64_json)
    file = httpx.get(sdk.images.generate(**ARGUMENTS, output_format=kind, response_format="url").data[0].url)
    assert (inline.format.lower(), file.headers["content-type"]) == (kind, f"image/{kind}")
    assert pixel_distance(inline, Image.open(io.BytesIO(file.content))) == 0


def test_files_compression_and_unknown_urls(client):
    def file(**fields):
        return client.post(GENERATIONS, json=QUICK | {"response_format": "file"} | fields).content

    assert zipfile.ZipFile(io.BytesIO(file(n=2))).read("image_0.png") == file()
    assert len(file(output_format="jpeg", output_compression=0)) < len(file(output_format="jpeg")) / 2
    assert client.get("/v1/images/content/nothing.png").status_code == 404


@pytest.mark.parametrize("kind", ["image_generation", "image_edit"])
def test_a_stream_has_previews_that_approach_the_picture(sdk, kind):
    def call(**more):
        if kind == "image_edit":
            return sdk.images.edit(image=[encode_image(photo(64, 64))], **ARGUMENTS, **more)
        return sdk.images.generate(**ARGUMENTS, **more)

    *previews, last = call(stream=True, partial_images=3)
    assert [(each.type, each.partial_image_index) for each in previews] == [
        (f"{kind}.partial_image", i) for i in range(3)
    ]
    assert (last.type, last.usage.output_tokens) == (f"{kind}.completed", 4 if kind == "image_edit" else 260)
    assert last.b64_json == call().data[0].b64_json
    gaps = [pixel_distance(decode_image(each.b64_json), decode_image(last.b64_json)) for each in previews]
    assert gaps[0] > gaps[-1] > 0


def test_progress_and_vllm_omnis_events(client):
    seen = sse_events(client.post(GENERATIONS, json=QUICK | {"stream": True, "progress": True, "n": 2}).text)
    for index in range(2):
        own = [event for event in seen if event["index"] == index]
        assert [event["stage"] for event in own[:-1] if event["step"] == event["steps"]] == ["ar", "dit", "vae"]
        assert (own[-1]["type"], own[-1]["seed"]) == ("image_generation.completed", 1 + index)
    form = QUICK | {"stream": "True", "event_format": "vllm-omni"}
    text = client.post(EDITS, data=form, files={"image": encode_image(photo(64, 64))}).text
    assert [(event["object"], event["type"]) for event in sse_events(text)] == [("image.edit.chunk", "image")]
    assert text.endswith("data: [DONE]\n\n")


def test_chat(sdk, client):
    extra = {"height": 64, "width": 96, "num_inference_steps": 2, "seed": 1, "true_cfg_scale": 3}
    messages = [
        {"role": "system", "content": "ignored"},
        {"role": "user", "content": "a"},
        {"role": "user", "content": "cat"},
    ]
    expected = generate_image(client, size="96x64", guidance_scale=3)
    part = sdk.chat.completions.create(model="tiny", messages=messages, extra_body=extra).choices[0].message.content[0]
    assert pixel_distance(decode_image(part["image_url"]["url"]), expected) == 0
    first, last = sdk.chat.completions.create(model="tiny", messages=messages, extra_body=extra, stream=True)
    assert pixel_distance(decode_image(first.choices[0].delta.images[0]["image_url"]["url"]), expected) == 0
    assert last.choices[0].finish_reason == "stop"
    message = client.post(CHAT, json={"messages": messages, "content_format": "string", **extra}).json()["choices"][0]
    assert (message["message"]["content"], len(message["message"]["images"])) == ("", 1)


def test_chat_names_the_messages_that_are_not_part_of_the_prompt(client):
    messages = [{"role": role, "content": "a cat"} for role in ("system", "user", "assistant", "user")]
    reply = client.post(CHAT, json={"messages": messages, "size": "64x64", "num_inference_steps": 1})
    assert reply.json()["ignored_fields"] == ["messages[0]", "messages[2]"]
    assert reply.headers["x-ignored-fields"] == "messages[0],messages[2]"


def test_timings_and_ignored_fields(client):
    reply = client.post(GENERATIONS, json=QUICK | {"style": "vivid", "a\r\nb": 1, "return_stage_metrics": True})
    metrics = reply.json()["metrics"]
    durations = [metrics["stage_durations"][stage] for stage in ("ar", "dit", "vae")]
    assert 0 < min(durations) < sum(durations) < reply.elapsed.total_seconds()
    assert (metrics["stage_metrics"]["0"]["num_tokens_out"], metrics["skipped_steps"]) == (260, 0)
    assert metrics["stage_metrics"]["0"]["vllm_tpot_ms"] > 0
    assert len(metrics["stage_metrics"]["0"]["vllm_itls_ms"]) == 260 // 16  # a gap for each burst after the first
    assert reply.headers["x-ignored-fields"] == "style,a%0D%0Ab"


def test_models_health_and_stages(sdk, client):
    assert [model.id for model in sdk.models.list()] == ["tiny"]
    assert [client.get(f"/health{query}").status_code for query in ("", "?model=tiny", "?model=other")] == [
        200,
        200,
        404,
    ]
    rows = stage_status(client)
    assert list(rows) == ["ar", "dit", "vae"]
    assert len({row["replicas"][0]["pid"] for row in rows.values()}) == 3
    assert {(row["model"], row["replicas"][0]["device"]) for row in rows.values()} == {("tiny", "cpu")}


def load(client, stage):
    row = stage_status(client)[stage]
    return row["running"] + row["queued"]


# Each takes many steps of its stage: over 4,096 for each image in the AR stage, and 200 in the denoiser.
SLOW = {
    "ar": {"size": "2048x2048", "n": 10},
    "dit": {"size": "1024x1024", "n": 10, "num_inference_steps": 200},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", SLOW)
def test_a_client_that_leaves_stops_its_work(client, stage, stream):
    count, steps = (10, 4096) if stage == "ar" else (2, 200)
    before = batched_steps(client, stage)
    with abandoned_request(client, QUICK | SLOW[stage] | {"stream": stream, "n": count}):
        wait_until(lambda: stage_status(client)[stage]["running"])
    wait_until(lambda: not in_flight(client))
    assert batched_steps(client, stage) - before < count * steps / 4, "the stage went on with the request"


def test_stages_overlap_and_a_short_request_passes_a_long_one(client):
    with abandoned_request(client, QUICK | SLOW["dit"] | {"n": 1}):
        wait_until(lambda: stage_status(client)["dit"]["running"])
        assert generate_image(client).size == (64, 64)
        assert stage_status(client)["dit"]["running"] == 1
    wait_until(lambda: not load(client, "dit"))


def test_a_request_outlives_its_replica(client):
    fields = QUICK | {"size": "512x512", "num_inference_steps": 60}
    before = images_of(client.post(GENERATIONS, json=fields))[0]
    with ThreadPoolExecutor() as pool:
        struck = pool.submit(client.post, GENERATIONS, json=fields)
        wait_until(lambda: stage_status(client)["dit"]["running"])
        os.kill(stage_status(client)["dit"]["replicas"][0]["pid"], signal.SIGKILL)
        assert client.get("/health").json() == {"status": "unhealthy", "stages": ["dit"]}
        assert pixel_distance(images_of(struck.result())[0], before) == 0
    assert client.get("/health").status_code == 200
