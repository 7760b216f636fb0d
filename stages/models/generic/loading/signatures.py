"""Reads the parameters of a pipeline's call, and decides which of them a request may set."""

import inspect
import re
import types
import typing
from dataclasses import dataclass, replace
from typing import Any

import diffusers

from stages.models.generic.facts import (
    ARGUMENT_TYPES,
    FIXED_LENGTHS,
    FRAME_COUNT_NAMES,
    FRAME_RATE_NAMES,
    KEEPS_ESTIMATE,
    RETURNS_ESTIMATE,
)
from stages.models.generic.info import TYPE_NAMES, Argument

# The flow sets these from the request's general fields.
GENERAL = {"prompt", "height", "width", "num_inference_steps", "max_area", *FRAME_COUNT_NAMES, *FRAME_RATE_NAMES}
# These concern the caller's process, the batch or a tensor, whatever their annotations say.
HIDDEN = re.compile(
    r"^_|^callback|^output_type$|^return_dict$|^num_\w+_per_prompt$|^batch_size$|embeds|latents$|image$|video$|path$"
)
# By the first pattern that matches. They keep a request from asking for unbounded work.
LIMITS = {
    r"^strength$": (0, 1),
    r"_steps(_list)?$": (0, 200),
    r"^history_sizes$|^num_chunks$|^num_latent_frames|^latent_window_size$": (0, 128),
    r"resolution$|_image_size$": (32, 2048),
    r"max_(sequence_)?length$|max_new_tokens$": (1, 4096),
    r"seed$": (0, 2**63 - 1),
    r"": (-16384, 16384),
}


@dataclass(frozen=True)
class Parameter:
    annotation: Any
    default: Any
    required: bool


def parameters_of(pipeline: Any) -> dict[str, Parameter]:
    if isinstance(pipeline, diffusers.ModularPipeline):
        blocks = pipeline.blocks
        made = {each.name for each in blocks.intermediate_outputs}  # one block may require what another makes
        inputs = (each for each in blocks.inputs if each.name)
        return {
            each.name: Parameter(
                each.type_hint if each.type_hint not in (None, list) else _usual_type(each.name),
                each.default,
                each.required and each.default is None and each.name not in made,
            )
            for each in inputs
        }
    try:
        signature = inspect.signature(pipeline.__call__, eval_str=True)
    except NameError:  # an annotation names a class that is imported only for type checkers
        signature = inspect.signature(pipeline.__call__)
    return {
        name: Parameter(
            each.annotation, None if each.default is each.empty else each.default, each.default is each.empty
        )
        for name, each in signature.parameters.items()
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def plain_arguments(parameters: dict[str, Parameter]) -> dict[str, Argument]:
    found = {
        name: _argument(each) for name, each in parameters.items() if name not in GENERAL and not HIDDEN.search(name)
    }
    return {name: _bounded(name, each, parameters[name].default) for name, each in found.items() if each}


def is_plain(value: Any) -> bool:
    return all(map(is_plain, value)) if type(value) in (list, tuple) else value is None or type(value) in TYPE_NAMES


def schedulers_for(scheduler: Any) -> tuple[str, ...]:
    """The names of the schedulers that can replace this one. A flow-matching model needs one that has its sigmas."""
    is_flow = scheduler.config.get("use_flow_sigmas") or "flow" in str(scheduler.config.get("prediction_type"))
    names = {type(scheduler).__name__}
    for kind in scheduler.compatibles:
        parameters = inspect.signature(kind.__init__).parameters
        same_scaling = ("EDM" in kind.__name__) == ("EDM" in type(scheduler).__name__)  # of the model's inputs
        if same_scaling and type(kind).__name__ != "DummyObject" and ("use_flow_sigmas" in parameters or not is_flow):
            names.add(kind.__name__)
    return tuple(sorted(names))


def is_plain_flow(scheduler: Any) -> bool:
    """Whether it takes deterministic Euler steps from a noise level of 1 down to 0."""
    is_euler = type(scheduler) is diffusers.FlowMatchEulerDiscreteScheduler
    return is_euler and not (scheduler.config.get("invert_sigmas") or scheduler.config.get("stochastic_sampling"))


def previewing_schedulers(scheduler: Any) -> frozenset[str | None]:
    """Of this scheduler, as None, and those that can replace it, the ones that estimate the clean latents."""
    config = scheduler.config
    keeps_data = config.get("predict_x0", True) and config.get("algorithm_type") not in ("dpmsolver", "sde-dpmsolver")
    own = type(scheduler).__name__
    names: set[str | None] = {own} if is_plain_flow(scheduler) else set()
    for name in schedulers_for(scheduler):
        if RETURNS_ESTIMATE.fullmatch(name) or (keeps_data and KEEPS_ESTIMATE.fullmatch(name)):
            names.add(name)
    return frozenset(names | ({None} if own in names else set()))


def shift_key(scheduler: Any) -> str | None:
    """The key of a scheduler's config that `flow_shift` sets. None if no fixed shift is in effect."""
    config = scheduler.config
    if config.get("use_dynamic_shifting"):
        return None
    return "flow_shift" if config.get("use_flow_sigmas") else "shift" if "shift" in config else None


def _usual_type(name: str) -> Any:
    return next((kind for pattern, kind in ARGUMENT_TYPES.items() if pattern.fullmatch(name)), None)


def _argument(parameter: Parameter) -> Argument | None:
    """None if no plain value fits. A default shows the type too, where the annotation is absent or too narrow."""
    annotation, default = parameter.annotation, parameter.default
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    forms = [*(typing.get_args(annotation) if is_union else [annotation]), type(default)]
    if isinstance(default, list | tuple) and default:
        forms.append(types.GenericAlias(type(default), (type(default[0]), ...)))
    if choices := [
        each for form in forms if typing.get_origin(form) is typing.Literal for each in typing.get_args(form)
    ]:
        return Argument(type(choices[0]), choices=tuple(choices)) if type(choices[0]) in TYPE_NAMES else None
    scalar = next((kind for kind in (bool, float, int, str) if kind in forms), None)
    if scalar is str:  # a list of texts would be a batch
        return Argument(str)
    for form in forms:
        origin, items = typing.get_origin(form), typing.get_args(form)
        if origin in (list, tuple) and items and items[0] in TYPE_NAMES:
            length = len(items) if len(items) > 1 and items[1] is not ... else None
            return Argument(scalar, items[0], length, origin is tuple)
    return scalar and Argument(scalar)


def _bounded(name: str, argument: Argument, default: Any) -> Argument:
    least, most = next(limits for pattern, limits in LIMITS.items() if re.search(pattern, name))
    if type(default) in (int, float):
        least, most = min(least, default), max(most, default)
    length = len(default) if name in FIXED_LENGTHS and default else argument.length
    return replace(argument, limits=(least, most), length=length)
