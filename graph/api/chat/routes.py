"""`/v1/chat/completions`: an answer with pictures is served here, and one in words by `text`."""

import base64
import contextlib
import uuid
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response

from graph.api.chat import text
from graph.api.chat.messages import ROLES
from graph.api.chat.protocol import TextFields
from graph.api.common import sse
from graph.api.common.body import read_fields
from graph.api.common.context import request_context
from graph.api.common.describe import EVENTS, JSON, LINK, TEXT, describe, list_of, object_of
from graph.api.common.replies import json_reply
from graph.runtime.driver import Driver
from stages.contract import Model
from stages.errors import BadRequest
from stages.messages import Progress
from stages.requests.fields import Fields, without_nulls
from stages.requests.image_fields import ImageFields, refuse_sources
from stages.requests.image_generation import ImageGeneration

PART = object_of(type={"enum": ["text", "image_url", "video_url"]}, text=TEXT, image_url=LINK, video_url=LINK)
MESSAGE = object_of("role", "content", role={"enum": list(ROLES)}, content={"anyOf": [TEXT, list_of(PART)]})
MORE = {"messages": list_of(MESSAGE), "modalities": list_of({"enum": ["text", "audio", "image"]})}
router = APIRouter()
PICTURE_FIELDS = {
    *("size", "width", "height", "num_inference_steps", "guidance_scale", "true_cfg_scale", "cfg_scale", "flow_shift"),
    *("negative_prompt", "num_outputs_per_prompt", "num_frames", "output_format", "partial_images", "content_format"),
    "steps",
}


class Abort(Fields):
    index: int | None = None


@router.post(
    "/v1/chat/completions",
    **describe(ImageFields, TextFields, without=["prompt", "response_format"], more=MORE, replies=[JSON, EVENTS]),
)
async def completions(http: Request) -> Response:
    fields = await read_fields(http)
    driver: Driver = http.app.state.catalog.find(fields.get("model"), "text", "images")
    if not _wants_a_picture(fields, driver.model) and driver.model.text is not None:
        return await text.answer(http, driver, driver.model.text, fields)
    return await _draw(http, fields)


@router.post("/v1/chat/completions/{name}/abort", **describe(Abort))
async def abort(http: Request, name: str) -> dict[str, Any]:
    """Ends the choice `index` of an answer in words that is being streamed, or else all of them."""
    index = Abort.checked(await read_fields(http)).index
    run = next((driver.runs[name] for driver in http.app.state.catalog.drivers if name in driver.runs), None)
    if run is None or (index is not None and index not in run.folds):
        raise HTTPException(404, "no such completion or choice is running")
    for sample in (aborted := list(run.folds) if index is None else [index]):
        run.abort(sample)
    return {"id": name, "aborted": aborted}


def _wants_a_picture(fields: dict[str, Any], model: Model) -> bool:
    """`modalities` decides. Without it, a request wants a picture if it has a field that only pictures take."""
    general = without_nulls(fields.get("extra_body", {}), "extra_body") | fields
    modalities = general.get("modalities")
    if model.video and isinstance(modalities, list) and "video" in modalities:
        raise BadRequest("modalities", "chat does not answer with a video; use /v1/videos")
    if model.text is None or model.images is None:
        return model.text is None
    if isinstance(modalities, list) and "image" in modalities and "audio" in modalities:
        raise BadRequest("modalities", "an answer has a picture or speech, but not both")
    if modalities is not None:
        return isinstance(modalities, list) and "image" in modalities
    by_stage = general.get("sampling_params_list")
    layers = (
        general,
        general.get("extra_params"),
        general.get("extra_args"),
        *(by_stage if isinstance(by_stage, list) else ()),
    )
    given = {name for layer in layers if isinstance(layer, dict) for name, value in layer.items() if value is not None}
    return not given.isdisjoint((PICTURE_FIELDS | model.images.options) - model.text.options)


