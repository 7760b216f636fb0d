"""A pipeline's default size, its size grid and its frames, from its attributes and from dry runs.

A dry run calls the pipeline with no weights at all, and ends at its first call to a model. By then the pipeline has
checked its inputs, filled in its defaults, and used the optional packages that clean a prompt.
"""

import inspect
import math
import re
import traceback
from typing import Any

import torch
from PIL import Image

from stages.models.generic import facts
from stages.models.generic.info import Mode, VideoInfo, VideoSizes, image_argument, image_name
from stages.models.generic.loading.errors import explained, quiet
from stages.models.generic.loading.modes import served_classes
from stages.models.generic.loading.pipelines import Pipelines
from stages.models.generic.loading.weightless import NoWeights
from stages.sizes import Size, Sizes

# For a pipeline that states none of its own.
USUAL_SIDE, USUAL_FRAMES, USUAL_FPS = 1024, 121, 24
ANIMATION_FPS = 8  # for an image model with motion layers, whose VAE does not compress time
MAX_SIDE = 2048


def dry_run(pipelines: Pipelines, name: str, mode: Mode, side: int | None = None) -> dict[str, Any] | None:
    """The numbers among the local variables of `__call__` as it reaches a model. None if it fails before that."""
    pipeline = pipelines.copy(name)
    image = Image.new("RGB", (side or 256,) * 2)
    inputs: dict[str, Any] = {"prompt": "a cat", "generator": torch.Generator(), "height": side, "width": side}
    parameters = pipelines.parameters(name)
    inputs |= image_argument(image_name(parameters), [] if mode == "text" else [image])
    inputs["mask_image"] = image if mode == "mask" else None
    with explained(name), quiet(), torch.random.fork_rng([]):
        try:
            pipeline(**{key: value for key, value in inputs.items() if key in parameters and value is not None})
        except NoWeights as reached:
            if pipelines.layout.is_modular:  # its numbers are in its blocks' state
                return {}
            code = inspect.unwrap(type(pipeline).__call__).__code__
            frame = next(frame for frame, _ in traceback.walk_tb(reached.__traceback__) if frame.f_code is code)
            numbers = {key: value for key, value in frame.f_locals.items() if type(value) in (int, float)}
            if mode != "text" and (numbers.get("width"), numbers.get("height")) == image.size:
                del numbers["width"], numbers["height"]  # they are the image's, and no default
            return numbers
        except (ImportError, NameError):
            raise
        except Exception:  # other values of its arguments may still work
            return None
    return None


def usual_arguments(pipelines: Pipelines) -> dict[str, Any]:
    """The defaults in the signature, and those that `__call__` works out."""
    name = pipelines.layout.kind.__name__
    stated = {key: each.default for key, each in pipelines.parameters(name).items()}
    worked_out = dry_run(pipelines, name, next(iter(served_classes(pipelines)))) or {}
    return stated | worked_out | next((each for kind, each in facts.DEFAULTS.items() if kind.match(name)), {})


def usual_size(pipelines: Pipelines) -> Size:
    return _default_size(pipelines, usual_arguments(pipelines))


def sizes_of(pipelines: Pipelines, mode: Mode, usual: dict[str, Any], *, is_video: bool) -> Sizes:
    name = pipelines.layout.kind.__name__
    pipeline = pipelines.template(name)
    config, factor = _denoiser_config(pipelines), first_int(pipeline, facts.SPATIAL_FACTORS) or 1
    processors = (getattr(pipeline, key, None) for key in ("image_processor", "video_processor"))
    multiples = [first_int(getattr(each, "config", None), ("vae_scale_factor",)) or 1 for each in processors]
    base = math.lcm(factor * (_last(config.get("patch_size")) or 1), *multiples, 2 if is_video else 1)

    def keeps_to(grid: int) -> bool:
        """The pipeline may refuse a side, or round it down. An odd multiple of a grid is on no coarser one."""
        numbers = dry_run(pipelines, name, mode, side := (256 // grid | 1) * grid)
        return numbers is not None and numbers.get("height") != side - grid

    # A modular pipeline's blocks check their inputs only as each is reached, so a dry run cannot show its grid.
    candidates = [] if pipelines.layout.is_modular else [base << doublings for doublings in range(6)]
    grid = next(filter(keeps_to, candidates), base)
    default = _default_size(pipelines, usual)
    sides = min(max(grid, 16), *default), max(MAX_SIDE, *default)
    kind = VideoSizes if is_video else Sizes
    return kind(default, grid, sides, source_sides=None, source_aspect=8, source_pixels=2 * 4096**2)


def _default_size(pipelines: Pipelines, usual: dict[str, Any]) -> Size:
    pipeline, factor = pipelines.main, first_int(pipelines.main, facts.SPATIAL_FACTORS) or 1
    latent_side = first_int(pipeline, ("default_sample_size",)) or _last(_denoiser_config(pipelines).get("sample_size"))
    stated = [usual.get(side) or first_int(pipeline, (f"default_{side}",)) for side in ("width", "height")]
    return Size(*(side or (latent_side * factor if latent_side else USUAL_SIDE) for side in stated))


def _denoiser_config(pipelines: Pipelines) -> Any:
    return getattr(next(iter(pipelines.denoisers), None), "config", {})


def video_info(pipeline: Any, usual: dict[str, Any]) -> VideoInfo:
    """A pipeline that takes no frame rate shows one in the example in its docstring."""
    example = re.search(r"\bfps=(\d+)", type(pipeline).__call__.__doc__ or "")
    rates = [*map(usual.get, facts.FRAME_RATE_NAMES), first_int(pipeline, ("fps",)), example and int(example[1])]
    frames = next(filter(None, map(usual.get, facts.FRAME_COUNT_NAMES)), USUAL_FRAMES)
    fixed = getattr(pipeline, "audio_vae", None) is not None and usual.keys().isdisjoint(facts.FRAME_RATE_NAMES)
    usual_fps = USUAL_FPS if frame_grid(pipeline) > 1 else ANIMATION_FPS
    return VideoInfo(frames, frame_grid(pipeline), next(filter(None, rates), usual_fps), fixed)


def frame_grid(pipeline: Any) -> int:
    return first_int(pipeline, facts.TEMPORAL_FACTORS) or 1


def first_int(holder: Any, names: tuple[str, ...]) -> int | None:
    return next(filter(None, (_last(getattr(holder, name, None)) for name in names)), None)


def _last(value: Any) -> int | None:
    """A size that is given for each axis ends with that of the width."""
    value = value[-1] if isinstance(value, list | tuple) and value else value
    return value if type(value) is int else None
