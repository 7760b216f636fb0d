"""Lance's input and output sizes, and its sampling of video frames. Imports no torch."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.models.lance.options import SourceOptions
from stages.mot import CELL, SIDES
from stages.mot.flow import MAX_SOURCE_PIXELS
from stages.requests.video import ClipLimits
from stages.sizes import Frame, Size, Sizes

ASPECTS = (21 / 9, 16 / 9, 4 / 3, 1, 3 / 4, 9 / 16)
TOWER_CELL = 28  # the side of one ViT token, in pixels
STRIDE, FPS, MAX_FRAMES = 4, 12, 121  # a latent frame covers STRIDE frames, except the first, which covers one
MAX_SOURCE_FRAMES = 69  # the most that the authors give the model of one video
MAX_STRETCH = 1.02  # the factor by which an input's aspect ratio may change to fit a bucket
CROPPED_CLIP_PIXELS = 1920 * 1088  # of a frame that is read to be cropped; larger ones are scaled down first


def buckets(side: int) -> list[Size]:
    """Returns one size of about side x side pixels for each aspect ratio, rounding width or height first."""

    def snapped(length: float) -> int:
        return round(length / CELL) * CELL

    def best(aspect: float) -> Size:
        width, height = snapped(math.sqrt(side**2 * aspect)), snapped(math.sqrt(side**2 / aspect))
        both = Size(width, snapped(width / aspect)), Size(snapped(height * aspect), height)
        return min(both, key=lambda size: (abs(size.width / size.height - aspect), abs(math.prod(size) - side**2)))

    return [best(aspect) for aspect in ASPECTS]


def bucket(source: Size, side: int) -> Size:
    return min(buckets(side), key=lambda size: abs(size.width / size.height - source.width / source.height))


def result_size(source: Size, side: int) -> Size:
    """Returns the input's aspect ratio at about side x side pixels: a bucket if one matches, or else a custom size."""
    if _same_shape(source, nearest := bucket(source, side)):
        return nearest
    aspect = max(source) / min(source)
    long = min(round(side * math.sqrt(aspect) / CELL) * CELL, SIDES[1])
    short = max(round(long / aspect), CELL)
    on_grid, exact = (_oriented(long, each, source) for each in (round(short / CELL) * CELL, short))
    return on_grid if _same_shape(source, on_grid) else exact


def inner_size(source: Size, outer: Size) -> Size:
    """Returns the largest size with the input's aspect ratio that fits in `outer`."""
    scale = min(outer.width / source.width, outer.height / source.height)
    inner = Size(*(max(1, round(side * scale)) for side in source))
    return outer if _same_shape(source, outer) or sum(outer) - sum(inner) <= 2 else inner


def tower_size(source: Size, side: int) -> Size:
    """Returns the input's aspect ratio in whole ViT tokens, at about side x side pixels. Such a size maps to itself."""
    tokens, aspect = (side // TOWER_CELL) ** 2, max(source) / min(source)
    ideal = math.sqrt(tokens / aspect)  # tokens along the short side
    if not any(each % TOWER_CELL for each in source) and -1.25 <= min(source) // TOWER_CELL - ideal <= 0.25:
        return source
    short = max(1, math.floor(ideal))
    return _oriented(min(round(short * aspect), tokens) * TOWER_CELL, short * TOWER_CELL, source)


def pick(count: int, fps: float) -> list[int]:
    """Samples 12 frames a second, evenly from the first frame to the last."""
    wanted = min(max(round(count / fps * FPS), min(count, 2)), MAX_SOURCE_FRAMES)
    return list(np.linspace(0, count - 1, wanted).round().astype(int).tolist())


def pick_as_reference(count: int, fps: float) -> list[int]:
    """The authors round the count down to 4k + 1, which leaves a very short video only its first frame."""
    wanted = min(round(count / max(1, round(fps)) * FPS), MAX_SOURCE_FRAMES)
    return list(np.linspace(0, count - 1, max(wanted - 1, 0) // STRIDE * STRIDE + 1, dtype=int).tolist())


def latent_frames(frames: int) -> int:
    """Returns the fewest latent frames that decode to at least this many frames."""
    return math.ceil((frames - 1) / STRIDE) + 1


def _same_shape(one: Size, other: Size) -> bool:
    return 1 / MAX_STRETCH <= one.width * other.height / (one.height * other.width) <= MAX_STRETCH


def _oriented(long: int, short: int, like: Size) -> Size:
    return Size(long, short) if like.width >= like.height else Size(short, long)


def _within(size: Size, pixels: int) -> Size:
    scale = min(1, math.sqrt(pixels / math.prod(size)))
    return Size(*(max(1, round(side * scale)) for side in size))


@dataclass(frozen=True)
class LanceSizes(Sizes):
    is_video: bool = False
    source_options: SourceOptions = dataclasses.field(default_factory=SourceOptions)

    def given(self, options: Mapping[str, Any]) -> Sizes:
        return dataclasses.replace(self, source_options=SourceOptions.read(options))

    def like(self, source: Size) -> Size:
        side = self.source_options.sides(is_video=self.is_video)[0]
        return bucket(source, side) if self.source_options.resize_mode == "crop" else result_size(source, side)

    def frame(self, size: Size) -> Frame:
        """The reference code's widest bucket exceeds the position table, so only an edit may use it."""
        return Frame(size, size) if size == WIDEST and not self.is_video else super().frame(size)


class LanceClips(ClipLimits):
    def given(self, options: Mapping[str, Any], result: Callable[[Size], Size] | None = None) -> ClipLimits:
        chosen = SourceOptions.read(options)
        side = chosen.sides(is_video=True)[1]

        def fit(source: Size) -> Size:
            """Decodes no more pixels than the ViT or the VAE will need."""
            if chosen.resize_mode == "crop":
                return _within(source, CROPPED_CLIP_PIXELS)
            if result is None:
                return tower_size(source, side)
            return max(inner_size(source, result(source)), _within(source, side**2), key=math.prod)

        return LanceClips(self.seconds, pick_as_reference if chosen.frame_sampling == "reference" else pick, fit)


WIDEST = buckets(768)[0]
PICTURES = LanceSizes(Size(768, 768), CELL, SIDES, None, source_aspect=math.inf, source_pixels=MAX_SOURCE_PIXELS)
VIDEOS = dataclasses.replace(PICTURES, default=Size(848, 480), is_video=True)
WATCHED, EDITED = (LanceClips(seconds, pick, Size._make).given({}) for seconds in (60, 15))
