"""`/v1/videos`: jobs that are polled, listed, fetched and deleted, and one route that waits for its video."""

import asyncio
import io
import logging
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image
from pydantic import Field

from graph.api.common.body import read_fields
from graph.api.common.context import request_context
from graph.api.common.describe import IMAGE, LINK, TEXT, describe_route, object_of
from graph.api.common.replies import respond
from graph.api.images.results import download
from graph.storage.video_store import ID, LIFETIME_S, Record, new_id
from stages.errors import BadRequest
from stages.requests.fields import Fields
from stages.requests.video import ClipLimits
from stages.sizes import Size
from stages.tasks.video import VideoGeneration
from stages.tasks.video_fields import SOURCES, VideoFields

router = APIRouter(prefix="/v1/videos")
POLLING = {"openai-poll-after-ms": "500"}
STILLS = {"thumbnail": (1, "webp"), "spritesheet": (10, "jpeg")}  # how many frames, side by side
SOURCE = {"anyOf": [*IMAGE["anyOf"], object_of("video_url", video_url=LINK), object_of("id", id=TEXT)]}
log = logging.getLogger("ray.serve")


class Page(Fields):
    after: str | None = Field(None, pattern=f"^{ID}$")
    limit: int = Field(20, ge=0, le=100)
    order: Literal["asc", "desc"] = "desc"


class Content(Fields):
    variant: Literal["video", "thumbnail", "spritesheet"] = "video"


@router.post("", **describe_route(VideoFields, more=dict.fromkeys(SOURCES, SOURCE)))
async def create(http: Request) -> Response:
    return await _start(http, await read_fields(http))


@router.post("/edits", **describe_route(VideoFields, required=["prompt", "video"], more={"video": SOURCE}))
async def edit(http: Request) -> Response:
    if not (fields := await read_fields(http)).get("video"):
        raise BadRequest("video", "an edit needs a video, or the id of a completed one")
    return await _start(http, fields)


@router.post("/{name}/remix", **describe_route(VideoFields))
async def remix(http: Request, name: str) -> Response:
    if "video" in (fields := await read_fields(http)):
        raise BadRequest("video", "a remix is made from the video in its path")
    await _completed(http, name)
    return await _start(http, {**fields, "video": {"id": name}})


@router.post("/extensions")
async def extend() -> Response:
    raise BadRequest("video", "cannot be extended; send its last frame to /v1/videos as input_reference")


@router.post("/sync", **describe_route(VideoFields, more=dict.fromkeys(SOURCES, SOURCE), replies=["video/mp4"]))
async def sync(http: Request) -> Response:
    generation = await request_context(http).resolve("video", await read_fields(http, "video"))
    return await respond(generation, await generation.reply())


@router.get("", **describe_route(query=Page))
async def listing(http: Request) -> dict[str, Any]:
    page = Page.checked(_query(http))
    found = await http.app.state.runtime.videos.page(
        http.scope.get("api_key"), page.after, page.limit + 1, newest_first=page.order == "desc"
    )
    data = found[: page.limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(found) > page.limit}


@router.get("/{name}")
async def retrieve(http: Request, name: str) -> Response:
    """A failed job is a 200 too: the OpenAI client would retry an error, and then raise."""
    return JSONResponse(await _job(http, name), headers=POLLING)


@router.get("/{name}/content", **describe_route(query=Content, replies=["video/mp4", "image/*"]))
async def content(http: Request, name: str) -> Response:
    variant, store = Content.checked(_query(http)).variant, http.app.state.runtime.videos
    record = await _completed(http, name)
    if (data := await store.read(http.scope.get("api_key"), name)) is None:
        raise HTTPException(404, "the video's file is no longer in results_store")
    if variant == "video":
        return download(http, data, "video/mp4", record["file_name"])
    count, kind = STILLS[variant]
    limits = ClipLimits(np.inf, lambda frames, _: np.linspace(0, frames - 1, count, dtype=int).tolist(), Size._make)
    uploads, still = request_context(http).uploads, io.BytesIO()
    clip = await uploads.add_clip(data, limits)
    await uploads.decode()
    await asyncio.to_thread(lambda: Image.fromarray(np.hstack(list(clip.value.frames))).save(still, kind, quality=90))
    uploads.release()
    return Response(still.getvalue(), media_type=f"image/{kind}")


@router.delete("/{name}")
async def delete(http: Request, name: str) -> dict[str, Any]:
    await _job(http, name)
    await http.app.state.runtime.videos.delete(http.scope.get("api_key"), name)
    http.app.state.video_jobs.wake()
    return {"id": name, "deleted": True, "object": "video.deleted"}


async def _start(http: Request, fields: dict[str, Any]) -> Response:
    context = request_context(http, admitted=True)  # a job waits in the store, so the present load does not matter
    videos = context.runtime.videos
    if not fields.keys().isdisjoint({*SOURCES, "extra_body"}):  # before a source is decoded
        await videos.check_backlog(context.key)
    generation: VideoGeneration = await context.resolve("video", fields)
    generation.context.uploads.release()  # the source was decoded to check it, and the job keeps its file
    record, source = {"id": new_id(), **generation.record}, generation.source
    await videos.add(context.key, generation.resolved_fields(), record, source.data if source else None)
    log.info("Accepted as job %s", record["id"])
    http.app.state.video_jobs.wake()
    return JSONResponse(record, headers=POLLING | generation.headers)


async def _job(http: Request, name: str) -> Record:
    record: Record | None = await http.app.state.runtime.videos.get(http.scope.get("api_key"), name)
    if record is None:
        raise HTTPException(404, f"no such video; one lasts {LIFETIME_S // 3600} hours")
    return record


async def _completed(http: Request, name: str) -> Record:
    record = await _job(http, name)
    if record["status"] == "failed":
        raise HTTPException(422, f"the video failed: {record['error']['message']}")
    if record["status"] != "completed":
        raise HTTPException(404, f"the video is not ready: it is {record['status']}, at {record['progress']}%")
    return record


def _query(http: Request) -> dict[str, str]:
    return {name: value for name, value in http.query_params.items() if value}
