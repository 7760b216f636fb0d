"""The image sizes that a model accepts, and how a requested size is fitted to the grid that it generates on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from stages.errors import BadRequest


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


@dataclass(frozen=True)
class Frame:
    size: Size  # what the client gets
    canvas: Size  # the size that the model generates
    scaled: bool = False  # the canvas is scaled to cover the size before its centre is cut out


@dataclass(frozen=True)
class Sizes:
    default: Size
    grid: int
    sides: tuple[int, int]  # least and most
    source_sides: tuple[int, int] | None  # None if the flow resizes sources itself
    source_aspect: float
    source_pixels: int  # of all sources together, once resized
    trained: tuple[Size, ...] = ()  # if any, the only canvases that the model can generate

    def frame(self, size: Size) -> Frame:
        least, most = self.sides
        if min(size) < least or max(size) > most:
            raise BadRequest("size", f"each side must be from {least} to {most} pixels, got {size}")
        canvas = Size(*(math.ceil(side / self.grid) * self.grid for side in size))
        if not self.trained or canvas in self.trained:
            return Frame(size, canvas)

        def misfit(other: Size) -> tuple[float, float]:
            across, down = math.log(other.width / size.width), math.log(other.height / size.height)
            return round(abs(across - down), 6), abs(across + down)

        return Frame(size, min(self.trained, key=misfit), scaled=True)

    def like(self, source: Size) -> Size:
        """An edit's default size: its first source's, scaled into the limits."""
        scale = _scale_into(source, self.sides)
        return Size(*(round(side * scale) for side in source))

    def given(self, options: Mapping[str, Any]) -> "Sizes":
        """These sizes under a request's model options."""
        return self

    def for_edit(self, sources: Sequence[Size]) -> Size:
        return self.like(sources[0])

    def for_source(self, source: Size) -> Size:
        """The size at which a source reaches the flow."""
        if max(source) > self.source_aspect * min(source):
            raise BadRequest("image", f"one side may be at most {self.source_aspect:g} times the other, got {source}")
        if self.source_sides is None:
            return source
        scale = _scale_into(source, self.source_sides)
        most = self.source_sides[1] // self.grid
        cells = [min(max(round(side * scale / self.grid), 1), most) for side in source]
        least = math.ceil(max(cells) / self.source_aspect)  # rounding must not push it past the limit
        return Size(*(max(count, least) * self.grid for count in cells))


def _scale_into(size: Size, sides: tuple[int, int]) -> float:
    return min(max(1.0, sides[0] / min(size)), sides[1] / max(size))
