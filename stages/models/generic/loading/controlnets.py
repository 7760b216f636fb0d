"""Finds the pipeline classes that use a ControlNet beside a checkpoint's components."""

import inspect
import re
from typing import Any

import diffusers

from stages.errors import BadSetup
from stages.models.generic.info import Mode
from stages.models.generic.loading.pipelines import Pipelines

SHARED_SIZES = ("cross_attention_dim", "joint_attention_dim", "addition_embed_type", "dim")


def classes_for(pipelines: Pipelines, name: str) -> dict[Mode, str]:
    """Raises if the ControlNet was not made for this model."""
    layout, controlnet, key = pipelines.layout, pipelines.controlnets[name], f"controlnets.{name}"
    kinds = layout.paired_classes("-controlnet-union" if "Union" in type(controlnet).__name__ else "-controlnet")
    if "text" not in kinds or pipelines.unsplit_reason:
        raise BadSetup(f"{key}: diffusers has no ControlNet pipeline for {layout.kind.__name__}")
    if not re.search(rf"\b{type(controlnet).__name__}\b", _annotation(kinds["text"])):
        raise BadSetup(f"{key}: is a {type(controlnet).__name__}, which {kinds['text'].__name__} does not take")
    denoiser = pipelines.components[str(layout.denoiser)].config
    for size in SHARED_SIZES:
        if (own := controlnet.config.get(size)) and denoiser.get(size) != own and size in denoiser:
            raise BadSetup(f"{key}: is for another model: its {size} is {own}, and the denoiser's {denoiser[size]}")
    # A class with `control_mask` is for ControlNets that were trained to inpaint, and takes no source image.
    usable = (mode for mode in kinds if "control_mask" not in inspect.signature(kinds[mode].__call__).parameters)
    return {mode: kinds[mode].__name__ for mode in usable if not layout.unsplit_reason(kinds[mode])}


def takes_several(class_name: str) -> bool:
    return "list[" in _annotation(getattr(diffusers, class_name))


def mode_count(controlnet: Any) -> int:
    """How many kinds of control image a union ControlNet knows. 0 for any other."""
    return int(controlnet.config.get("num_mode") or controlnet.config.get("num_control_type") or 0)


def _annotation(kind: Any) -> str:
    return str(inspect.signature(kind).parameters["controlnet"].annotation)
