"""`/v1/videos`: jobs that are polled, listed, fetched and deleted, and one route that waits for its video."""

import asyncio
import io
import json
import logging
from typing import Any, Literal
from urllib.parse import quote

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image
from pydantic import Field

from graph.api.common.body import read_fields
from graph.api.images.results import download
from graph.api.middleware.auth import API_KEY
from graph.media.uploads import Uploads
from graph.runtime.driver import DEADLINE
from graph.storage.video_store import ID, LIFETIME_S, Record
from stages.errors import BadRequest
from stages.requests.fields import Fields
from stages.requests.video import ClipLimits
from stages.sizes import Size
from stages.tasks.video import resolve_request
from stages.tasks.video_fields import SOURCES

router = APIRouter(prefix="/v1/videos")
POLLING = {"openai-poll-after-ms": "500"}
STILLS = {"thumbnail": (1, "webp"), "spritesheet": (10, "jpeg")}  # how many frames, side by side
log = logging.getLogger("ray.serve")


class Page(Fields):
    after: str | None = Field(None, pattern=f"^{ID}$")
    limit: int = Field(20, ge=0, le=100)
    order: Literal["asc", "desc"] = "desc"


class Content(Fields):
    variant: Literal["video", "thumbnail", "spritesheet"] = "video"


@router.post("")
async def create(http: Request) -> Response:
    return await _start(http, await read_fields(http))


@router.post("/edits")
async def edit(http: Request) -> Response:
    if not (fields := await read_fields(http)).get("video"):
        raise BadRequest("video", "an edit needs a video, or the id of a completed one")
    return await _start(http, fields)


@router.post("/{name}/remix")
async def remix(http: Request, name: str) -> Response:
    if "video" in (fields := await read_fields(http)):
        raise BadRequest("video", "a remix is made from the video in its path")
    await _completed(http, name)
    return await _start(http, {**fields, "video": {"id": name}})


@router.post("/extensions")
async def extend() -> Response:
    raise BadRequest("video", "cannot be extended; send its last frame to /v1/videos as input_reference")


@router.post("/sync")
async def sync(http: Request) -> Response:
    order = await resolve_request(http.app.state, await read_fields(http), admit=True)
    async for _ in order.run():
        pass
    record = order.record
    headers = {
        "x-model": quote(record["model"], safe="/:@+ ").strip(),
        "x-stage-durations": json.dumps(record["stage_durations"]),
        **{f"x-{name}".replace("_", "-"): str(record[name]) for name in ("seed", "inference_time_s", "peak_memory_mb")},
    }
    return Response(order.video.data, media_type="video/mp4", headers=headers | order.headers)


@router.get("")
async def listing(http: Request) -> dict[str, Any]:
    page = Page.checked(_query(http))
    found = await http.app.state.videos.page(
        API_KEY.get(), page.after, page.limit + 1, newest_first=page.order == "desc"
    )
    data = found[: page.limit]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    return {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": len(found) > page.limit}


@router.get("/{name}")
async def retrieve(http: Request, name: str) -> Response:
    """A failed job is a 200 too: the OpenAI client would retry an error, and then raise."""
    return JSONResponse(await _job(http, name), headers=POLLING)


@router.get("/{name}/content")
async def content(http: Request, name: str) -> Response:
    variant, store = Content.checked(_query(http)).variant, http.app.state.videos
    record = await _completed(http, name)
    if (data := await store.read(API_KEY.get(), name)) is None:
        raise HTTPException(404, "the video's file is no longer in results_store")
    if variant == "video":
        return download(http, data, "video/mp4", record["file_name"])
    count, kind = STILLS[variant]
    limits = ClipLimits(np.inf, lambda frames, _: np.linspace(0, frames - 1, count, dtype=int).tolist(), Size._make)
    uploads, still = Uploads(http.app.state.config, http.app.state.decode_budget, DEADLINE.get()), io.BytesIO()
    clip = await uploads.add_clip(data, limits)
    await uploads.decode()
    await asyncio.to_thread(lambda: Image.fromarray(np.hstack(list(clip.value.frames))).save(still, kind, quality=90))
    uploads.release()
    return Response(still.getvalue(), media_type=f"image/{kind}")


@router.delete("/{name}")
async def delete(http: Request, name: str) -> dict[str, Any]:
    await _job(http, name)
    await http.app.state.videos.delete(API_KEY.get(), name)
    http.app.state.video_jobs.wake()
    return {"id": name, "deleted": True, "object": "video.deleted"}


async def _start(http: Request, fields: dict[str, Any]) -> Response:
    if not fields.keys().isdisjoint({*SOURCES, "extra_body"}):  # before a source is decoded
        await http.app.state.videos.check_backlog(API_KEY.get())
    order = await resolve_request(http.app.state, fields)
    order.uploads.release()  # the source was decoded to check it, and the job keeps its file
    await http.app.state.videos.add(
        API_KEY.get(), order.settled(), order.record, order.source.data if order.source else None
    )
    log.info("Accepted as job %s", order.record["id"])
    http.app.state.video_jobs.wake()
    return JSONResponse(order.record, headers=POLLING | order.headers)


async def _job(http: Request, name: str) -> Record:
    record: Record | None = await http.app.state.videos.get(API_KEY.get(), name)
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
