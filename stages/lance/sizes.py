"""How Lance fits pictures and videos to its six shapes, and which frames it takes. Imports no torch."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.lance.options import SourceOptions
from stages.mot import CELL, SIDES
from stages.mot.flow import MAX_SOURCE_PIXELS, resized, size_of
from stages.mot.messages import Frames
from stages.sizes import Frame, Size, Sizes
from stages.video.messages import ClipLimits

ASPECTS = (21 / 9, 16 / 9, 4 / 3, 1, 3 / 4, 9 / 16)
TOWER_CELL = 28  # pixels a side of one of the vision tower's tokens
STRIDE, FPS, MAX_FRAMES = 4, 12, 121  # a latent frame stands for STRIDE frames, but the first for one
SAMPLED_SECONDS = 6
CLIP_PIXELS = 1920 * 1088  # of a frame; larger ones are scaled down as they are read


def buckets(side: int) -> list[Size]:
    """For each aspect, the better of two roundings to about side x side pixels: width first, or height first."""

    def snapped(length: float) -> int:
        return round(length / CELL) * CELL

    def best(aspect: float) -> Size:
        width, height = snapped(math.sqrt(side**2 * aspect)), snapped(math.sqrt(side**2 / aspect))
        both = Size(width, snapped(width / aspect)), Size(snapped(height * aspect), height)
        return min(both, key=lambda size: (abs(size.width / size.height - aspect), abs(math.prod(size) - side**2)))

    return [best(aspect) for aspect in ASPECTS]


def bucket(source: Size, side: int) -> Size:
    return min(buckets(side), key=lambda size: abs(size.width / size.height - source.width / source.height))


def fitted(frames: Frames, size: Size) -> Frames:
    """The largest centre of that shape, at that size. It is rounded as torchvision's RandomResizedCrop rounds."""
    (width, height), aspect = size_of(frames), size.width / size.height
    kept = Size(round(math.sqrt(width * height * aspect)), round(math.sqrt(width * height / aspect)))
    if kept.width > width or kept.height > height:
        kept = Size(round(height * aspect), height) if width / height > aspect else Size(width, round(width / aspect))
    kept = Size(*(max(1, side) for side in kept))
    left, top = (width - kept.width) // 2, (height - kept.height) // 2
    return np.stack([resized(frame[top : top + kept.height, left : left + kept.width], size) for frame in frames])


def for_tower(frames: Frames, side: int) -> Frames:
    """The authors round this bucket to the VAE's cells too, and then trim it to the tower's."""
    width, height = size = bucket(size_of(frames), side)
    across, down = width % TOWER_CELL, height % TOWER_CELL
    return fitted(frames, size)[:, down // 2 : height - down // 2, across // 2 : width - across // 2]


def pick(count: int, fps: float) -> list[int]:
    """4k + 1 frames, spread over the whole video: 12 a second, up to 6 seconds' worth."""
    wanted = round(min(count / max(1, round(fps)), SAMPLED_SECONDS) * FPS)
    return list(np.linspace(0, count - 1, max(wanted - 1, 0) // STRIDE * STRIDE + 1, dtype=int).tolist())


def bounded(size: Size) -> Size:
    scale = min(1, math.sqrt(CLIP_PIXELS / math.prod(size)))
    return Size(*(max(1, round(side * scale)) for side in size))


@dataclass(frozen=True)
class LanceSizes(Sizes):
    moving: bool = False
    source_options: SourceOptions = dataclasses.field(default_factory=SourceOptions)

    def given(self, options: Mapping[str, Any]) -> Sizes:
        return dataclasses.replace(self, source_options=SourceOptions.read(options))

    def like(self, source: Size) -> Size:
        return bucket(source, self.source_options.sides(moving=self.moving)[0])

    def frame(self, size: Size) -> Frame:
        """The authors' widest bucket is past the position table. Only an edit may have it."""
        return Frame(size, size) if size == WIDEST and not self.moving else super().frame(size)


WIDEST = buckets(768)[0]
PICTURES = LanceSizes(Size(768, 768), CELL, SIDES, None, source_aspect=math.inf, source_pixels=MAX_SOURCE_PIXELS)
VIDEOS = dataclasses.replace(PICTURES, default=Size(848, 480), moving=True)
WATCHED, EDITED = ClipLimits(60, pick, bounded), ClipLimits(15, pick, bounded)
