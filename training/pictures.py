"""Turns a scene into prior codes, and codes into the image that the demo should generate.

A shape fills a box of k x k cells. A cell's code names the shape, its colour and which tile of the
box it is; an empty cell's code names the background. Shades and the background's gradient are left
to the denoiser.
"""

import functools
import math
import random
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from stages.models.glm_image.grids import CELL, Grid, Ids
from training.scenes import COLOURS, SHAPES, Scene

BOXES = (2, 3, 4, 6)
FIRST_TILE = {k: sum(j * j for j in BOXES if j < k) for k in BOXES}
TILES = sum(k * k for k in BOXES)
PATTERNS = 1 + len(SHAPES) * TILES  # pattern 0 is the empty cell
CODES = PATTERNS * len(COLOURS)  # code = pattern * len(COLOURS) + colour
NAMES = list(COLOURS)


class Item(NamedTuple):
    shape: int
    colour: int
    big: bool
    slot: int


class Layout(NamedTuple):
    background: int
    items: list[Item]


def arrange(scene: Scene, rng: random.Random) -> Layout:
    """Chooses all that the scene leaves open. Unplaced shapes keep the prompt's order, which is easier to learn."""
    named = {group.colour for group in scene.groups}
    background = scene.background or next(name for name in ("white", "black", "grey") if name not in named)
    total = sum(group.count for group in scene.groups)
    if scene.relation:
        line = rng.choice((0, 1, 1, 2))
        slots = [line, line + 6] if scene.relation in ("above", "below") else [3 * line, 3 * line + 2]
        if scene.relation in ("below", "right"):
            slots.reverse()
    else:
        slots = [4] if total == 1 and rng.random() < 0.4 else sorted(rng.sample(range(9), total))
    items = []
    for group in scene.groups:
        shape = SHAPES.index(group.shape or rng.choice(SHAPES))
        colour = NAMES.index(group.colour or rng.choice([name for name in NAMES if name != background]))
        big = group.size != "small" and (total == 1 or scene.relation is not None)
        for _ in range(group.count):
            slot = slots.pop(0)
            items.append(Item(shape, colour, big, slot if group.place is None else group.place))
    return Layout(NAMES.index(background), items)


@functools.cache
def box(grid: Grid, slot: int, big: bool) -> tuple[int, int, int]:
    """Top, left and side of a slot's box, in cells."""
    k = min(BOXES, key=lambda side: abs(side - min(grid) * (0.37 if big else 0.25)))
    margins = [(side - min(grid)) // 4 + (min(grid) > 8) * (1 if big else min(grid) // 12) for side in grid]
    top, left = (m + i * (side - k - 2 * m) // 2 for side, m, i in zip(grid, margins, divmod(slot, 3), strict=True))
    return top, left, k


def encode(layout: Layout, grid: Grid) -> Ids:
    codes = np.full(grid, layout.background, dtype=np.int64)
    for item in layout.items:
        top, left, k = box(grid, item.slot, item.big)
        patterns = 1 + item.shape * TILES + FIRST_TILE[k] + np.arange(k * k).reshape(k, k)
        codes[top : top + k, left : left + k] = patterns * len(COLOURS) + item.colour
    return codes


def silhouette(shape: str, side: int) -> Image.Image:
    """The shape, smooth-edged, on a square canvas with a margin."""
    full = side * 4
    canvas = Image.new("L", (full, full))

    def ring(radii: list[float], drop: float = 0.0) -> list[tuple[float, float]]:
        turns = [2 * math.pi * i / len(radii) for i in range(len(radii))]
        return [(0.5 + r * math.sin(a), 0.5 + drop - r * math.cos(a)) for r, a in zip(radii, turns, strict=True)]

    outline = {
        "circle": ring([0.42] * 180),
        "square": [(0.11, 0.11), (0.89, 0.11), (0.89, 0.89), (0.11, 0.89)],
        "triangle": [(0.5, 0.1), (0.93, 0.88), (0.07, 0.88)],
        "star": ring([0.47, 0.21] * 5, drop=0.04),
        "diamond": ring([0.44] * 4),
    }[shape]
    ImageDraw.Draw(canvas).polygon([(x * full, y * full) for x, y in outline], fill=255)
    return canvas.reduce(4)


@functools.cache
def _atlas(device: torch.device) -> Tensor:
    """Each pattern's coverage, (PATTERNS, CELL, CELL)."""
    tiles = [np.zeros((1, CELL, CELL))]
    for shape in SHAPES:
        for k in BOXES:
            whole = np.asarray(silhouette(shape, k * CELL)) / 255
            tiles.append(whole.reshape(k, CELL, k, CELL).transpose(0, 2, 1, 3).reshape(-1, CELL, CELL))
    return torch.tensor(np.concatenate(tiles), dtype=torch.float32, device=device)


def render(codes: Tensor) -> Tensor:
    """Codes (batch, rows, columns) as pictures (batch, 3, height, width) in [-1, 1]."""
    (batch, rows, columns), device = codes.shape, codes.device
    palette = torch.tensor(list(COLOURS.values()), device=device) / 127.5 - 1
    palette = palette + 0.1 * (torch.rand(batch, 1, 1, device=device) - 0.5)
    each = torch.arange(batch, device=device)
    cover = _atlas(device)[codes // len(COLOURS)].transpose(2, 3).reshape(batch, 1, rows * CELL, columns * CELL)
    shape_rgb = palette[each[:, None, None], codes % len(COLOURS)].permute(0, 3, 1, 2)
    shape_rgb = torch.nn.functional.interpolate(shape_rgb, scale_factor=CELL)
    slope = 0.08 * (torch.rand(2, batch, 1, 1, 1, device=device) - 0.5)
    down, across = (torch.linspace(-1, 1, side * CELL, device=device) for side in (rows, columns))
    background_rgb = (
        palette[each, codes.flatten(1).amin(1)][:, :, None, None] + slope[0] * down[:, None] + slope[1] * across
    )
    return (background_rgb + cover * (shape_rgb - background_rgb)).clamp(-1, 1)


def code_features() -> Tensor:
    """Returns (CODES, features): colour, pattern, shape, tile, coverage and position in the box.

    Similar codes share features, so training one also trains the others.
    """
    pattern, colour = np.divmod(np.arange(CODES), len(COLOURS))
    filled = pattern > 0
    shape, tile = np.divmod(pattern - 1, TILES)
    factors = (colour + len(COLOURS) * filled, pattern, (shape + 1) * filled, (tile + 1) * filled)
    hot = [torch.nn.functional.one_hot(torch.tensor(factor)) for factor in factors]
    cover = torch.nn.functional.avg_pool2d(_atlas(torch.device("cpu")), 4).flatten(1)
    centres = [(index + 0.5) / k for k in BOXES for cell in np.ndindex(k, k) for index in cell]
    place = (torch.tensor(centres).view(TILES, 2)[tile] - 0.5) * torch.tensor(filled)[:, None]
    return torch.cat([*hot, cover[pattern] / 4, place * 4], dim=1).float()
