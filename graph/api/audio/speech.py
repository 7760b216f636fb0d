"""`/v1/audio/speech`: a whole file, a stream of bytes, or events."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import APIRouter, Request, Response

from graph.api.common import sse
from graph.api.common.body import read_fields
from graph.api.common.context import request_context
from graph.api.common.describe import EVENTS, FILE, describe_route
from graph.api.common.replies import respond
from stages.tasks.speech_fields import SpeechFields
from stages.tasks.speech_generation import SpeechGeneration

router = APIRouter()


class SpeechEvents(sse.EventStream):
    def failure(self, error: dict[str, Any]) -> str:
        error |= {"partial_audio": True, "action": "discard"}
        return sse.data({"type": "speech.audio.error", "error": error}, named=True)


@router.post("/v1/audio/speech", **describe_route(SpeechFields, more={"ref_audio": FILE}, replies=["audio/*", EVENTS]))
async def speech(http: Request) -> Response:
    fields = await read_fields(http, "speech")
    generation: SpeechGeneration = await request_context(http).resolve("speech", fields)
    if generation.fields.wants_events:
        return await SpeechEvents.open(_events(generation), generation.headers)
    if generation.fields.stream_format:
        headers = generation.headers | {"content-type": generation.media_type}
        return await sse.Stream.open(generation.file_chunks(), headers)
    return await respond(generation, await generation.reply())


async def _events(generation: SpeechGeneration) -> AsyncGenerator[str, None]:
    async with contextlib.aclosing(generation.chunks()) as chunks:
        async for chunk in chunks:
            yield sse.data(chunk, named=True)
