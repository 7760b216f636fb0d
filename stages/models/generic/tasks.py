"""The image and video tasks of a pipeline.

Each picks the mode that a request needs, takes out the pipeline's own arguments, and leaves the rest to the usual task.
"""

import difflib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar

from stages.contract import ImageTask
from stages.errors import BadRequest
from stages.messages import ImageRequest, Pixels
from stages.models.generic.facts import FRAME_COUNT_NAMES
from stages.models.generic.flow import MaskedImageRequest, make_picture, make_video
from stages.models.generic.info import Mode, PipelineInfo, Signature, VideoInfo
from stages.requests.context import RequestContext, Upload
from stages.requests.fields import Fields, without_nulls
from stages.requests.image_fields import SOURCE_FIELDS, ImageFields
from stages.requests.image_generation import ImageGeneration
from stages.requests.task import Task
from stages.requests.video import ClipLimits, VideoLimits, VideoRequest
from stages.sizes import Sizes
from stages.tasks.video import VideoGeneration, VideoTask
from stages.tasks.video_fields import SOURCES, VideoFields

MASK_FIELDS = ("mask", "mask_image")  # OpenAI's, which is transparent where the image changes, and diffusers'
# Inputs that would change the result, and that no pipeline is given yet.
UNSUPPORTED = {"control_image", "controlnet", "controlnet_conditioning_scale", "ip_adapter_image", "loras"}
UNSUPPORTED |= {"scheduler", "sampler", "sampler_name", "last_image"}
EMPTY: tuple[Any, ...] = ("", [], {})
MAX_FRAMES_FACTOR = 4  # times the pipeline's default
T = TypeVar("T", ImageTask, VideoTask)


@dataclass(frozen=True)
class PipelineTask(Task, Generic[T]):
    info: PipelineInfo
    modes: Mapping[Mode, T]

    @property
    def defaults(self) -> dict[str, Any]:
        return self._main.defaults

    def abilities(self) -> dict[str, Any]:
        arguments = {
            mode: {name: str(argument) for name, argument in signature.arguments.items()}
            for mode, signature in self.info.signatures.items()
        }
        return self._main.abilities() | {"extra_params": arguments}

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


@dataclass(frozen=True)
class PipelineImageTask(PipelineTask[ImageTask]):
    fields = ImageFields

    @classmethod
    def of(cls, info: PipelineInfo) -> Self:
        def task(signature: Signature) -> ImageTask:
            return ImageTask(
                flow=functools.partial(make_picture, signature),
                check=functools.partial(_check, signature),
                sizes=info.sizes,
                defaults=_defaults(signature),
                options=frozenset(signature.arguments),
                sources=signature.sources,
            )

        return cls(info, {mode: task(signature) for mode, signature in info.signatures.items()})

    @property
    def sizes(self) -> Sizes:
        return self._main.sizes

    @property
    def guidance_fields(self) -> tuple[str, ...]:
        return (next(iter(self.info.signatures.values())).guidance_name or "guidance_scale",)

    async def resolve(self, given: Mapping[str, Any], context: RequestContext) -> ImageGeneration:
        general = ImageFields.flatten(given)
        masks = {name: item for name in MASK_FIELDS if (item := general.pop(name, "")) not in EMPTY}
        has_image = any(general.get(name, "") not in EMPTY for name in SOURCE_FIELDS)
        if len(masks) > 1:
            raise BadRequest("mask_image", "cannot go with mask; give one of them")
        if masks and not has_image:
            raise BadRequest(next(iter(masks)), "needs an image to edit")
        mode: Mode = "mask" if masks else "image" if has_image else "text"
        task, stated = self._task_for(mode, next(iter(masks), "image"), general)
        uploads: list[Upload[Pixels]] = []

        async def add_mask(draft: ImageGeneration) -> None:
            for name, item in masks.items():
                uploads.append(await context.uploads.add_mask(item, name, task.sizes, by_alpha=name == "mask"))
                if uploads[0].value.shape != (shape := draft.request.sources[0].shape):
                    raise BadRequest(name, f"must have the image's size, {shape[1]}x{shape[0]}, got {uploads[0].size}")

        generation = await task.resolve(general, context, add_mask)
        for mask in uploads:
            generation.samples = [MaskedImageRequest(**vars(each), mask=mask.value) for each in generation.samples]
        generation.ignored += _without_effect(self.info.signatures[mode], generation.request, stated)
        generation.ignored += ["partial_images"] * bool(generation.request.previews)
        return generation

    def abilities(self) -> dict[str, Any]:
        edit = self.modes.get("image")
        usual = {name: edit.defaults[name] for name in ("num_inference_steps", "guidance_scale")} if edit else {}
        return super().abilities() | {
            "sources": [self._main.sources[0], (edit or self._main).sources[1]],
            "edit_defaults": usual,
            "negative_prompt": "negative_prompt" in self._main.options,
        }


