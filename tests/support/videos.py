"""Videos whose frames say which they are and which way is up, and a stand-in for a model that makes and sees them."""

import base64
import contextlib
import io
import json
import threading
import time
import zlib
from dataclasses import dataclass
from fractions import Fraction
from unittest import mock

import av
import numpy as np
from PIL import Image

from graph.runtime.served_models import ServedModels
from stages.checkpoint import Checkpoint
from stages.contract import ImageTask, Job, Model, Stage, StageSpec, TextTask
from stages.errors import BadRequest
from stages.messages import Picture, Usage
from stages.outputs import Modality, Output
from stages.requests.video import Clip, ClipLimits, Video, VideoLimits, VisionLimits
from stages.sizes import Size, Sizes
from stages.tasks.video import VideoTask
from stages.video.mp4 import Mp4Writer
from tests.support.api_client import encode_image
from tests.support.servers.in_process import serve_in_process

VIDEOS = "/v1/videos"
RED, GREEN, BLUE = (220, 30, 30), (30, 220, 30), (30, 30, 220)


def numbered_frames(count, width=64, height=48):
    """Red at the top left, green at the top right, blue at the bottom left, and 8 times its number in grey."""
    frames = np.empty((count, height, width, 3), np.uint8)
    frames[:] = 8 * (np.arange(count) % 32)[:, None, None, None]
    frames[:, : height // 2, : width // 2], frames[:, : height // 2, width // 2 :] = RED, GREEN
    frames[:, height // 2 :, : width // 2] = BLUE
    return frames


def frame_numbers(frames):
    """Of cards, which must be upright."""
    height, width = frames.shape[1:3]
    middles = frames[:, height // 4 :: height // 2 + 1, width // 4 :: width // 2 + 1].reshape(-1, 4, 3).astype(int)
    assert np.abs(middles[:, :3] - [RED, GREEN, BLUE]).max() <= 10
    return np.rint(middles[:, 3].mean(1) / 8).astype(int).tolist()


def encode_video(frames, kind="mp4", codec="libx264", pixels="yuv420p", rate=12, times=None, prepare=None, **more):
    """`times` are in ms. A `live` file cannot be rewound, so its header has no duration."""
    buffer, options = io.BytesIO(), {"x265-params": "log-level=none:pools=none", "crf": "12", "b": "2M"}
    sink = mock.Mock(["write"], write=buffer.write) if more.get("live") else buffer
    with av.open(sink, "w", kind) as file:
        stream = file.add_stream(codec, rate, options=options | more.get("options", {}))
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        if more.get("sound"):
            sound = file.add_stream(more["sound"], 48_000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 3 * 48_000), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 48_000, 0
            file.mux(sound.encode(silence) + sound.encode(None))
        for index, each in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(each), "rgb24")
            frame.pts = index if times is None else times[index]
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return buffer.getvalue()


def decode_video(data):
    """A file's frames, and their rate."""
    with av.open(io.BytesIO(data)) as file:
        frames = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
        return np.stack(frames), file.streams.video[0].average_rate


def video_url(data):
    return "data:video/mp4;base64," + base64.b64encode(data).decode()


@dataclass(kw_only=True, eq=False)
class CountingJob(Job):
    message: tuple


class CountingStage(Stage):
    """Takes a prompt and a count of steps. The prompt `hold` stays at half of them until `go` is set."""

    go = threading.Event()
    opened = 0

    def __init__(self, options):
        pass

    def open(self, message):
        CountingStage.opened += 1
        return CountingJob(message=message, total=message[1], usage=Usage(text=3, image=40))

    def step(self, jobs):
        (job,) = jobs
        if job.message[0] == "fail":
            raise RuntimeError("a secret of the server")
        if job.message[0] == "hold" and job.done == job.total // 2 and not self.go.is_set():
            time.sleep(0.01)
        else:
            job.done += 1
            job.outputs.append(None)


FLOW_REQUESTS = []  # the requests that reached a flow


async def video_flow(request, stages):
    """Cards. As real models do, it rounds the count of frames down."""
    FLOW_REQUESTS.append(request)
    await stages.call("core", (request.prompt, request.steps))
    await stages.call("vae", ("", 2))
    count, size = (request.frames - 1) // 4 * 4 + 1, request.frame.size
    writer = Mp4Writer(size, request.fps)
    writer.add(numbered_frames(count, *size))
    yield Video(writer.finish(), size, count, request.fps)


async def image_flow(request, stages):
    FLOW_REQUESTS.append(request)
    await stages.call("core", (request.prompt, request.steps))
    yield Picture(encode_image(Image.new("RGB", request.frame.size, zlib.crc32(request.prompt.encode()) >> 8)))


async def text_flow(request, stages):
    """Says, as JSON, what each message showed it."""

    def seen(part):
        if isinstance(part, str):
            return part
        frames = part.frames if isinstance(part, Clip) else part[None]
        return [f"{frames.shape[2]}x{frames.shape[1]}", *frame_numbers(frames)]

    FLOW_REQUESTS.append(request)
    await stages.call("core", ("", 1))
    text = json.dumps([[seen(part) for part in message.parts] or message.content for message in request.messages])
    yield Output(Modality.TEXT, text[:5], (1,))
    yield Output(Modality.TEXT, text[5:], (2,), finish_reason="stop")


def check(request):
    if request.options.get("shift") == 0:
        raise BadRequest("extra_params.shift", "must not be 0")


SIZES = Sizes(Size(64, 48), 16, (16, 1024), (16, 64), 4, 10**6)
CLIPS = ClipLimits(5, lambda count, rate: range(0, count, 2), SIZES.for_source)
DEFAULTS = {"num_frames": 9, "fps": 12, "num_inference_steps": 4, "guidance_scale": 4.0}
STAND_IN = Model(
    Checkpoint("stand-in"),
    (
        StageSpec("core", "tests.support.videos:CountingStage", 10),
        StageSpec("vae", "tests.support.videos:CountingStage", 1),
    ),
    images=ImageTask(image_flow, check, SIZES, DEFAULTS, frozenset({"shift", "renorm"})),
    text=TextTask(
        text_flow, {"temperature": 0, "top_p": 1, "top_k": 0}, VisionLimits(SIZES, CLIPS), check, frozenset({"shift"})
    ),
    video=VideoTask(
        video_flow, check, VideoLimits(SIZES, 121, CLIPS), DEFAULTS, frozenset({"shift", "renorm", "think"})
    ),
)


@contextlib.contextmanager
def serve_stand_in(model=STAND_IN, name="stand-in"):
    with contextlib.ExitStack() as stack:
        with mock.patch(
            "tests.support.servers.in_process.open_served_models", return_value=ServedModels({name: model})
        ):
            client = stack.enter_context(serve_in_process())
        yield client
