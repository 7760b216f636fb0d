"""`/v1/audio/voices` and `/v1/audio/models`."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from pydantic import Field

from graph.api.audio.generation import blank_reference, read_reference
from graph.api.audio.protocol import Embedding, Words
from graph.api.common.body import read_fields
from graph.api.common.describe import FILE, describe
from graph.api.middleware.auth import API_KEY
from stages.contract import SpeechTask
from stages.errors import BadRequest
from stages.requests.fields import Fields
from stages.requests.speech import SpeechParams
from stages.speech.names import has_voice

router = APIRouter()


class Query(Fields):
    model: str | None = None


class Upload(Fields):
    name: str = Field(max_length=128, pattern=r"^\w([\w .-]*\w)?$")
    consent: Words = Field(min_length=1)
    audio_sample: Any = None
    speaker_embedding: Embedding | None = None
    ref_text: Words | None = None
    speaker_description: Words | None = None


def _task(http: Request) -> SpeechTask:
    name = Query.checked(dict(http.query_params)).model
    task: SpeechTask = http.app.state.catalog.find(name, "speech").model.speech
    return task


@router.get("/v1/audio/models")
async def models(http: Request) -> dict[str, Any]:
    catalog = http.app.state.catalog
    catalog.find(None, "speech")  # with none, it says why
    return {"models": [{"id": driver.name, "name": driver.name} for driver in catalog.drivers if driver.model.speech]}


@router.get("/v1/audio/voices", **describe(query=Query))
async def voices(http: Request) -> dict[str, Any]:
    task = _task(http)
    cards = await asyncio.to_thread(http.app.state.voices.describe_all, API_KEY.get()) if task.reference_rate else []
    return {"voices": [*task.voices, *(card["name"] for card in cards)], "uploaded_voices": cards}


@router.post("/v1/audio/voices", **describe(Upload, more={"audio_sample": FILE}, query=Query))
async def upload(http: Request) -> dict[str, Any]:
    """The reply has both vLLM-Omni's shape and OpenAI's."""
    task, fields = _task(http), Upload.checked(await read_fields(http))
    if has_voice(task, fields.name):
        raise BadRequest("name", f"{fields.name!r} is a built-in voice")
    given = fields.audio_sample, fields.ref_text, fields.speaker_embedding
    task.check(SpeechParams(reference=blank_reference(task, "audio_sample", *given), options=task.defaults), [])
    voice, about = await read_reference(http.app.state, task, "audio_sample", *given)
    task.check(SpeechParams(reference=voice, options=task.defaults), [])
    card = {**fields.model_dump(exclude={"audio_sample", "speaker_embedding"}), **about, "created_at": int(time.time())}
    replaced = await asyncio.to_thread(http.app.state.voices.put, API_KEY.get(), card, voice, task.reference_rate)
    openai = {"id": fields.name, "object": "audio.voice", "name": fields.name, "type": "audio_sample"}
    return {"success": True, "voice": card, "replaced": replaced, **openai, "created_at": card["created_at"]}


@router.delete("/v1/audio/voices/{name}")
async def delete(http: Request, name: str) -> dict[str, Any]:
    if not await asyncio.to_thread(http.app.state.voices.delete, API_KEY.get(), name):
        raise HTTPException(404, f"name: there is no uploaded voice {name!r}")
    return {"success": True, "message": f"voice {name!r} was deleted"}
