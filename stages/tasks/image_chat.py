"""A chat request that is answered with images: its messages are the prompt and the sources of the images task."""

import asyncio
import base64
import contextlib
import uuid
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from stages.errors import BadRequest
from stages.messages import Progress
from stages.requests.context import RequestContext
from stages.requests.fields import without_nulls
from stages.requests.image_fields import refuse_sources
from stages.requests.image_generation import ImageGeneration
from stages.text.generation import Json


async def resolve_image_chat(given: Mapping[str, Any], context: RequestContext) -> "ImageChat":
    fields = dict(given)
    nested = fields["extra_body"] = without_nulls(fields.get("extra_body", {}), "extra_body")
    for modalities in (fields.pop("modalities", ["image"]), nested.pop("modalities", ["image"])):
        if not isinstance(modalities, list) or "image" not in modalities or "audio" in modalities:
            raise BadRequest("modalities", 'this model makes pictures only, so it must be ["image"]')
    if "prompt" in fields:
        raise BadRequest("prompt", "on this route the prompt goes in messages")
    if isinstance(fields.get("response_format"), dict):  # chat's own field of that name, which is about text
        fields["response_format.type"] = fields.pop("response_format")
    fields.pop("stream_options", None)  # usage is always sent
    prompt, sources = _read_messages(messages := fields.pop("messages", None))
    try:
        refuse_sources(fields)
        generation = await context.resolve("images", {**fields, "prompt": prompt, "image": sources})
    except BadRequest as error:
        raise BadRequest("messages", str(error)) if error.field in ("prompt", "image") else error from None
    generation.ignored += [f"messages[{index}]" for index, each in enumerate(messages) if each.get("role") != "user"]
    return ImageChat(generation)


class ImageChat:
    """Gives an image generation's outputs as a chat completion."""

    def __init__(self, generation: ImageGeneration) -> None:
        self.generation, self.fields, model = generation, generation.fields, generation.context.model_name
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": generation.created, "model": model}

    @property
    def headers(self) -> dict[str, str]:
        return self.generation.headers

    async def reply(self) -> Json:
        files = await self.generation.images()
        images = await asyncio.to_thread(lambda: [self._image(index, file) for index, file in enumerate(files)])
        parts = [{**image, **self.generation.image_metrics(image["index"])} for image in images]
        content = parts if self.fields.content_format == "list" else ""
        message = {"role": "assistant", "content": content, "images": images}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return {**self._head, "object": "chat.completion", "choices": [choice], **self._summary()}

    async def chunks(self) -> AsyncGenerator[Json, None]:
        """Unless the request asked for `progress`, that comes bare, with no `object`, and only keeps a stream alive."""
        role = {"role": "assistant"}

        def chunk(delta: Json, finish_reason: str | None = None, **more: Any) -> Json:
            choice = {"index": 0, "delta": {**role, **delta}, "finish_reason": finish_reason}
            role.clear()
            more["modality"] = "image" if "images" in delta else None  # vLLM-Omni's clients decode each "image" chunk
            return {**self._head, "object": "chat.completion.chunk", "choices": [choice], **more}

        async with contextlib.aclosing(self.generation.events()) as events:
            async for event in events:
                if isinstance(event.item, Progress):
                    progress = self.generation.progress(event)
                    yield chunk({}, progress=progress) if self.fields.progress else progress
                    continue
                image, preview = self._image(event.sample, event.item.file), event.item.meta["preview"]
                if preview is None:
                    yield chunk({"images": [image]})
                else:  # not in the delta, where a chat client would add it to the answer
                    yield chunk({}, partial_image={**image, "partial_image_index": preview})
        yield chunk({}, "stop", **self._summary())

    def _image(self, index: int, file: bytes) -> Json:
        url = f"data:{self.generation.image_type};base64,{base64.b64encode(file).decode()}"
        return {"type": "image_url", "image_url": {"url": url}, "index": index, "seed": self.generation.seed(index)}

    def _summary(self) -> Json:
        summary = self.generation.summary()
        usage = summary["usage"]
        usage |= {"prompt_tokens": usage["input_tokens"], "completion_tokens": usage["output_tokens"]}
        return {**summary, "peak_memory_mb": usage["peak_memory_mb"]}


def _read_messages(messages: Any) -> tuple[str, list[Any]]:
    """The text of all user messages, joined by spaces, and their images."""
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadRequest("messages", "must be a list of objects with role and content")
    texts, images = [], []
    for content in (message.get("content") for message in messages if message.get("role") == "user"):
        for part in content if isinstance(content, list) else [content]:
            match part:
                case str(text) | {"text": str(text)}:
                    texts.append(text)
                case {"image_url": image} | {"image": image}:
                    images.append(image)
                case _:
                    raise BadRequest("messages", "a user message may hold only text and image_url parts")
    return " ".join(texts), images
