"""Transcribes a session's turns, one at a time and in order."""

import asyncio
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from stages.outputs import Output, logprob_entry
from stages.requests.context import RequestContext
from stages.requests.speech import Samples
from stages.speech.vad import RATE
from stages.tasks.realtime.events import Events, Json, SessionError
from stages.tasks.realtime.items import Item
from stages.tasks.realtime.settings import Settings, Transcription
from stages.tasks.transcription import TranscriptionGeneration
from stages.text.generation import renamed_fields

MAX_BUFFERED_S = 900  # of a session's audio that has yet to be transcribed
NO_AUDIO = Samples(np.empty(0, np.float32), RATE)


class Transcriber:
    """`on_done` is called whenever a transcription has ended."""

    def __init__(self, events: Events, on_done: Callable[[], None]) -> None:
        self.events, self.on_done = events, on_done
        self.pending: dict[asyncio.Task[None], Samples] = {}
        self.waiting_s, self.nbytes = 0.0, 0
        self._in_order = asyncio.Lock()

    def check_room(self, seconds: float, field: str) -> None:
        if self.waiting_s + seconds > MAX_BUFFERED_S:
            cause = f"at most {MAX_BUFFERED_S // 60} minutes of audio may wait to be transcribed, so this was not added"
            raise SessionError(field, cause, "input_audio_buffer_full")

    def start(self, context: RequestContext, item: Item, index: int, audio: Samples, settings: Settings) -> None:
        """Fills in the transcript at that place in the item's content."""
        task = asyncio.create_task(self._transcribe(context, item, index, audio, settings))
        self.pending[task] = audio
        self._count(audio, 1)
        item.transcribing.append(task)
        task.add_done_callback(functools.partial(self._done, item))

    async def _transcribe(
        self, context: RequestContext, item: Item, index: int, audio: Samples, settings: Settings
    ) -> None:
        def send(kind: str, **fields: Any) -> None:
            if settings.audio.input.transcription or kind == "failed":
                place = {"item_id": item.id, "content_index": index}
                self.events.add(f"conversation.item.input_audio_transcription.{kind}", **place, **fields)

        def scores(rows: list[Json]) -> Json:
            return {"logprobs": rows} if settings.include else {}

        text, logprobs = "", list[Json]()
        try:
            async with self._in_order:
                run = await resolve_transcription(context, settings, audio)
                async with contextlib.aclosing(run.events()) as events:
                    async for output in (each.item async for each in events if isinstance(each.item, Output)):
                        if delta := output.text if text else output.text.lstrip():
                            rows = [logprob_entry(each.token, each.logprob) for each in output.logprobs]
                            text, logprobs = text + delta, logprobs + rows
                            send("delta", delta=delta, **scores(rows))
        except Exception as error:
            item.failure = self.events.describe(error)
            return send("failed", error=item.failure)
        item.content[index].text = text
        item.reports += run.reports
        send("completed", transcript=text, usage={"type": "duration", "seconds": run.duration_s}, **scores(logprobs))

    def _done(self, item: Item, task: asyncio.Task[None]) -> None:
        self._count(self.pending.pop(task), -1)
        item.transcribing.remove(task)
        self.on_done()

    def _count(self, audio: Samples, sign: int) -> None:
        """A turn counts for at least a second, which bounds their number."""
        self.waiting_s += sign * max(len(audio.wave) / audio.rate, 1)
        self.nbytes += sign * audio.wave.nbytes


async def resolve_transcription(
    context: RequestContext, settings: Settings, audio: Samples = NO_AUDIO
) -> TranscriptionGeneration:
    fields = (settings.audio.input.transcription or Transcription()).model_dump(exclude_defaults=True)
    fields |= {"file": audio, "include": ["logprobs"] if settings.include else []}
    with renamed_fields({name: f"audio.input.transcription.{name}" for name in Transcription.model_fields}):
        generation: TranscriptionGeneration = await context.resolve("transcription", fields)
    return generation
