"""`/v1/audio/speech`: a whole file, a stream of bytes, or events."""

import asyncio
import base64
import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from graph.api.audio.generation import Speaker, hire, words_of
from graph.api.audio.protocol import VoiceFields, Words
from graph.api.common import sse
from graph.api.common.body import read_fields
from graph.api.common.describe import EVENTS, FILE, describe
from graph.media import audio_files
from stages.errors import BadRequest
from stages.outputs import Modality, Output, OutputKind
from stages.requests.speech import Sentence
from stages.requests.task import ignored_header
from stages.speech.flow import RATE

MAX_HEADER = 4096  # bytes of word times; proxies and clients refuse much longer headers
router = APIRouter()


class SpeechFields(VoiceFields):
    input: Words
    stream: bool = False
    stream_format: Literal["audio", "sse"] | None = None
    return_stage_metrics: bool = False


class SpeechEvents(sse.EventStream):
    def failure(self, error: dict[str, Any]) -> str:
        error |= {"partial_audio": True, "action": "discard"}
        return sse.data({"type": "speech.audio.error", "error": error}, named=True)


@router.post("/v1/audio/speech", **describe(SpeechFields, more={"ref_audio": FILE}, replies=["audio/*", EVENTS]))
async def speech(http: Request) -> Response:
    speaker = await hire(http.app.state, SpeechFields, await read_fields(http))
    fields, splitter = speaker.fields, speaker.request.splitter()
    if not (sentences := splitter.feed(fields.input) + splitter.finish()):
        raise BadRequest("input", "has nothing to say")
    speaker.request.check(sentences)
    as_events = fields.stream_format == "sse" or (fields.stream and not fields.stream_format)
    if fields.return_stage_metrics and not as_events:
        speaker.ignored.append("return_stage_metrics")
    headers = {
        **ignored_header(speaker.ignored),
        "x-seed": str(speaker.request.params.seed),
        "x-audio-sample-rate": str(fields.sample_rate),
        "x-audio-channels": "1",
    }
    if as_events:
        return await SpeechEvents.open(_events(speaker, sentences), headers)
    headers["content-type"] = audio_files.MEDIA_TYPES[fields.response_format]
    if fields.response_format == "pcm" and fields.sample_rate != RATE:
        headers["content-type"] += f";rate={fields.sample_rate};channels=1"
    if not fields.stream_format:
        return await _whole(speaker, sentences, headers)
    if fields.word_timestamps:
        raise BadRequest("word_timestamps", "a stream of bytes has no place for them; use stream_format sse")
    return await sse.Stream.open(_bytes(speaker, sentences), headers)


async def _whole(speaker: Speaker[SpeechFields], sentences: list[Sentence], headers: dict[str, str]) -> Response:
    if speaker.fields.word_timestamps:
        _check_header_size(sentences)
    final = {
        output.modality: output async for output in speaker.outputs(sentences, OutputKind.FINAL_ONLY, streamed=False)
    }
    audio, fields, usage = final[Modality.AUDIO], speaker.fields, speaker.usage()
    headers |= {f"x-vllm-omni-{kind}-tokens": str(usage[f"{kind}_tokens"]) for kind in ("input", "output", "total")}
    headers["x-audio-truncated"] = json.dumps(audio.finish_reason == "length")
    headers["x-stage-durations"] = json.dumps(speaker.metrics()["stage_durations"])
    if fields.word_timestamps:
        headers["x-word-timestamps"] = _compact(words_of(final[Modality.TIMESTAMPS]))
    file = await asyncio.to_thread(
        audio_files.encode, audio.data[Modality.AUDIO], fields.response_format, fields.sample_rate
    )
    return Response(file, headers=headers)


def _check_header_size(sentences: list[Sentence]) -> None:
    """The times are not known yet, so each is taken to have five digits."""
    words = [{"word": word.written, "start_ms": 10_000, "end_ms": 10_000} for each in sentences for word in each.words]
    if len(_compact(words)) > MAX_HEADER:
        raise BadRequest(
            "word_timestamps",
            f"the times of {len(words)} words do not fit in a whole file's header of {MAX_HEADER} bytes; "
            "use stream_format sse, or send less text",
        )


def _compact(words: list[dict[str, Any]]) -> str:
    return json.dumps(words, separators=(",", ":"))


async def _encoded(
    speaker: Speaker[SpeechFields], sentences: list[Sentence]
) -> AsyncGenerator[tuple[bytes, Output], None]:
    """Each output, with what it adds to the file."""
    encoder = audio_files.Encoder(speaker.fields.response_format, speaker.fields.sample_rate)
    async with contextlib.aclosing(speaker.outputs(sentences, OutputKind.DELTA)) as outputs:
        async for output in outputs:
            yield await encoder.take(output), output


async def _bytes(speaker: Speaker[SpeechFields], sentences: list[Sentence]) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(_encoded(speaker, sentences)) as pieces:
        async for piece, output in pieces:
            if piece or output.finish_reason:
                yield piece


async def _events(speaker: Speaker[SpeechFields], sentences: list[Sentence]) -> AsyncGenerator[str, None]:
    fields, reason = speaker.fields, "stop"
    about = {"response_format": fields.response_format, "sample_rate": fields.sample_rate, "channels": 1}
    async with contextlib.aclosing(_encoded(speaker, sentences)) as pieces:
        async for piece, output in pieces:
            reason = output.finish_reason or reason
            if piece:
                delta = {"type": "speech.audio.delta", "audio": base64.b64encode(piece).decode(), **about}
                yield sse.data(delta, named=True)
            elif output.modality == Modality.TIMESTAMPS and (words := words_of(output)):
                yield sse.data({"type": "speech.timestamps", "words": words}, named=True)
    metrics = speaker.metrics(detailed=fields.return_stage_metrics, reason=reason)
    done = {"type": "speech.audio.done", "usage": speaker.usage(), "metrics": metrics}
    ending = {"seed": speaker.request.params.seed, "finish_reason": reason, "truncated": reason == "length"}
    yield sse.data(done | ending, named=True)
