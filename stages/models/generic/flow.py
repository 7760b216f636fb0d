"""The flows, which turn a request into a call of the pipeline and carry that call's messages between the stages."""

import asyncio
import math
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

from stages.contract import Stages
from stages.messages import ImageRequest, Picture, Pixels
from stages.models.generic.facts import FRAME_COUNT_NAMES, FRAME_RATE_NAMES
from stages.models.generic.info import DIT, VAE, Signature, VideoInfo, image_name, with_schedules
from stages.models.generic.messages import Answer, Delivery, Ending, PipelineCall, RemoteCall
from stages.requests.video import Video, VideoRequest


@dataclass(frozen=True)
class PipelineImageRequest(ImageRequest):
    mask: Pixels | None = None
    controlnets: tuple[str, ...] = ()
    control_images: tuple[Pixels, ...] = ()


def make_picture(signature: Signature, request: ImageRequest, stages: Stages) -> AsyncIterator[Picture]:
    return run_call(image_call(signature, request), stages)


def image_call(signature: Signature, given: ImageRequest) -> PipelineCall:
    request = PipelineImageRequest(**vars(given))
    inputs: dict[str, Any] = {"images": request.sources, "mask": request.mask, "fit_images": signature.redraws_source}
    inputs |= {"as_list": signature.sources[1] > 1, "previews": request.previews * has_previews(signature, request)}
    inputs |= {"controlnets": request.controlnets, "control_images": request.control_images}
    # Without `max_area`, some editing pipelines would scale the size to about a megapixel.
    own = {"max_area": math.prod(request.frame.canvas)}
    return _call(signature, request, own, Delivery(request.frame, request.encoding), inputs)


def has_previews(signature: Signature, request: ImageRequest) -> bool:
    return request.options.get("scheduler") in signature.previews


def make_video(signature: Signature, video: VideoInfo, request: VideoRequest, stages: Stages) -> AsyncIterator[Video]:
    """The model makes the next count of frames that it can, and the surplus is dropped from the end."""
    frames = math.ceil((request.frames - 1) / video.frame_grid) * video.frame_grid + 1
    own: dict[str, Any] = dict.fromkeys(FRAME_COUNT_NAMES, video.frames if request.frames == video.frames else frames)
    for name in FRAME_RATE_NAMES:
        own[name] = round(request.fps) if type(signature.defaults.get(name)) is int else float(request.fps)
    inputs = {"images": () if request.first_frame is None else (request.first_frame,)}
    delivery = Delivery(request.frame, frames=request.frames, fps=request.fps)
    return run_call(_call(signature, request, own, delivery, inputs), stages)


def _call(
    signature: Signature,
    request: ImageRequest | VideoRequest,
    own: Mapping[str, Any],
    delivery: Delivery,
    inputs: Mapping[str, Any],
) -> PipelineCall:
    options = {name: signature.arguments[name].checked(name, value) for name, value in request.options.items()}
    general = {"prompt": request.prompt, "num_inference_steps": request.steps, **request.frame.canvas._asdict(), **own}
    general |= {"output_type": "pil"} | ({signature.guidance_name: request.guidance} if signature.guidance_name else {})
    general = {name: value for name, value in general.items() if name in signature.defaults}
    return PipelineCall(
        class_name=signature.class_name,
        scheduler=options.pop("scheduler", None),
        flow_shift=None if "flow_shift" in signature.defaults else options.pop("flow_shift", None),
        guider_scale=None if signature.guidance_name or signature.guidance is None else request.guidance,
        arguments=with_schedules(general | options, signature.defaults),
        steps=len(options.get("sigmas") or options.get("timesteps") or range(request.steps)),
        seed=request.seed,
        delivery=delivery,
        image_name=image_name(signature.defaults),
        control_name=signature.control_name,
        weights=request.weights,
        lossless=request.lossless,
        **inputs,
    )


async def run_call(call: PipelineCall, stages: Stages) -> AsyncIterator[Any]:
    """If `dit` is lost, its next try is given the same answers again, so no other stage repeats its work."""
    answers = asyncio.Queue[Answer]()

    async def inputs() -> AsyncIterator[Answer]:
        while True:
            yield await answers.get()

    async for output in stages.stream(DIT, call, inputs()):
        if isinstance(output, RemoteCall):
            answers.put_nowait(await stages.call(output.stage, output))
        elif not isinstance(output, Ending):
            yield output
        elif output.delivery.preview is not None:
            yield await stages.call(VAE, output)
    if isinstance(output, Ending):  # after the call to `dit` has ended, so that it counts as load no longer
        yield await stages.call(VAE, output)
