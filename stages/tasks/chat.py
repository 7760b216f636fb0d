"""Picks the tasks that answer a chat request: text, text with speech, or images."""

from collections.abc import Mapping
from typing import Any

from stages.errors import BadRequest
from stages.requests.context import RequestContext
from stages.requests.fields import model_names, without_nulls
from stages.tasks.image_chat import ImageChat, resolve_image_chat
from stages.tasks.spoken_chat import resolve_spoken_chat
from stages.text.generation import TextGeneration

IMAGE_FIELDS = {
    *("size", "width", "height", "num_inference_steps", "guidance_scale", "true_cfg_scale", "cfg_scale", "flow_shift"),
    *("negative_prompt", "num_outputs_per_prompt", "num_frames", "output_format", "partial_images", "content_format"),
    "steps",
}


async def resolve_chat(given: Mapping[str, Any], context: RequestContext) -> TextGeneration | ImageChat:
    context = context.bind("text", "images", model=next(iter(model_names(given)), None))
    if _wants_images(given, context.tasks):
        return await resolve_image_chat(given, context)
    fields, _ = context.tasks["text"].parse(given)
    if fields.wants_audio:
        return await resolve_spoken_chat(given, fields, context)
    generation: TextGeneration = await context.resolve("text", given)
    return generation


def _wants_images(given: Mapping[str, Any], tasks: Mapping[str, Any]) -> bool:
    """`modalities` decides. Without it, a request wants images if it has a field that only they take."""
    general = without_nulls(given.get("extra_body", {}), "extra_body") | dict(given)
    modalities = general.get("modalities")
    named = modalities if isinstance(modalities, list) else []
    if "video" in tasks and "video" in named:
        raise BadRequest("modalities", "chat does not answer with a video; use /v1/videos")
    if "text" not in tasks or "images" not in tasks:
        return "text" not in tasks
    if "image" in named and "audio" in named:
        raise BadRequest("modalities", "an answer has a picture or speech, but not both")
    if modalities is not None:
        return "image" in named
    by_stage = general.get("sampling_params_list")
    layers = [general, general.get("extra_params"), general.get("extra_args")]
    layers += by_stage if isinstance(by_stage, list) else []
    stated = {name for layer in layers if isinstance(layer, dict) for name, value in layer.items() if value is not None}
    return not stated.isdisjoint((IMAGE_FIELDS | tasks["images"].options) - tasks["text"].options)
