"""Compares a served diffusers pipeline with the stock one, while several requests are in flight."""

import contextlib
import io
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import diffusers
import numpy as np
import torch
from PIL import Image

from stages.video.mp4 import Mp4Writer
from tests.support.api_client import (
    EDITS,
    GENERATIONS,
    abandoned_request,
    batched_steps,
    data_url,
    decode_image,
    images_of,
    in_flight,
    sse_events,
    wait_until,
)
from tests.support.pipelines.tiny_pipelines import save_pipeline
from tests.support.servers.in_process import serve_in_process

VIDEOS = "/v1/videos/sync"
LONG_STEPS = 200
QUICK = {"prompt": "a cat", "seed": 1, "size": "32x32", "num_inference_steps": 3}
MASK = Image.fromarray(np.pad(np.full((12, 20), 255, np.uint8), ((4, 16), (2, 10))))


@contextlib.contextmanager
def served(name, folder, settings=None, **changes):
    """A server with that tiny pipeline, which has the stock one beside it."""
    save_pipeline(name, folder, **changes)
    with serve_in_process(model=str(folder), **settings or {}) as api:
        api.folder, api.stock = folder, load_stock(folder)
        yield api


def post(api, **fields):
    route, body = as_request(QUICK | fields, video=False)
    return api.post(route, json=body)


def pixels(reply, index=0):
    return np.asarray(images_of(reply)[index], int)


def streamed_pixels(reply):
    """The previews, and then the final image."""
    return [np.asarray(decode_image(each["b64_json"]), int) for each in sse_events(reply.text)]


def refusal(reply):
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


def load_stock(folder):
    if (folder / "model_index.json").exists():
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    else:
        pipeline = diffusers.ModularPipeline.from_pretrained(str(folder))
        pipeline.load_components()
        if getattr(pipeline, "prompt_upsampler", True) is None:
            pipeline._blocks.sub_blocks.pop("prompt_upsampler")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stock_output(pipeline, *, seed, size=None, **arguments):
    if size:
        arguments["width"], arguments["height"] = map(int, size.split("x"))
    if "guidance_scale" in arguments and hasattr(pipeline, "guider"):
        pipeline.guider = pipeline.guider.new(guidance_scale=arguments.pop("guidance_scale"), enabled=True)
    output = pipeline(**arguments, generator=torch.Generator("cpu").manual_seed(seed), output_type="pil")
    return output.values if isinstance(pipeline, diffusers.ModularPipeline) else vars(output)


def stock_pixels(pipeline, **fields):
    """An image, or a video's frames, as an array."""
    output = stock_output(pipeline, **fields)
    [result] = next(output[name] for name in ("frames", "videos", "images", "image") if name in output)
    return np.asarray(result, int)


def noise_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


@contextlib.contextmanager
def recorded_frames():
    """Yields the frames that went into each MP4 file, by its bytes, since H.264 is lossy."""
    recorded, add, finish = {}, Mp4Writer.add, Mp4Writer.finish

    def adding(writer, frames):
        vars(writer).setdefault("seen", []).extend(frames)
        add(writer, frames)

    def finishing(writer):
        recorded[data := finish(writer)] = np.asarray(writer.seen, int)
        return data

    with mock.patch.multiple(Mp4Writer, add=adding, finish=finishing):
        yield recorded


def as_request(fields, *, video):
    """The route and the body for the stock pipeline's arguments."""
    body = {name: data_url(value) if isinstance(value, Image.Image) else value for name, value in fields.items()}
    for name in ("image", "control_image"):
        if isinstance(body.get(name), list):
            body[name] = [*map(data_url, body[name])]
    return VIDEOS if video else EDITS if "image" in body else GENERATIONS, body


def send(api, fields, *, video):
    route, body = as_request(fields, video=video)
    reply = api.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply


def served_pixels(api, requests):
    """Sends the requests at once, beside a long one that is cancelled. Returns their images, or their frames."""
    video = api.get("/v1/playground").json()["models"][0]["video"] is not None

    def result(fields):
        reply = send(api, fields, video=video)
        assert "x-ignored-fields" not in reply.headers, reply.headers["x-ignored-fields"]
        return recorded[reply.content] if video else pixels(reply)

    before = batched_steps(api, "dit")
    with recorded_frames() as recorded, ThreadPoolExecutor(len(requests)) as pool:
        with cancelled_request(api, requests[0], video=video):
            wait_until(lambda: batched_steps(api, "dit") >= before + 5, 20)
            replies = [pool.submit(result, fields) for fields in requests]
            wait_until(lambda: in_flight(api) > 1 or replies[0].done())
        results = [reply.result() for reply in replies]
    wait_until(lambda: not in_flight(api))
    assert batched_steps(api, "dit") - before < LONG_STEPS, "the cancelled request ran to its end"
    return results


@contextlib.contextmanager
def cancelled_request(api, fields, *, video):
    """A long request, which is cancelled at the end of the block. Without Ray, that takes a stream or a job."""
    long = {"num_inference_steps": LONG_STEPS, "seed": 99} | ({"strength": 1} if "strength" in fields else {})
    if "num_inference_steps" not in fields:
        long = {"sigmas": np.linspace(1, 0, LONG_STEPS + 1).tolist(), "seed": 99}
    route, body = as_request(fields | long, video=video)
    if video:
        job = api.post("/v1/videos", json=body)
        assert job.status_code == 200, job.text
        yield
        assert api.delete(f"/v1/videos/{job.json()['id']}").status_code == 200
    else:
        with abandoned_request(api, body | {"stream": True}, route):
            yield


def distance(ours, theirs):
    """The largest difference in grey levels."""
    assert ours.shape == theirs.shape
    assert theirs.std() > 1, "a flat result would prove nothing"
    return int(np.abs(ours - theirs).max())


def error(ours, exact):
    """The root mean square, in grey levels."""
    return float(np.sqrt(np.mean((ours - exact) ** 2)))


def noise_in_float32(randn):
    """A seed gives other noise in each precision, and so would give another image."""

    def sample(*args, dtype=None, **kwargs):
        return randn(*args, dtype=torch.float32, **kwargs).to(dtype or torch.get_default_dtype())

    return sample


def sound_of(mp4):
    """The decoded track as (channels, samples), and its rate."""
    import av

    with av.open(io.BytesIO(mp4)) as file:
        return np.concatenate([frame.to_ndarray() for frame in file.decode(audio=0)], 1), file.streams.audio[0].rate
