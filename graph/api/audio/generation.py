"""A request for speech, whichever route it came by: resolved once, run, and accounted for."""

import asyncio
import contextlib
import dataclasses
import secrets
from collections.abc import AsyncGenerator, AsyncIterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
from starlette.datastructures import State

from graph.api.audio.protocol import F, VoiceFields, parse
from graph.api.middleware.auth import API_KEY
from graph.media import audio_files
from graph.media.uploads import Uploads
from graph.runtime.driver import DEADLINE, Driver
from stages.contract import SpeechTask
from stages.errors import BadRequest
from stages.messages import Report
from stages.outputs import Event, Modality, Output, OutputKind
from stages.requests.speech import Reference, Sentence, SpeechParams
from stages.requests.timings import summarise
from stages.speech.flow import SpeechRequest, speak
from stages.speech.names import has_voice, voice_named


@dataclass
class Speaker(Generic[F]):
    driver: Driver
    fields: F
    request: SpeechRequest  # with no text yet
    ignored: list[str]
    reports: list[Event] = field(default_factory=list)  # of the latest text

    async def outputs(
        self,
        sentences: Sequence[Sentence] | AsyncIterable[Sentence],
        view: OutputKind,
        *,
        streamed: bool = True,
        admit: bool = True,
    ) -> AsyncGenerator[Output, None]:
        self.reports = []
        request = dataclasses.replace(self.request, sentences=sentences, streamed=streamed)
        async with contextlib.aclosing(self.driver.run(speak, [request], view, admit=admit)) as events:
            async for event in events:
                if isinstance(event.item, Report):
                    self.reports.append(event)
                elif isinstance(event.item, Output):
                    yield event.item

    def usage(self) -> dict[str, Any]:
        usages = [event.item.usage for event in self.reports if event.stage == "talker"]
        text, output = sum(usage.text for usage in usages), sum(usage.output for usage in usages)
        counts = {"input_tokens": text, "output_tokens": output, "total_tokens": text + output}
        return {**counts, "input_token_details": {"text_tokens": text}}

    def metrics(self, *, detailed: bool = False, reason: str = "stop") -> dict[str, Any]:
        return summarise(self.reports, self.driver.stages, detailed=detailed, reason=reason)


async def hire(state: State, kind: type[F], given: Mapping[str, Any]) -> Speaker[F]:
    driver: Driver = state.catalog.find(given.get("model"), "speech")
    task = driver.model.speech
    assert task is not None
    fields, ignored = parse(kind, given, task)
    if state.catalog.find(fields.model, "speech") is not driver:
        raise BadRequest("model", "must be given once, at the top level")
    if fields.task_type not in (None, task.variant or "CustomVoice"):
        raise BadRequest("task_type", f"this model does only {task.variant or 'CustomVoice'}, got {fields.task_type}")
    if fields.word_timestamps and driver.model.align is None:
        raise BadRequest("word_timestamps", state.catalog.missing["align"])
    voice, reference = await _find_voice(state, task, fields)
    params = SpeechParams(
        voice=voice,
        language=fields.language,
        instructions=fields.instructions,
        reference=reference,
        speed=fields.speed,
        seed=secrets.randbits(32) if fields.seed is None else fields.seed,
        max_tokens=fields.max_new_tokens,
        options=fields.extra_params,
    )
    if fields.ref_text and (reference is None or reference.wave is None):
        ignored.append("ref_text")
    align = driver.model.align if fields.word_timestamps else None
    request = SpeechRequest(task, params, rate=fields.sample_rate, align=align)
    request.check([])
    if fields.ref_audio:
        with driver.admitted(SpeechRequest):
            reference, _ = await read_reference(state, task, "ref_audio", fields.ref_audio, fields.ref_text, None)
        request = dataclasses.replace(request, params=dataclasses.replace(params, reference=reference))
        request.check([])
    return Speaker(driver, fields, request, ignored)


def blank_reference(
    task: SpeechTask, field: str, audio: Any, text: str | None, embedding: list[float] | None
) -> Reference:
    """What `read_reference` will give, with silence for the recording, so that it can be checked first."""
    if task.reference_rate is None:
        raise BadRequest(field if embedding is None else "speaker_embedding", "this model cannot clone a voice")
    if (audio is None) == (embedding is None):
        raise BadRequest(field, "give either this or speaker_embedding")
    if embedding is not None:
        return Reference(embedding=np.array(embedding, np.float32))
    return Reference(np.zeros(task.reference_rate, np.float32), text)


async def read_reference(
    state: State, task: SpeechTask, field: str, audio: Any, text: str | None, embedding: list[float] | None
) -> tuple[Reference, dict[str, Any]]:
    """A voice to clone from a recording in `field` or from an embedding, and what is known of its file."""
    reference, rate, uploads = (
        blank_reference(task, field, audio, text, embedding),
        task.reference_rate,
        Uploads(state.config, state.decode_budget, DEADLINE.get()),
    )
    if embedding is not None:
        return reference, {"file_size": 4 * len(embedding), "mime_type": "application/x-embedding"}
    assert rate is not None
    data = await uploads.fetch(audio, field)
    wave, media_type = await uploads.decode_sound(lambda: audio_files.decode(data, rate, field))
    return Reference(wave, text), {"file_size": len(data), "mime_type": media_type}


async def _find_voice(state: State, task: SpeechTask, fields: VoiceFields) -> tuple[str | None, Reference | None]:
    """A recording in the request wins over a name. It is not decoded yet."""
    if (audio := fields.ref_audio or None) is not None or fields.speaker_embedding:
        return None, blank_reference(task, "ref_audio", audio, fields.ref_text, fields.speaker_embedding)
    name = fields.voice.casefold()
    if has_voice(task, name):
        return voice_named(task, name), None
    if task.reference_rate and (
        stored := await asyncio.to_thread(state.voices.get, API_KEY.get(), name, task.reference_rate)
    ):
        return None, dataclasses.replace(stored, text=fields.ref_text or stored.text)
    some = ", ".join([*task.voices][:12]) or "none of its own"
    raise BadRequest("voice", f"there is no voice {fields.voice!r}; the model has {some} (see /v1/audio/voices)")


def words_of(output: Output, since_ms: int = 0) -> list[dict[str, Any]]:
    return [
        {"word": word, "start_ms": start - since_ms, "end_ms": end - since_ms}
        for word, start, end in output.data[Modality.TIMESTAMPS].tolist()
    ]
