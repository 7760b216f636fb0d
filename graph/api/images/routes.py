"""`/v1/images/generations` and `/v1/images/edits`."""

import asyncio
import base64
import contextlib
import io
import zipfile
from collections.abc import AsyncGenerator
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from graph.api.common import sse
from graph.api.common.body import read_fields
from graph.api.common.replies import json_reply
from graph.api.images import results
from stages.errors import BadRequest
from stages.messages import Progress
from stages.requests.image_fields import pop_pictures
from stages.requests.image_generation import ImageGeneration, resolve_request

router = APIRouter()


@router.post("/v1/images/generations")
async def generations(http: Request) -> Response:
    return await _answer(http, await resolve_request(http, await read_fields(http)), "image_generation")


@router.post("/v1/images/edits")
async def edits(http: Request) -> Response:
    fields = await read_fields(http)
    if not (pictures := pop_pictures(fields)):
        raise BadRequest("image", "an edit needs at least one picture")
    return await _answer(http, await resolve_request(http, fields, pictures), "image_edit")


async def _answer(http: Request, order: ImageGeneration, kind: str) -> Response:
    fields = order.fields
    if fields.stream:
        return await sse.EventStream.open(_events(order, kind), order.headers)
    pictures = await order.pictures()
    if fields.response_format == "file":
        return await asyncio.to_thread(_as_file, order, pictures)
    kept = pictures if fields.response_format == "url" else []
    urls = [await results.keep(http, picture, fields.output_format) for picture in kept]
    return await json_reply(lambda: _as_json(order, pictures, urls), order.headers)


def _as_json(order: ImageGeneration, pictures: list[bytes], urls: list[str]) -> dict[str, Any]:
    data = []
    for index, picture in enumerate(pictures):
        item = {"url": urls[index]} if urls else {"b64_json": base64.b64encode(picture).decode()}
        if index in order.thoughts:
            item["revised_prompt"] = order.thoughts[index]
        data.append({**item, "seed": order.seed(index)})
    return {"created": order.created, "data": data, "output_format": order.fields.output_format, **order.summary()}


def _as_file(order: ImageGeneration, pictures: list[bytes]) -> Response:
    headers = {**order.headers, "x-seed": str(order.seed(0)), "x-rendered-size": str(order.request.frame.canvas)}
    if notice := order.summary().get("notice"):
        headers["x-notice"] = quote(notice, safe=" ,()", errors="replace")
    if len(pictures) == 1:
        return Response(pictures[0], media_type=order.media_type, headers=headers)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for index, picture in enumerate(pictures):
            archive.writestr(f"image_{index}.{order.fields.output_format}", picture)
    return Response(buffer.getvalue(), media_type="application/zip", headers=headers)


async def _events(order: ImageGeneration, kind: str) -> AsyncGenerator[str, None]:
    fields = order.fields
    omni = fields.event_format == "vllm-omni"
    async with contextlib.aclosing(order.events()) as events:
        async for event in events:
            if isinstance(event.item, Progress):
                progress = {"type": f"{kind}.progress", **order.progress(event)}
                yield sse.data(progress, named=True) if fields.progress else sse.comment(progress)
                continue
            picture = base64.b64encode(event.item.data).decode()
            payload: dict[str, Any] = {
                "b64_json": picture,
                "index": event.sample,
                "created_at": order.created,
                "size": str(order.request.frame.size),
                "output_format": fields.output_format,
                "quality": "auto",
                "background": "opaque",
            }
            if event.item.preview is not None:
                payload |= {"type": f"{kind}.partial_image", "partial_image_index": event.item.preview}
            else:
                payload |= {"type": "image" if omni else f"{kind}.completed", **order.summary(event.sample)}
                if omni or kind == "image_edit":
                    payload |= {"object": "image.edit.chunk", "created": order.created, "data": [{"b64_json": picture}]}
            yield sse.data(payload, named=not omni)
    if omni:
        yield sse.DONE
