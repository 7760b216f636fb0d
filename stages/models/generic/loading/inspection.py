"""Describes a pipeline for the ingress, from its signature and from dry runs. It loads no weights."""

import importlib.util
import inspect
from dataclasses import replace
from typing import Any

import diffusers

from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.errors import BadSetup
from stages.execution.runtime import Runtime
from stages.models.generic import facts
from stages.models.generic.info import DIT, MAX_CONTROLS, Argument, Mode, PipelineInfo, Signature
from stages.models.generic.loading import blocks, controlnets, signatures, source
from stages.models.generic.loading.defaults import dry_run, first_int, sizes_of, usual_arguments, video_info
from stages.models.generic.loading.errors import missing_package
from stages.models.generic.loading.layout import ONLY_LIBRARIES, Layout
from stages.models.generic.loading.modes import own_modes, served_classes
from stages.models.generic.loading.pipelines import Pipelines, is_scheduler
from stages.requests.image_fields import MAX_SOURCES

PROVIDED = {"prompt", "image", "mask_image", "height", "width", "num_inference_steps", "num_frames", "generator"}
LACKS: dict[Mode, str] = {
    "text": "{} needs an input image",
    "image": "{} takes no input image",
    "mask": "{} takes no mask, and diffusers has no inpainting pipeline for it",
}
USUAL_STEPS = 50  # for a pipeline that states none


def inspect_pipeline(checkpoint: Checkpoint) -> PipelineInfo:
    _refuse_by_name(Layout.read(checkpoint))
    pipelines = Pipelines(Runtime(StageOptions(checkpoint)), None)
    name = pipelines.layout.kind.__name__
    pipeline = pipelines.template(name)
    parameters = pipelines.parameters(name)
    is_video = _makes_video(pipeline, parameters)
    if needed := [key for key, each in parameters.items() if each.required and key not in PROVIDED]:
        raise BadSetup(f"model: {name} needs {', '.join(needed)}, which no request can give")
    if "prompt" not in parameters:
        raise BadSetup(f"model: {name} takes no prompt, and only pipelines that take one are served")
    if pipelines.layout.is_modular and getattr(pipeline, "requires_safety_checker", False):
        raise BadSetup(f"model: {name} needs a safety checker from another library; {ONLY_LIBRARIES}")

    modes = own_modes(pipeline, parameters)
    found: dict[Mode, Signature] = {}
    unavailable = {mode: text.format(name) for mode, text in LACKS.items()}
    if modes == ["mask"]:
        unavailable |= dict.fromkeys(("text", "image"), f"{name} needs an image and a mask")
    for mode, class_name in served_classes(pipelines).items():
        try:
            found[mode] = _signature(pipelines, class_name, mode)
        except BadSetup as error:
            if mode == modes[0]:
                raise
            unavailable[mode] = str(error).removeprefix("model: ")

    usual = usual_arguments(pipelines)
    video = video_info(pipeline, usual) if is_video else None
    stages = frozenset({DIT, *pipelines.stages.values()})
    sizes = sizes_of(pipelines, modes[0], usual, is_video=is_video)
    return PipelineInfo(
        signatures={mode: found[mode] for mode in LACKS if mode in found},
        unavailable=unavailable,
        sizes=sizes,
        video=video,
        stages=stages,
        unsplit_reason=pipelines.unsplit_reason,
        controlled={each: _controlled(pipelines, each) for each in pipelines.controlnets},
        dit_settings=_dit_settings(pipelines),
        blocks=min(map(blocks.skippable_blocks, pipelines.denoisers), default=0),
        latents_per_pixel=None if is_video or "text" not in found else _latents_per_pixel(pipelines),
    )


def _dit_settings(pipelines: Pipelines) -> tuple[str, ...]:
    denoisers, settings = pipelines.denoisers, ["enable_cpu_offload"]
    if denoisers and all(map(blocks.block_lists, denoisers)):
        settings += ["quantization", "attention_quantization", "enable_layerwise_offload"]
    if denoisers and not pipelines.unsplit_reason:
        if all(map(blocks.skippable_blocks, denoisers)) and "scheduler" in pipelines.components:
            settings += ["cache_backend", "cache_config"]
        usable = (each for each in denoisers if not facts.BROKEN_PLANS.search(type(each).__name__))
        has_plans = sum(bool(getattr(each, "_cp_plan", None)) for each in usable) == len(denoisers)
        if has_plans and not pipelines.controlnets:
            settings.append("ulysses_degree")
    return tuple(settings)


