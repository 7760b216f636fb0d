"""BAGEL's options and sizes, with the defaults of its authors' app. Imports no torch."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from stages.messages import Sampling
from stages.mot import CELL, SIDES, TABLE_SIDE
from stages.mot.flow import MAX_SOURCE_PIXELS
from stages.mot.options import MAX_STEPS, Guidance, Options, Scale
from stages.sizes import Size, Sizes

PATCH, PATCHES_A_SIDE = 14, 70  # of the ViT
MAX_PIXELS = 1344 * 1344
EDITING = {"cfg_img_scale": 2.0, "cfg_interval": (0.0, 1.0), "cfg_renorm_type": "text_channel"}


class Transform(Options):
    max_image_size: int
    min_image_size: int
    image_stride: int

    def fit(self, size: Size) -> Size:
        """Follows the reference code, which rounds after each of its three scalings."""

        def scaled(size: Size, scale: float) -> Size:
            return Size(*(max(1, round(round(side * scale) / self.image_stride)) * self.image_stride for side in size))

        size = scaled(size, max(min(self.max_image_size / max(size), 1), self.min_image_size / min(size)))
        if size.width * size.height > MAX_PIXELS:
            size = scaled(size, MAX_PIXELS / (size.width * size.height))  # the reference code omits the square root too
        return scaled(size, self.max_image_size / max(size)) if max(size) > self.max_image_size else size


class VaeTransform(Transform):
    max_image_size: int = Field(default=1024, ge=CELL, le=CELL * TABLE_SIDE)
    min_image_size: int = Field(default=512, ge=1, le=CELL * TABLE_SIDE)
    image_stride: Literal[16] = 16


class VitTransform(Transform):
    max_image_size: int = Field(default=980, ge=PATCH, le=PATCH * PATCHES_A_SIDE)
    min_image_size: int = Field(default=224, ge=1, le=PATCH * PATCHES_A_SIDE)
    image_stride: Literal[14] = 14


class TextOptions(Options):
    think: bool = False
    max_think_token_n: int | None = Field(None, ge=2, le=8192)  # the start token counts
    do_sample: bool | None = None
    text_temperature: float = Field(0.3, ge=0, le=100)
    vae_transform: VaeTransform = VaeTransform()
    vit_transform: VitTransform = VitTransform()

    def sampling(self, general: Sampling) -> Sampling:
        if self.do_sample is None:
            return general
        return dataclasses.replace(general, temperature=self.text_temperature * self.do_sample)


class DenoiseOptions(TextOptions, Guidance):
    cfg_img_scale: Scale = 1.5
    cfg_renorm_type: Literal["global", "channel", "text_channel"] = "global"
    num_timesteps: int = Field(ge=2, le=MAX_STEPS)  # counts both ends of the schedule, so it is steps + 1

    @property
    def scales(self) -> tuple[float, ...]:
        text = super().scales
        return (*text, self.cfg_img_scale) if text and self.cfg_img_scale > 1 else text


@dataclass(frozen=True)
class BagelSizes(Sizes):
    transform: Transform = dataclasses.field(default_factory=VaeTransform)

    def given(self, options: Mapping[str, Any]) -> Sizes:
        return dataclasses.replace(self, transform=TextOptions.read(options).vae_transform)

    def like(self, source: Size) -> Size:
        return self.transform.fit(source)

    def for_edit(self, sources: Sequence[Size]) -> Size:
        return self.like(sources[-1])


SIZES = BagelSizes(Size(1024, 1024), CELL, SIDES, None, source_aspect=TABLE_SIDE, source_pixels=MAX_SOURCE_PIXELS)
