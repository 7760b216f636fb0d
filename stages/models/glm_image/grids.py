"""The grids of prior tokens: their positions, and their upsampling for the denoiser."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

CELL = 32  # the side of one prior token, in pixels

Grid = tuple[int, int]  # rows, columns
Ids = NDArray[np.int64]


def positions(items: Sequence[int | Grid]) -> Ids:
    """Returns M-RoPE positions (3, tokens) for a sequence of text lengths and image grids."""
    parts, base = [], 0
    for item in items:
        if isinstance(item, int):
            parts.append(base + np.tile(np.arange(item), (3, 1)))
            base += item
        else:
            parts.append(base + np.indices((1, *item)).reshape(3, -1))
            base += max(item)
    return np.concatenate(parts, axis=1).astype(np.int64)


def upsample(codes: Ids) -> Ids:
    """Turns a (rows, columns) grid of codes into one id for each denoiser patch, in row-major order."""
    return codes.repeat(2, axis=0).repeat(2, axis=1).ravel()
