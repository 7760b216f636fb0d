"""What a model says of the pictures and videos that it takes, and the messages that carry videos. Imports no torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.messages import Pixels, Weights
from stages.sizes import Frame, Size, Sizes


@dataclass(frozen=True, eq=False)
class Clip:
    frames: NDArray[np.uint8]  # (frames, height, width, 3), upright
    fps: float


@dataclass(frozen=True)
class ClipLimits:
    """How the ingress cuts a video down, before it travels to any stage."""

    seconds: float  # the longest that is taken
    pick: Callable[[int, float], Sequence[int]]  # which frames to keep, given their count and mean rate
    fit: Callable[[Size], Size]  # the size to keep them at

    def given(self, options: Mapping[str, Any], result: Callable[[Size], Size] | None = None) -> "ClipLimits":
        """These limits under a request's model options. For an edit, `result` gives its size from its source's."""
        return self


@dataclass(frozen=True)
class VisionLimits:
    """What a model that answers in words can be shown."""

    pictures: Sizes
    clips: ClipLimits | None = None


@dataclass(frozen=True)
class VideoLimits:
    sizes: Sizes  # of the result, and of a first frame
    frames: int  # the most
    clips: ClipLimits  # of a video to edit


@dataclass(frozen=True)
class VideoRequest:
    """One video to make, with every default filled in."""

    prompt: str
    frame: Frame
    frames: int
    fps: float
    steps: int
    guidance: float
    seed: int
    first_frame: Pixels | None = None
    source: Clip | None = None  # to edit
    lossless: bool = False  # no step cache
    options: dict[str, Any] = field(default_factory=dict)
    weights: Weights = field(default_factory=Weights)


@dataclass(frozen=True)
class Video:
    data: bytes  # MP4
    size: Size
    frames: int
    fps: float
