"""Reads a video file into upright RGB frames, in bounded memory and time, however a phone or browser saved it."""

import contextlib
import io
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from graph.media.transparency import Colour, background_for, flatten
from stages.errors import BadRequest
from stages.messages import Pixels
from stages.requests.pixel_buffers import allocate
from stages.requests.video import Clip, ClipLimits
from stages.sizes import Size

FORMATS = ("mp4", "mov", "webm", "matroska", "avi", "mpegts", "gif")  # no playlist, which would lead to other files
MAX_PIXELS = 4096 * 4096  # of a frame
GROWN_PIXELS = 1920 * 1088  # to which frames may grow past their header's size, as in a recorded call
DECODING_BYTES = 80  # for each pixel of a frame: up to 16 reference frames, one for each thread, and the RGB copies
MAX_FRAMES = 100_000
DECODING_S = 120
ROUNDING_S = 0.002  # of a timestamp, by a coarse clock such as WebM's
HDR_CURVES = (16, 18)  # PQ and HLG, as H.273 numbers them


@dataclass(frozen=True, eq=False)
class ClipPlan:
    """What a pass over a video's packets finds, before any frame is decoded."""

    size: Size  # as its header states it, before any rotation
    coded_pixels: int  # of a frame
    count: int  # of all its frames
    wanted: NDArray[np.intp]  # the frames to keep
    fps: float  # at which they last as long as the video

    @property
    def working_bytes(self) -> int:
        return DECODING_BYTES * self.coded_pixels


def read_clip(data: bytes, limits: ClipLimits) -> tuple[Size, Clip]:
    return decode_clip(data, probe_clip(data, limits), limits, threading.Event())


def probe_clip(data: bytes, limits: ClipLimits) -> ClipPlan:
    with open_video(data) as (file, stream):
        width, height = max(1, stream.width), max(1, stream.height)
        size = Size(max(1, round(width * (stream.sample_aspect_ratio or 1))), height)
        times, rate = _timeline(file, stream, limits.seconds)
    wanted = _at_constant_rate(times, rate)[list(limits.pick(len(times), rate))]
    return ClipPlan(size, width * height, len(times), wanted, rate * len(wanted) / len(times))


def decode_clip(data: bytes, plan: ClipPlan, limits: ClipLimits, abandoned: threading.Event) -> tuple[Size, Clip]:
    """The video's upright size, and the frames that are kept. Only those are ever held, and each is scaled at once."""
    deadline, wanted = time.monotonic() + DECODING_S, plan.wanted
    kept, count = np.empty(0, np.uint8), 0
    with open_video(data, min(max(plan.coded_pixels, GROWN_PIXELS), MAX_PIXELS)) as (file, stream):
        for count, frame in enumerate(file.decode(stream), 1):
            _check_size(frame)
            if time.monotonic() > deadline or abandoned.is_set():
                raise BadRequest("video", f"may take at most {DECODING_S} seconds to decode; send a smaller one")
            if count == 1:
                converter = _FrameConverter(frame, stream.sample_aspect_ratio or 1, limits)
                kept = allocate(len(wanted), *converter.fitted[::-1], 3)
            if (places := wanted == count - 1).any():
                kept[places] = converter.convert(frame)
        if count < 0.9 * plan.count:  # a few packets may show nothing, as those do that refer to frames cut away
            raise BadRequest("video", f"is damaged: only {count} of its {plan.count} frames can be decoded")
        if (places := wanted >= count).any():
            kept[places] = converter.convert(frame)
    return converter.size, Clip(kept, plan.fps)


@contextlib.contextmanager
def open_video(data: bytes, max_pixels: int | None = None) -> Iterator[tuple[Any, Any]]:
    """The container and its video stream. FFmpeg's errors within the block become a refusal."""
    import av

    allowed = {"format_whitelist": ",".join(FORMATS), "protocol_whitelist": "none"}
    max_pixels = max_pixels or MAX_PIXELS
    bounded = {"max_pixels": str(2 * max_pixels)}  # a decoder counts its padding too
    try:
        with av.open(
            io.BytesIO(data), "r", options=bounded, container_options=allowed, metadata_errors="ignore"
        ) as file:
            videos = (each for each in file.streams.video if not each.disposition & each.disposition.attached_pic)
            stream: Any = next(videos, None)
            if stream is None or stream.codec_context is None:
                raise BadRequest("video", "has no video track in a known codec")
            _check_size(stream)
            stream.codec_context.options, stream.thread_type, stream.thread_count = bounded, "AUTO", 4
            yield file, stream
    except (av.FFmpegError, OSError):
        kinds = f"a video of up to {max_pixels} pixels a frame in one of the formats {', '.join(FORMATS)}"
        raise BadRequest("video", f"is damaged or cut off, or is not {kinds}") from None


