"""What the ingress knows of a pipeline: its sizes, and the arguments of each way to call it. Imports no torch."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from stages.errors import BadRequest
from stages.models.generic.facts import FRAME_COUNT_NAMES, REFERENCE_LISTS
from stages.requests.fields import option_value
from stages.requests.image_fields import MAX_PROMPT
from stages.sizes import Size, Sizes

TEXT_ENCODER, DIT, VAE = "text_encoder", "dit", "vae"
INDEX_FILES = ("model_index.json", "modular_model_index.json")
MAX_CONTROLS = 4
MAX_ITEMS = 256  # of a list, such as a schedule
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}
TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number", str: "a string"}
Mode = Literal["text", "image", "mask"]  # a request has only a prompt, or an image too, or an image and a mask


@dataclass(frozen=True)
class Argument:
    """The values that a request may give for one argument of a pipeline."""

    scalar: type | None = None  # bool, int, float or str
    item: type | None = None  # of a list, if it takes one
    length: int | None = None  # of that list, if it is fixed
    is_tuple: bool = False
    choices: tuple[Any, ...] = ()
    limits: tuple[float, float] = (-math.inf, math.inf)  # of each number

    def checked(self, name: str, value: Any) -> Any:
        """The value as the pipeline takes it. A form has only text, which is read as JSON unless text is wanted."""
        if self.scalar is not str:
            value = option_value(value, name) if isinstance(value, str) or self.item is not str else value
        if self.item and isinstance(value, list | tuple):
            if len(value) != self.length if self.length else not 1 <= len(value) <= MAX_ITEMS:
                raise BadRequest(name, f"must have {self.length or f'from 1 to {MAX_ITEMS}'} items, got {len(value)}")
            items = [self._checked_scalar(name, each, self.item) for each in value]
            return tuple(items) if self.is_tuple else items
        return self._checked_scalar(name, value, self.scalar)

    def __str__(self) -> str:
        if self.choices:
            return f"one of {', '.join(map(str, self.choices))}"
        forms = [TYPE_NAMES[self.scalar]] if self.scalar else []
        if self.item:
            forms.append(f"a list in which each item is {TYPE_NAMES[self.item]}")
        return " or ".join(forms)

    def schema(self) -> dict[str, Any]:
        """The same rules as a JSON Schema."""
        if self.choices:
            return {"enum": list(self.choices)}
        forms = [self._scalar_schema(self.scalar)] if self.scalar else []
        if self.item:
            lengths = {"minItems": self.length or 1, "maxItems": self.length or MAX_ITEMS}
            forms.append({"type": "array", "items": self._scalar_schema(self.item), **lengths})
        return forms[0] if len(forms) == 1 else {"anyOf": forms}

    def _scalar_schema(self, kind: type) -> dict[str, Any]:
        limits = zip(("minimum", "maximum"), self.limits, strict=True) if kind in (int, float) else ()
        return {"type": JSON_TYPES[kind], **{end: value for end, value in limits if math.isfinite(value)}}

    def _checked_scalar(self, name: str, value: Any, kind: type | None) -> Any:
        fits = type(value) is kind or (kind is float and type(value) is int)
        if not fits or (self.choices and value not in self.choices):
            raise BadRequest(name, f"must be {self}, got {value!r:.40}")
        if kind is str and len(value) > MAX_PROMPT:
            raise BadRequest(name, f"may have at most {MAX_PROMPT} characters, got {len(value)}")
        if kind in (int, float) and not self.limits[0] <= value <= self.limits[1]:
            raise BadRequest(name, f"must be from {self.limits[0]:g} to {self.limits[1]:g}, got {value!r:.40}")
        return float(value) if kind is float else value


@dataclass(frozen=True)
class Signature:
    """One pipeline class, as it is called in one mode."""

    class_name: str
    defaults: Mapping[str, Any]  # every parameter, with its default if that is a plain value, or else None
    arguments: Mapping[str, Argument]  # those that a request may give by name
    steps: int
    guidance: float | None  # None if the request's CFG scale has no place in it
    guidance_name: str | None  # the parameter for that scale; None if a guider holds it
    sources: tuple[int, int] = (0, 0)  # the fewest and the most input images
    previews: frozenset[str | None] = frozenset()  # the schedulers that allow them; None is the checkpoint's
    control_name: str | None = None  # the parameter for a ControlNet's image
    most_controls: int = 0

    @property
    def redraws_source(self) -> bool:
        """Whether the result lies over its input image pixel for pixel, and does not only refer to it."""
        return "strength" in self.defaults or "mask_image" in self.defaults or "height" not in self.defaults


def image_name(parameters: Collection[str]) -> str:
    """The parameter for a request's images. In a video pipeline, references are not the first frame."""
    is_usual = any(name in parameters for name in ("image", *FRAME_COUNT_NAMES))
    return "image" if is_usual else next((name for name in REFERENCE_LISTS if name in parameters), "image")


def image_argument(name: str, images: list[Any], *, as_list: bool = False) -> dict[str, Any]:
    if name == "reference_images" and images:  # it has a list for each prompt
        images = [images]
    return {name: images if as_list or name in REFERENCE_LISTS else images[0]} if images else {}


def with_schedules(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Adds a value for each argument whose default the pipeline would refuse beside these steps or this CFG scale."""
    steps, added = arguments.get("num_inference_steps", 0), dict[str, Any]()
    if scales := defaults.get("guidance_schedule"):  # one for each of the default steps
        stretched = [scales[math.ceil(step * len(scales) / steps) - 1] for step in range(1, steps + 1)]
        added["guidance_schedule"] = None if "guidance_scale" in arguments else stretched
    if "intermediate_timesteps" in defaults and steps != defaults["num_inference_steps"]:
        added["intermediate_timesteps"] = None
    return {**added, **arguments}


class VideoSizes(Sizes):
    def like(self, source: Size) -> Size:
        """A video from an image has the image's shape and the default's area, since a photo's own is too large."""
        scale, (least, most) = math.sqrt(math.prod(self.default) / math.prod(source)), self.sides
        return Size(*(min(max(round(side * scale / self.grid) * self.grid, least), most) for side in source))


@dataclass(frozen=True)
class VideoInfo:
    frames: int  # the default
    frame_grid: int  # the model makes one frame more than a multiple of this
    fps: float
    fixed_fps: bool  # it makes sound for that rate, and cannot be told another


@dataclass(frozen=True)
class PipelineInfo:
    signatures: Mapping[Mode, Signature]
    unavailable: Mapping[Mode, str]  # why each other mode is not served
    sizes: Sizes
    video: VideoInfo | None
    stages: frozenset[str]
    unsplit_reason: str | None
    controlled: Mapping[str, Mapping[Mode, Signature]]  # by ControlNet
    dit_settings: tuple[str, ...]  # the config keys that its denoiser can honour
    blocks: int
    latents_per_pixel: float | None  # None if it gives no rollouts
