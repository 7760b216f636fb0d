"""What the image and video tasks of a pipeline share.

Each picks the mode that a request needs, takes out the pipeline's own arguments, and leaves the rest to the usual task.
"""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from stages.contract import ImageTask
from stages.errors import BadRequest
from stages.messages import ImageRequest
from stages.models.generic.facts import FRAME_COUNT_NAMES
from stages.models.generic.info import Mode, PipelineInfo, Signature
from stages.requests.fields import Fields, without_nulls
from stages.requests.task import Task
from stages.requests.video import VideoRequest
from stages.tasks.video import VideoTask

# Inputs that would change the result, and that a pipeline which lacks them must not ignore.
UNSUPPORTED = {"controlnet_conditioning_scale", "ip_adapter_image", "sampler", "sampler_name", "last_image"}
TAKES = frozenset({"lora"})
EMPTY: tuple[Any, ...] = ("", [], {})
T = TypeVar("T", ImageTask, VideoTask)


@dataclass(frozen=True)
class PipelineTask(Task, Generic[T]):
    info: PipelineInfo
    modes: Mapping[Mode, T]

    @property
    def defaults(self) -> dict[str, Any]:
        return self._main.defaults

    def abilities(self) -> dict[str, Any]:
        modes = {mode: _mode_abilities(task, self.info.signatures[mode]) for mode, task in self.modes.items()}
        return self._main.abilities() | {"modes": modes}

    def default_names(self) -> set[str]:
        names = {name for task in self.modes.values() for name in task.default_names()}
        return names - ({"flow_shift"} - self._main.options)

    def with_defaults(self, values: dict[str, Any]) -> Self:
        def applied(task: T) -> T:
            return task.with_defaults({name: values[name] for name in values.keys() & task.default_names()})

        return replace(self, modes={mode: applied(task) for mode, task in self.modes.items()})

    @property
    def _main(self) -> T:
        return next(iter(self.modes.values()))

    def _task_for(self, mode: Mode, field: str, general: dict[str, Any]) -> tuple[T, dict[str, Any]]:
        """Takes the pipeline's arguments out of `general`. Returns a task that has them as its defaults, and them."""
        if mode not in self.modes:
            raise BadRequest(field, self.info.unavailable[mode])
        task: T = self.modes[mode]
        signature, stated = self.info.signatures[mode], {}
        extra = general["extra_params"] = without_nulls(general.get("extra_params", {}), "extra_params")
        for layer, prefix in ((general, ""), (extra, "extra_params.")):
            for name in list(layer):
                if (own := self.fields.ALIASES.get(name, name)) in signature.arguments:
                    stated[own] = signature.arguments[own].checked(prefix + name, layer.pop(name))
                elif layer[name] not in EMPTY:
                    _refuse_unknown(signature, self.fields, name, prefix)
        options = task.defaults.get("extra_params", {}) | stated
        return replace(task, defaults=task.defaults | {"extra_params": options}), stated


def defaults_of(signature: Signature) -> dict[str, Any]:
    guidance = 1.0 if signature.guidance is None else signature.guidance
    return {"num_inference_steps": signature.steps, "guidance_scale": guidance}


def _mode_abilities(task: ImageTask | VideoTask, signature: Signature) -> dict[str, Any]:
    """`limits` has only the general fields that this mode takes, and `extra_params` a schema for each argument."""
    abilities, defaults = task.abilities(), {**signature.defaults, **task.defaults.get("extra_params", {})}
    takes = {
        "guidance_scale": signature.guidance is not None,
        "num_inference_steps": "num_inference_steps" in signature.defaults,
        "num_frames": not signature.defaults.keys().isdisjoint(FRAME_COUNT_NAMES),
    }
    return {
        "defaults": abilities["defaults"],
        "limits": {name: limits for name, limits in abilities["limits"].items() if takes.get(name, True)},
        "sources": list(signature.sources),
        "extra_params": {
            name: argument.schema() | {"default": defaults.get(name)} for name, argument in signature.arguments.items()
        },
    }


def _refuse_unknown(signature: Signature, fields: type[Fields], name: str, prefix: str) -> None:
    """At the top level, a name that means nothing to the pipeline is only reported, as for any model."""
    if fields.ALIASES.get(name, name) in {*fields.model_fields, *fields.REFUSED}:
        return
    if name in UNSUPPORTED or name in signature.defaults:
        raise BadRequest(prefix + name, f"cannot be given to {signature.class_name} on this server")
    if prefix:
        close = difflib.get_close_matches(name[:100], signature.arguments, 1)
        hint = f"did you mean {close[0]}?" if close else f"it takes {', '.join(signature.arguments) or 'none'}"
        raise BadRequest(prefix + name[:100], f"is not an argument of {signature.class_name}; {hint}")


def check_request(signature: Signature, request: ImageRequest | VideoRequest) -> None:
    """The options are checked here too, since some may come from the config's defaults or a nested block."""
    for name, value in request.options.items():
        if name not in signature.arguments:
            raise BadRequest(name, f"cannot be given to {signature.class_name} with this scheduler")
        signature.arguments[name].checked(name, value)
    if signature.guidance is None and request.guidance != 1:
        raise BadRequest("guidance_scale", f"{signature.class_name} takes no CFG scale")
    if "num_inference_steps" not in signature.defaults and request.steps != signature.steps:
        raise BadRequest(
            "num_inference_steps", f"cannot be changed, as this {signature.class_name} has its own schedule"
        )
    strength = request.options.get("strength", signature.defaults.get("strength"))
    is_edit = isinstance(request, ImageRequest) and request.sources
    if is_edit and isinstance(strength, int | float) and strength * request.steps < 1:
        raise BadRequest("strength", f"{strength:g} of {request.steps} steps is less than one step; raise either")


def without_effect(signature: Signature, request: ImageRequest | VideoRequest, stated: Mapping[str, Any]) -> list[str]:
    """A pipeline with `true_cfg_scale` applies CFG only if that is over 1 and there is a negative prompt."""
    if "true_cfg_scale" not in signature.defaults:
        return []
    values = {**signature.defaults, str(signature.guidance_name): request.guidance, **request.options}
    has_scale, has_negative = (values["true_cfg_scale"] or 0) > 1, values.get("negative_prompt") is not None
    if has_scale == has_negative:
        return []
    if has_negative:
        return ["negative_prompt"] * ("negative_prompt" in stated)
    return ["true_cfg_scale"] * (values["true_cfg_scale"] != signature.defaults["true_cfg_scale"])
