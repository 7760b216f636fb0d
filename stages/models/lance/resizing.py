"""Resizes Lance's inputs for its VAE and its ViT: whole by default, or cropped as in the reference code."""

import math
from typing import Literal

import numpy as np

from stages.models.lance.options import SourceOptions
from stages.models.lance.sizes import TOWER_CELL, bucket, inner_size, tower_size
from stages.mot.flow import resized, size_of
from stages.mot.messages import Frames
from stages.sizes import Frame, Size


def for_vae(frames: Frames, frame: Frame, options: SourceOptions) -> Frames:
    """Resizes to the canvas. The whole input lies in the part that is returned, letterboxed if necessary."""
    if options.resize_mode == "crop":
        return centre_cropped(frames, frame.canvas)
    inner = _scaled(frames, inner_size(size_of(frames), frame.size))
    return _padded(_padded(inner, frame.size, "constant"), frame.canvas, "edge")


def for_vit(frames: Frames, options: SourceOptions, *, is_video: bool) -> Frames:
    side = options.sides(is_video=is_video)[1]
    if options.resize_mode != "crop":
        return _scaled(frames, tower_size(size_of(frames), side))
    # The reference code rounds this bucket to the VAE's token size too, and then trims it to the ViT's.
    width, height = size = bucket(size_of(frames), side)
    across, down = width % TOWER_CELL, height % TOWER_CELL
    return centre_cropped(frames, size)[:, down // 2 : height - down // 2, across // 2 : width - across // 2]


def centre_cropped(frames: Frames, size: Size) -> Frames:
    """Crops the centre to the size's aspect ratio and resizes it, rounding as torchvision's RandomResizedCrop does."""
    (width, height), aspect = size_of(frames), size.width / size.height
    kept = Size(round(math.sqrt(width * height * aspect)), round(math.sqrt(width * height / aspect)))
    if kept.width > width or kept.height > height:
        kept = Size(round(height * aspect), height) if width / height > aspect else Size(width, round(width / aspect))
    kept = Size(*(max(1, side) for side in kept))
    left, top = (width - kept.width) // 2, (height - kept.height) // 2
    return _scaled(frames[:, top : top + kept.height, left : left + kept.width], size)


def _scaled(frames: Frames, size: Size) -> Frames:
    if size_of(frames) == size:
        return frames
    scaled = np.empty((len(frames), size.height, size.width, 3), np.uint8)
    for index, frame in enumerate(frames):
        scaled[index] = resized(frame, size)
    return scaled


def _padded(frames: Frames, size: Size, mode: Literal["constant", "edge"]) -> Frames:
    across, down = (outer - inner for outer, inner in zip(size, size_of(frames), strict=True))
    margins = (0, 0), (down // 2, down - down // 2), (across // 2, across - across // 2), (0, 0)
    return np.pad(frames, margins, mode) if across or down else frames