@dataclass(frozen=True)
class PipelineVideoTask(PipelineTask[VideoTask]):
    fields = VideoFields

    @classmethod
    def of(cls, info: PipelineInfo) -> Self:
        video = info.video
        assert video is not None
        limits = VideoLimits(info.sizes, MAX_FRAMES_FACTOR * video.frames, NoClips())

        def task(signature: Signature) -> VideoTask:
            return VideoTask(
                flow=functools.partial(make_video, signature, video),
                check=functools.partial(_check_video, signature, video),
                limits=limits,
                defaults=_defaults(signature) | {"num_frames": video.frames, "fps": video.fps},
                options=frozenset(signature.arguments),
            )

        return cls(info, {mode: task(signature) for mode, signature in info.signatures.items()})

    async def resolve(self, given: Mapping[str, Any], context: RequestContext) -> VideoGeneration:
        general = VideoFields.flatten(given)
        source = next((name for name in SOURCES if general.get(name, []) != []), None)
        if source and SOURCES[source] == "video":
            raise BadRequest(source, NoClips.REASON)
        mode: Mode = "image" if source else "text"
        task, stated = self._task_for(mode, source or "input_reference", general)
        generation = await task.resolve(general, context)
        generation.ignored += _without_effect(self.info.signatures[mode], generation.request, stated)
        return generation


class NoClips(ClipLimits):
    """Refuses a video in a field that may hold either an image or a video."""

    REASON = "editing a video is not supported for diffusers pipelines"

    def __init__(self) -> None:
        super().__init__(0, lambda count, rate: (), lambda size: size)

    def given(self, options: Mapping[str, Any], result: Any = None) -> ClipLimits:
        raise BadRequest("video", self.REASON)


def _defaults(signature: Signature) -> dict[str, Any]:
    guidance = 1.0 if signature.guidance is None else signature.guidance
    return {"num_inference_steps": signature.steps, "guidance_scale": guidance}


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


def _check(signature: Signature, request: ImageRequest | VideoRequest) -> None:
    """The options are checked here too, since some may come from the config's defaults or a nested block."""
    for name, value in request.options.items():
        if name not in signature.arguments:
            raise BadRequest(name, f"cannot be given to {signature.class_name} with this scheduler")
        signature.arguments[name].checked(name, value)
    if signature.guidance is None and request.guidance != 1:
        raise BadRequest("guidance_scale", f"{signature.class_name} takes no CFG scale")
    if "num_inference_steps" not in signature.defaults and request.steps != signature.steps:
        raise BadRequest("num_inference_steps", f"{signature.class_name} takes no such argument")
    strength = request.options.get("strength", signature.defaults.get("strength"))
    is_edit = isinstance(request, ImageRequest) and request.sources
    if is_edit and isinstance(strength, int | float) and strength * request.steps < 1:
        raise BadRequest("strength", f"{strength:g} of {request.steps} steps is less than one step; raise either")


def _check_video(signature: Signature, video: VideoInfo, request: VideoRequest) -> None:
    _check(signature, request)
    if video.fixed_fps and request.fps != video.fps:
        raise BadRequest("fps", f"must be {video.fps:g}, the rate for which this model makes its sound")
    if signature.defaults.keys().isdisjoint(FRAME_COUNT_NAMES) and request.frames != video.frames:
        raise BadRequest("num_frames", f"{signature.class_name} takes no such argument")


def _without_effect(signature: Signature, request: ImageRequest | VideoRequest, stated: Mapping[str, Any]) -> list[str]:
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
