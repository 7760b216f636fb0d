"""The page at `/`, its files, and `/v1/playground`, which tells it what each model can do."""

from collections.abc import Callable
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
from stages.contract import SpeechTask, TextTask
from stages.errors import BadRequest
from stages.requests.speech import Reference, SpeechParams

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
        "images": model.images and model.images.abilities(),
        "video": model.video and model.video.abilities(),
        "speech": model.speech and _speech(model.speech) | {"word_times": model.align is not None},
        "text": model.text and _text(model.text),
    }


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
