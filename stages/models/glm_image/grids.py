"""The geometry of prior tokens: how many there are, where they sit, and what the denoiser gets."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

CELL = 32  # pixels a side under one prior token

Grid = tuple[int, int]  # rows, columns
Ids = NDArray[np.int64]


def positions(items: Sequence[int | Grid]) -> Ids:
    """Rotary positions (3, tokens) of a sequence of text runs (lengths) and grids."""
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
    """A (rows, columns) grid of codes as one id for each denoiser patch, row by row."""
    return codes.repeat(2, axis=0).repeat(2, axis=1).ravel()
