"""The fields of an image request, under all the names and in all the places that clients use."""

import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, field_validator

from stages.contract import ImageTask
from stages.errors import BadRequest
from stages.requests.fields import Fields, Seed, by_name, option_value, without_nulls

MAX_PROMPT = 32_000
ALIASES = {"num_outputs_per_prompt": "n", "cfg_scale": "true_cfg_scale", "extra_args": "extra_params"}
LORA_ALIASES = {"lora_name": "name", "adapter": "name", "lora_scale": "scale"}
TOKEN_FIELDS = ("temperature", "top_p", "top_k")
# These would change the picture, and no stage can honour them. Each may still carry a value that asks for nothing.
REFUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("mask", "mask_image", "markup", "reference_image", "image", "images", "url", "lora"), ()),
    **dict.fromkeys(("negative_prompt", "system_prompt", "flow_shift", "guidance_scale_2", "layers", "resolution"), ()),
    **dict.fromkeys(("timesteps", "sigmas", "latents", "previous_request_id", "encrypted_edit_state"), ()),
    **dict.fromkeys(("strength", "num_frames", "frame_count", "repetition_penalty"), (1, "1", "1.0")),
    "background": ("auto", "opaque"),
    "generator_device": ("cpu",),
}


class Lora(Fields):
    name: str
    scale: float = Field(1.0, ge=-100, le=100)


class DrawFields(Fields):
    """Those that a video has too."""

    prompt: str = Field(max_length=MAX_PROMPT)
    model: str | None = None
    size: str | None = None
    width: int | None = None
    height: int | None = None
    num_inference_steps: int | None = Field(None, ge=1, le=200)
    steps: int | None = Field(None, ge=1, le=200)  # Stable Diffusion WebUI's name for it
    guidance_scale: float | None = Field(None, ge=0, le=20)
    true_cfg_scale: float | None = Field(None, ge=0, le=20)
    flow_shift: float | None = Field(None, ge=0.01, le=100)
    seed: Seed | None = None
    quality: str | None = None
    return_stage_metrics: bool = False
    extra_params: dict[str, Any] = Field({})

    @field_validator("prompt")
    @classmethod
    def _says_something(cls, prompt: str) -> str:
        if not prompt.strip():
            raise ValueError("must not be empty")
        return prompt

    @field_validator("size")
    @classmethod
    def _is_a_size(cls, size: str) -> str | None:
        if not re.fullmatch(r"auto|[0-9]{1,9}x[0-9]{1,9}", size := size.strip().lower()):
            raise ValueError("must be WIDTHxHEIGHT, such as 1024x768, or auto")
        return None if size == "auto" else size

    def with_steps_renamed(self) -> Self:
        return self.model_copy(update={"num_inference_steps": self.num_inference_steps or self.steps, "steps": None})

    def options(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The model's own, over those of a task's defaults."""
        shift = self.model_dump(include={"flow_shift"}, exclude_none=True)
        return {**defaults.get("extra_params", {}), **shift, **self.extra_params}


class ImageFields(DrawFields):
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT)
    lora: Lora | None = None
    weights_id: str | None = None  # any other weights are a 409
    n: int = Field(1, ge=1, le=10)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    response_format: Literal["b64_json", "url", "file"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp", "gif"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    stream: bool = False
    partial_images: int = Field(0, ge=0, le=3)
    progress: bool = False
    event_format: Literal["openai", "vllm-omni"] = "openai"
    content_format: Literal["list", "string"] = "list"

    @field_validator("lora", mode="before")
    @classmethod
    def _by_name(cls, lora: Any) -> Any:
        """A path in it is never opened."""
        if isinstance(lora, dict) and lora:
            lora = by_name(without_nulls(lora, "lora").items(), LORA_ALIASES)
            if "name" not in lora:
                raise ValueError("must have the name of a LoRA that this server has registered")
        return {"name": lora} if lora and isinstance(lora, str) else lora or None

    @field_validator("output_format", mode="before")
    @classmethod
    def _any_spelling(cls, name: Any) -> Any:
        return name.lower().replace("jpg", "jpeg") if isinstance(name, str) else name


def parse(given: Mapping[str, Any], task: ImageTask) -> tuple[ImageFields, list[str]]:
    """The checked fields, and the names of those that were ignored.

    `extra_params` wins over the general fields, and they win over `sampling_params_list`.
    """
    general = by_name([*given.items(), *without_nulls(given.get("extra_body", {}), "extra_body").items()], ALIASES)
    general.pop("extra_body", None)
    extra = without_nulls(general.pop("extra_params", {}), "extra_params")
    options = {name: general.pop(name) for name in (task.options & general.keys()) - ImageFields.model_fields.keys()}
    options |= {name: extra.pop(name) for name in task.options & extra.keys()}
    by_stage = _by_stage(general.pop("sampling_params_list", []))

    values, ignored = {}, []
    for prefix, layer in (("sampling_params_list.", by_stage), ("", general), ("extra_params.", extra)):
        for name, value in layer.items():
            if name in REFUSED and name not in task.takes:
                if value not in ("", [], {}, *REFUSED[name]):
                    raise BadRequest(
                        prefix + name, "would change the result, and this model and route cannot honour it"
                    )
            elif ALIASES.get(name, name) in ImageFields.model_fields:
                values[ALIASES.get(name, name)] = value
            else:
                ignored.append(prefix + name)
    options = {name: option_value(value, name) for name, value in options.items()}
    fields = ImageFields.checked({**values, "extra_params": options})
    fields, unused_scales = _with_guidance(fields, task)
    return fields.with_steps_renamed(), [*ignored, *unused_scales, *_without_effect(fields, task)]


def _with_guidance(fields: ImageFields, task: ImageTask) -> tuple[ImageFields, list[str]]:
    """With the scale that counts in `guidance_scale`, and the names of the scales that do not."""
    blank = task.blank_negative_prompt
    scales = [name for name in ("guidance_scale", "true_cfg_scale") if getattr(fields, name) is not None]
    used = next((name for name in (*task.guidance_fields, *scales * (blank is not None)) if name in scales), None)
    changes = {"guidance_scale": used and getattr(fields, used)}
    if (changes["guidance_scale"] or 0) > 1 and fields.negative_prompt is None:
        changes["negative_prompt"] = task.defaults.get("negative_prompt", blank)
    return fields.model_copy(update=changes), [name for name in scales if name != used]


def _without_effect(fields: ImageFields, task: ImageTask) -> list[str]:
    idle = {
        "quality": fields.quality not in (None, "lossless", "high", "auto"),
        "steps": None not in (fields.steps, fields.num_inference_steps),
        "size": None not in (fields.size, fields.width, fields.height),
        "response_format": fields.stream and fields.response_format != "b64_json",
        **{name: getattr(fields, name) is not None and "temperature" not in task.defaults for name in TOKEN_FIELDS},
    }
    return [name for name, is_idle in idle.items() if is_idle]


def pop_pictures(fields: dict[str, Any]) -> list[Any]:
    given = [fields.pop(name, []) for name in ("image", "images", "url")]
    return [picture for each in given for picture in (each if isinstance(each, list) else [each])]


def _by_stage(stages: Any) -> dict[str, Any]:
    """vLLM-Omni's list of one object a stage. Token settings come from the first, the rest from the last."""
    if not isinstance(stages, list):
        raise BadRequest("sampling_params_list", "must be a list with one object for each stage")
    merged: dict[str, Any] = {}
    for index, stage in enumerate(stages):
        values = without_nulls(stage, "sampling_params_list").items()
        merged |= {name: value for name, value in values if index == 0 or name not in TOKEN_FIELDS}
    return merged