async def _draw(http: Request, fields: dict[str, Any]) -> Response:
    nested = fields["extra_body"] = without_nulls(fields.get("extra_body", {}), "extra_body")
    for modalities in (fields.pop("modalities", ["image"]), nested.pop("modalities", ["image"])):
        if not isinstance(modalities, list) or "image" not in modalities or "audio" in modalities:
            raise BadRequest("modalities", 'this model makes pictures only, so it must be ["image"]')
    if "prompt" in fields:
        raise BadRequest("prompt", "on this route the prompt goes in messages")
    if isinstance(fields.get("response_format"), dict):  # chat's own field of that name, which is about text
        fields["response_format.type"] = fields.pop("response_format")
    fields.pop("stream_options", None)  # usage is always sent
    prompt, pictures = _read_messages(fields.pop("messages", None))
    try:
        refuse_sources(fields)
        order = await request_context(http).resolve("images", {**fields, "prompt": prompt, "image": pictures})
    except BadRequest as error:
        raise BadRequest("messages", str(error)) if error.field in ("prompt", "image") else error from None

    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": order.created, "model": order.context.model_name}
    if order.fields.stream:
        return await sse.EventStream.open(_chunks(order, head), lambda: order.headers)
    made = await order.images()
    return await json_reply(lambda: _completion(order, head, made), order.headers)


def _completion(order: ImageGeneration, head: dict[str, Any], pictures: list[bytes]) -> dict[str, Any]:
    images = [_image(order, index, picture) for index, picture in enumerate(pictures)]
    content = [{**image, **order.image_metrics(image["index"])} for image in images]
    message = {
        "role": "assistant",
        "content": content if order.fields.content_format == "list" else "",
        "images": images,
    }
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    return {**head, "object": "chat.completion", "choices": [choice], **_summary(order)}


def _read_messages(messages: Any) -> tuple[str, list[Any]]:
    """The text of all user messages, joined by spaces, and their pictures."""
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadRequest("messages", "must be a list of objects with role and content")
    texts, pictures = [], []
    for content in (message.get("content") for message in messages if message.get("role") == "user"):
        for part in content if isinstance(content, list) else [content]:
            match part:
                case str(words) | {"text": str(words)}:
                    texts.append(words)
                case {"image_url": picture} | {"image": picture}:
                    pictures.append(picture)
                case _:
                    raise BadRequest("messages", "a user message may hold only text and image_url parts")
    return " ".join(texts), pictures


def _image(order: ImageGeneration, index: int, picture: bytes) -> dict[str, Any]:
    url = f"data:{order.image_type};base64,{base64.b64encode(picture).decode()}"
    return {"type": "image_url", "image_url": {"url": url}, "index": index, "seed": order.seed(index)}


def _summary(order: ImageGeneration) -> dict[str, Any]:
    summary = order.summary()
    usage = summary["usage"]
    usage |= {"prompt_tokens": usage["input_tokens"], "completion_tokens": usage["output_tokens"]}
    return {**summary, "peak_memory_mb": usage["peak_memory_mb"]}


async def _chunks(order: ImageGeneration, head: dict[str, Any]) -> AsyncGenerator[str, None]:
    role = {"role": "assistant"}

    def chunk(delta: dict[str, Any], finish_reason: str | None = None, **more: Any) -> str:
        choice = {"index": 0, "delta": {**role, **delta}, "finish_reason": finish_reason}
        role.clear()
        more["modality"] = "image" if "images" in delta else None  # vLLM-Omni's clients take each "image" for a picture
        return sse.data({**head, "object": "chat.completion.chunk", "choices": [choice], **more})

    async with contextlib.aclosing(order.events()) as events:
        async for event in events:
            if isinstance(event.item, Progress):
                progress = order.progress(event)
                yield chunk({}, progress=progress) if order.fields.progress else sse.comment(progress)
            elif event.item.meta["preview"] is None:
                yield chunk({"images": [_image(order, event.sample, event.item.file)]})
            else:  # not in the delta, where a chat client would add it to the answer
                preview = {
                    **_image(order, event.sample, event.item.file),
                    "partial_image_index": event.item.meta["preview"],
                }
                yield chunk({}, partial_image=preview)
    yield chunk({}, "stop", **_summary(order))
    yield sse.DONE