def _latents_per_pixel(pipelines: Pipelines) -> float | None:
    """Rollouts need Euler steps of a flow, and an `encode_prompt` that returns `prompt_embeds` by that name."""
    pipeline = pipelines.main
    scheduler, vae = getattr(pipeline, "scheduler", None), getattr(pipeline, "vae", None)
    if pipelines.unsplit_reason or vae is None or not signatures.is_plain_flow(scheduler):
        return None
    returns = source.returned_names(type(pipeline).encode_prompt) if hasattr(pipeline, "encode_prompt") else {}
    if not any("prompt_embeds" in names for names in returns.values()):
        return None
    channels = first_int(vae.config, ("latent_channels", "z_dim"))
    return channels and channels / (first_int(pipeline, facts.SPATIAL_FACTORS) or 1) ** 2


def _controlled(pipelines: Pipelines, controlnet: str) -> dict[Mode, Signature]:
    found, modes = {}, controlnets.mode_count(pipelines.controlnets[controlnet])
    for mode, name in controlnets.classes_for(pipelines, controlnet).items():
        signature = _signature(pipelines, name, mode, (controlnet,))
        arguments = {key: each for key, each in signature.arguments.items() if key != "control_mode"}
        found[mode] = replace(
            signature,
            arguments=arguments | ({"control_mode": Argument(int, limits=(0, modes - 1))} if modes else {}),
            control_name="control_image" if "control_image" in signature.defaults else "image",
            most_controls=MAX_CONTROLS if controlnets.takes_several(name) and not modes else 1,
        )
    return found


def _refuse_by_name(layout: Layout) -> None:
    name = layout.kind.__name__
    for pattern, result in facts.OTHER_RESULTS.items():
        if pattern.search(name):
            raise BadSetup(f"model: {name} makes {result}")
    for pattern, needed in facts.NEEDS_OTHER_INPUT.items():
        if pattern.search(name):
            raise BadSetup(f"model: {name} is not served, since it needs {needed}")


def _makes_video(pipeline: Any, parameters: dict[str, signatures.Parameter]) -> bool:
    if isinstance(pipeline, diffusers.ModularPipeline):
        return any(each.name == "videos" for each in pipeline.blocks.outputs)
    return "num_frames" in parameters or "PipelineOutput(frames=" in inspect.getsource(type(pipeline).__call__)


def _signature(pipelines: Pipelines, name: str, mode: Mode, controlnets: tuple[str, ...] = ()) -> Signature:
    pipeline = pipelines.template(name, controlnets)
    parameters = pipelines.parameters(name, controlnets)
    if mode != "text" and facts.EDITS_WITH_OPENCV.search(name) and not importlib.util.find_spec("cv2"):
        raise missing_package(f"an edit with {name}", facts.PACKAGES["cv2"])
    if not controlnets:
        dry_run(pipelines, name, mode)
    defaults = {key: each.default if signatures.is_plain(each.default) else None for key, each in parameters.items()}
    arguments = signatures.plain_arguments(parameters)
    if mode == "text":  # a modular pipeline lists the inputs of all its workflows
        arguments.pop("strength", None)
    if "clip_skip" in arguments:
        encoders = (each for each in pipelines.components.values() if type(each).__name__.startswith("CLIPText"))
        layers = min((each.config.num_hidden_layers for each in encoders), default=1)
        arguments["clip_skip"] = Argument(int, limits=(0, layers - 1))
    if mode != "mask":
        defaults.pop("mask_image", None)

    guidance_name = next((key for key in ("guidance_scale", "true_cfg_scale") if defaults.get(key) is not None), None)
    if guidance_name:
        guidance = defaults[guidance_name]
        arguments = {key: each for key, each in arguments.items() if key not in ("guidance_scale", guidance_name)}
    else:
        guider = getattr(pipeline, "guider", None)
        guidance = guider.config.get("guidance_scale") if guider and "guidance_scale" not in arguments else None
    previews: frozenset[str | None] = frozenset()
    # The inner pipelines of a combined one would keep the checkpoint's scheduler.
    if is_scheduler(scheduler := getattr(pipeline, "scheduler", None)) and not pipelines.unsplit_reason:
        arguments["scheduler"] = Argument(str, choices=signatures.schedulers_for(scheduler))
        if not pipelines.layout.is_modular:
            previews = signatures.previewing_schedulers(scheduler)
        if signatures.shift_key(scheduler):
            arguments.setdefault("flow_shift", Argument(float, limits=(0.01, 100)))

    most = MAX_SOURCES if facts.SEVERAL_IMAGES.search(name) and mode == "image" else 1
    steps = defaults.get("num_inference_steps")
    if sigmas := next(filter(None, (defaults.get("sigmas"), *map(pipeline.config.get, facts.FIXED_SCHEDULES))), None):
        steps = sum(map(bool, sigmas))  # some end with a zero, which is no step
        defaults.pop("num_inference_steps", None)
    return Signature(
        class_name=name,
        defaults=defaults,
        arguments=arguments,
        steps=steps if isinstance(steps, int) else USUAL_STEPS,
        guidance=guidance,
        guidance_name=guidance_name,
        sources=(0, 0) if mode == "text" else (1, most),
        previews=previews,
    )
