"""The page at `/`, its files, and `/v1/playground`, which tells it what each model can do."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from pydantic import BaseModel

from graph.api.audio.protocol import VoiceFields
from graph.api.chat.messages import MAX_VIDEOS
from graph.api.chat.protocol import TextFields
from graph.media.uploads import MAX_SOURCES
from graph.runtime.driver import Driver
from stages.contract import ImageTask, SpeechTask, TextTask
from stages.errors import BadRequest
from stages.messages import ImageRequest, Sampling
from stages.requests.image_fields import ImageFields
from stages.requests.speech import Reference, SpeechParams
from stages.sizes import Sizes
from stages.tasks.video import VideoTask
from stages.tasks.video_fields import VideoFields

FOLDER = Path(__file__).with_name("page")
TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
HEADERS = {"content-security-policy": POLICY, "x-content-type-options": "nosniff", "cache-control": "no-cache"}
router = APIRouter(include_in_schema=False)


def install(app: FastAPI) -> None:
    app.state.page = {file.name: file.read_bytes() for file in FOLDER.iterdir() if file.suffix in TYPES}
    app.include_router(router)


@router.api_route("/", methods=["GET", "HEAD"])
async def page(http: Request) -> Response:
    return await page_file(http, "index.html")


@router.get("/playground/{name}")
async def page_file(http: Request, name: str) -> Response:
    if name not in http.app.state.page:
        raise HTTPException(404, "the playground has no such file")
    return Response(http.app.state.page[name], media_type=TYPES[Path(name).suffix], headers=HEADERS)


@router.get("/v1/playground")
def abilities(http: Request) -> dict[str, Any]:
    state = http.app.state
    return {"models": [_model(driver) for driver in state.catalog.drivers], "max_body_mb": state.config.max_body_mb}


def _model(driver: Driver) -> dict[str, Any]:
    model = driver.model
    return {
        **{"id": driver.name, "about": model.about, "stages": driver.stages},
        "images": model.images and _images(model.images),
        "video": model.video and _video(model.video),
        "speech": model.speech and _speech(model.speech) | {"word_times": model.align is not None},
        "text": model.text and _text(model.text),
    }


def _images(task: ImageTask) -> dict[str, Any]:
    frame, (width, height) = task.sizes.frame(task.sizes.default), task.sizes.for_source(task.sizes.default)
    request = ImageRequest("a", frame, task.defaults["num_inference_steps"], 1, 0, Sampling(0))
    source = np.broadcast_to(np.uint8(0), (height, width, 3))
    counts = [n for n in range(MAX_SOURCES + 1) if _takes(task.check, replace(request, sources=(source,) * n))]
    return {
        **_sizes(task.sizes),
        "defaults": {"n": 1, **task.defaults},
        "edit_defaults": task.edit_defaults,
        "limits": _limits(ImageFields, "n", "num_inference_steps", "guidance_scale"),
        "sources": [min(counts, default=0), max(counts, default=0)],
        "edit_notice": task.edit_notice,
        "guidance_field": task.guidance_fields[0],
        "negative_prompt": "negative_prompt" in task.takes,
    }


def _video(task: VideoTask) -> dict[str, Any]:
    limits = _limits(VideoFields, "fps", "num_inference_steps", "guidance_scale")
    limits["num_frames"] = [1, task.limits.frames]
    return {**_sizes(task.limits.sizes), "defaults": task.defaults, "limits": limits}


def _speech(task: SpeechTask) -> dict[str, Any]:
    recording = Reference(np.zeros(task.reference_rate, np.float32)) if task.reference_rate else None
    instructed = SpeechParams(next(iter(task.voices), None), None, "calmly", recording, options=task.defaults)
    return {
        "defaults": {"speed": 1},
        "limits": _limits(VoiceFields, "speed"),
        "voices": [*task.voices],
        "clones": recording is not None,
        "instructions": _takes(task.check, instructed, []),
    }


def _text(task: TextTask) -> dict[str, Any]:
    return {
        "defaults": task.defaults,
        "limits": _limits(TextFields, "temperature", "max_tokens"),
        "pictures": MAX_SOURCES if task.sight else 0,
        "videos": MAX_VIDEOS if task.sight and task.sight.clips else 0,
    }


def _sizes(sizes: Sizes) -> dict[str, Any]:
    return {"size": sizes.default, "sides": sizes.sides, "grid": sizes.grid, "trained_sizes": sizes.trained}


def _limits(fields: type[BaseModel], *names: str) -> dict[str, list[float | None]]:
    """Each field's least and most value."""
    rules = {name: fields.model_fields[name].metadata for name in names}
    return {
        name: [next((getattr(rule, end) for rule in own if hasattr(rule, end)), None) for end in ("ge", "le")]
        for name, own in rules.items()
    }


def _takes(check: Callable[..., None], *request: Any) -> bool:
    """A model says what it cannot do only by refusing it."""
    try:
        check(*request)
    except BadRequest:
        return False
    return True