def _check_size(video: Any) -> None:
    if video.width * video.height > MAX_PIXELS:
        raise BadRequest("video", f"a frame may have at most {MAX_PIXELS} pixels, got {video.width}x{video.height}")


def _timeline(file: Any, stream: Any, seconds: float) -> tuple[NDArray[np.float64], float]:
    """When each frame is shown, from 0, and their mean rate. A header may lack both, or be wrong."""
    stamps, end = [], 0.0
    for packet in file.demux():
        if packet.is_corrupt:
            raise BadRequest("video", "is damaged or cut off")
        if not packet.size or (stamp := packet.dts if packet.pts is None else packet.pts) is None:
            continue
        end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index and not packet.is_discard:  # a trimmed video marks its hidden frames so
            stamps.append(float(stamp * packet.time_base))
        if len(stamps) > MAX_FRAMES:
            raise BadRequest("video", f"may last at most {seconds:g} seconds, and have {MAX_FRAMES} frames")
    stated_s = (file.duration or 0) / 1e6
    stated_rates = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
    if not stamps:
        raise BadRequest("video", "is damaged or cut off: it has no frames")
    if end < 0.9 * stated_s - 0.1:
        raise BadRequest("video", f"is cut off after {end:.1f} of its {stated_s:.1f} seconds")
    times = np.sort(stamps) - min(stamps)
    gaps, span = len(times) - 1, float(times[-1])
    true_rates = (rate for rate in stated_rates if abs(gaps / rate - span) <= ROUNDING_S)
    rate = next(true_rates, gaps / span if span else 24.0)
    if span > seconds:
        raise BadRequest("video", f"may last at most {seconds:g} seconds, got {len(times) / rate:.2f}")
    return times, rate


def _at_constant_rate(times: NDArray[np.float64], rate: float) -> NDArray[np.intp]:
    """The frame that is displayed at each tick of the mean rate. If the rate is constant, that is each frame once."""
    ticks = np.arange(len(times)) / rate
    if np.abs(times - ticks).max() < 0.5 / rate:
        return np.arange(len(times))
    return np.searchsorted(times, ticks + ROUNDING_S, "right") - 1


class _FrameConverter:
    """Makes frames upright, with square pixels and in sRGB, as a player would. The first frame sets the size."""

    def __init__(self, first: Any, pixel_aspect: float, limits: ClipLimits) -> None:
        from av.video.reformatter import VideoReformatter

        stored = first.side_data.get("DISPLAYMATRIX")
        self.transposes = _transposes(np.frombuffer(bytes(stored), np.int32).tolist()) if stored else []
        sides = max(1, round(first.width * pixel_aspect)), first.height
        self.size = Size(*(sides[::-1] if Image.Transpose.TRANSPOSE in self.transposes else sides))
        self.fitted, self.reformatter = limits.fit(self.size), VideoReformatter()
        hdr = first.color_trc in HDR_CURVES
        self.colour: dict[str, Any] = {"dst_color_trc": "BT709", "dst_color_primaries": "BT709"} if hdr else {}
        self.background: Colour | None = None  # chosen once, so that it does not flicker

    def convert(self, frame: Any) -> Pixels:
        transparent = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        layout = "rgba" if transparent else "rgb24"
        picture = Image.fromarray(self.reformatter.reformat(frame, format=layout, **self.colour).to_ndarray())
        if transparent:
            self.background = self.background or background_for(picture)
            picture = flatten(picture, picture, self.background)
        for transpose in self.transposes:
            picture = picture.transpose(transpose)
        return np.asarray(picture.resize(self.fitted, Image.Resampling.BICUBIC))


def _transposes(matrix: Sequence[int]) -> list[Image.Transpose]:
    """A display matrix takes (x, y) to (ax + cy, bx + dy). It may mirror too, which an angle would not tell."""
    a, b, _, c, d = matrix[:5]
    swapped = abs(b) > abs(a)
    needed = {
        Image.Transpose.TRANSPOSE: swapped,
        Image.Transpose.FLIP_LEFT_RIGHT: (c if swapped else a) < 0,
        Image.Transpose.FLIP_TOP_BOTTOM: (b if swapped else d) < 0,
    }
    return [transpose for transpose, applies in needed.items() if applies]
