"""Which pipeline class serves a prompt alone, an image, and an image with a mask."""

from typing import Any, get_args

import diffusers

from stages.models.generic import facts
from stages.models.generic.info import Mode, image_name
from stages.models.generic.loading import signatures
from stages.models.generic.loading.pipelines import Pipelines


def served_classes(pipelines: Pipelines) -> dict[Mode, str]:
    """The checkpoint's own class for its own modes, and then the siblings that add others."""
    name = pipelines.layout.kind.__name__
    found = dict.fromkeys(own_modes(pipelines.main, pipelines.parameters(name)), name)
    for mode in get_args(Mode) if "text" in found else ():
        if mode not in found and (sibling := _sibling(pipelines, mode)):
            found[mode] = sibling
    return found


def own_modes(pipeline: Any, parameters: dict[str, signatures.Parameter]) -> list[Mode]:
    """A modular pipeline picks its workflow by the inputs that it is given. A classic one has one purpose."""
    is_modular = isinstance(pipeline, diffusers.ModularPipeline)
    if (image := image_name(parameters)) not in parameters:
        return ["text"]
    if "mask_image" in parameters and not is_modular:
        return ["mask"]
    modes: list[Mode] = ["image", "mask"] if "mask_image" in parameters else ["image"]
    needs_image = parameters[image].required or facts.NEEDS_IMAGE.search(type(pipeline).__name__)
    return modes if needs_image else ["text", *modes]


def _sibling(pipelines: Pipelines, mode: Mode) -> str | None:
    """The class that serves this mode with the same weights."""
    layout = pipelines.layout
    name = layout.kind.__name__
    if mode == "image" and name in facts.IMAGE_TO_VIDEO:
        sibling, setting = facts.IMAGE_TO_VIDEO[name]
        kind = getattr(diffusers, sibling) if setting is None or layout.settings.get(setting) else None
    else:
        kind = layout.paired_classes().get(mode)
    return kind.__name__ if kind and (pipelines.unsplit_reason or not layout.unsplit_reason(kind)) else None
