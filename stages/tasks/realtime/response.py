"""One response: it turns an answer's outputs into the items and events of OpenAI's protocol."""

import asyncio
import base64
import contextlib
import time
from typing import Any

from stages.errors import BadRequest
from stages.outputs import Modality, Output
from stages.requests.json_limits import from_json
from stages.tasks.realtime.answer import Answer
from stages.tasks.realtime.events import Events, Json, new_id
from stages.tasks.realtime.history import History
from stages.tasks.realtime.items import Content, Item
from stages.tasks.realtime.latency import Latency
from stages.tasks.realtime.spoken import SpokenText

DELTA_S = 0.5  # the most audio in one event


class Response:
    """It starts at once. `history` is None for a response that stays out of the conversation."""

    def __init__(
        self, answer: Answer, events: Events, history: History | None, metadata: Any, latency: Latency
    ) -> None:
        self.answer, self.events, self.history, self.metadata, self.latency = answer, events, history, metadata, latency
        self.id, self.status, self.settings = new_id("resp"), "in_progress", answer.settings
        self.message: Item | None = None
        self._output: list[Item] = []
        self._calls: dict[int, Item] = {}
        self._is_cut_off = False
        events.add("response.created", response=self._json())
        self.task = asyncio.create_task(self._run())

    @property
    def is_active(self) -> bool:
        return self.status == "in_progress"

    def cancel(self, reason: str) -> None:
        """Stops all of its stages. No event of the response follows its `response.done`."""
        if self.is_active:
            self.task.cancel()
            self._end("cancelled", reason=reason)

    async def _run(self) -> None:
        try:
            if failure := await self._transcription_failure():
                return self._end("failed", error=failure)
            async with contextlib.aclosing(self.answer.outputs()) as outputs:
                async for output in outputs:
                    self._add(output)
                    await self.events.sent()
        except Exception as error:
            return self._end("failed", error=self.events.describe(error))
        self._end("incomplete", reason="max_output_tokens") if self._is_cut_off else self._end("completed")

    async def _transcription_failure(self) -> Json | None:
        """Waits for the transcripts. If one is missing, the model would answer half a question or an earlier one.

        That fails one response in the conversation, and one out of it. A client that asks again knows what is missing.
        """
        if pending := [task for item in self.answer.items for task in item.transcribing if not task.done()]:
            await asyncio.wait(pending)
        failure = None
        for item in (item for item in self.answer.items if item.failure):
            if self.history is not None and not item.reported_in_conversation:
                item.reported_in_conversation, failure = True, item.failure
            elif self.history is None and not item.reported_out_of_band:
                item.reported_out_of_band, failure = True, item.failure
        return failure

    def _add(self, output: Output) -> None:
        if not self.is_active:
            return
        self._is_cut_off |= output.finish_reason == "length"
        if output.finish_reason == "abort":  # its output repeats what has been sent
            return self.cancel("client_cancelled")
        for piece in output.tool_calls:
            call = self._calls.setdefault(
                piece.index, Item("function_call", call_id=piece.id or "", name=piece.name or "")
            )
            call.arguments += piece.arguments
        if output.modality != Modality.TEXT:
            self._add_speech(output)
        elif not self.settings.speaks:
            self._add_text("response.output_text.delta", output.text)
        elif self.latency.first_audio_at is None:
            self.latency.text_deltas.append(output.text)

    def _add_text(self, kind: str, text: str) -> None:
        if text := text if self.message else text.lstrip():
            message = self.message or self._open_message()
            message.content[0].text += text
            self.events.add(kind, **self._place(message), content_index=0, delta=text)

    def _add_speech(self, output: Output) -> None:
        if "segment" not in output.meta:
            return
        message, audio_format = self.message or self._open_message(), self.settings.audio.output.format
        assert message.spoken
        message.spoken.add(output)
        self.latency.first_audio_at = message.spoken.began_at
        self._add_text("response.output_audio_transcript.delta", output.text)
        wave, size = output.data.get(Modality.AUDIO, ()), int(DELTA_S * audio_format.rate)
        for at in range(0, len(wave), size):
            delta = base64.b64encode(audio_format.encode(wave[at : at + size])).decode()
            self.events.add("response.output_audio.delta", **self._place(message), content_index=0, delta=delta)

    def _open_message(self) -> Item:
        self.message = message = Item("message", role="assistant", status="in_progress")
        self._open(message)
        message.content.append(Content("output_audio" if self.settings.speaks else "output_text"))
        message.spoken = SpokenText(self.answer.voice.fields.speed) if self.answer.voice else None
        self.events.add("response.content_part.added", **self._place(message), content_index=0, part=_part(message))
        return message

    def _close_message(self, message: Item) -> None:
        place, text = self._place(message) | {"content_index": 0}, message.content[0].text
        if message.spoken:
            self.events.add("response.output_audio.done", **place)
            self.events.add("response.output_audio_transcript.done", **place, transcript=text)
            if self.status != "completed":
                message.content[0].text = message.spoken.text_until(message.spoken.length_ms)
        else:
            self.events.add("response.output_text.done", **place, text=text)
        self.events.add("response.content_part.done", **place, part=_part(message))
        self._close(message, "completed" if self.status == "completed" else "incomplete")

    def _send_call(self, call: Item) -> None:
        """Clients run a call when they see its end, whatever its status. So only a whole one is sent."""
        try:
            from_json(arguments := call.arguments, "arguments")
        except BadRequest:
            return
        call.status, call.arguments = "in_progress", ""
        self._open(call)
        call.arguments, place = arguments, self._place(call) | {"call_id": call.call_id}
        self.events.add("response.function_call_arguments.delta", **place, delta=arguments)
        self.events.add("response.function_call_arguments.done", **place, name=call.name, arguments=arguments)
        self._close(call, "completed")

    def _open(self, item: Item) -> None:
        """The item follows what it answers, even if the client has added more since."""
        head = {"response_id": self.id, "output_index": len(self._output)}
        self.events.add("response.output_item.added", **head, item=item.json())
        if self.history:
            known = {*self.answer.items, *self._output}
            places = (at + 1 for at, each in enumerate(self.history.items) if each in known)
            self.history.add(item, max(places, default=None))
        self._output.append(item)

    def _close(self, item: Item, status: str) -> None:
        item.status, head = status, {"response_id": self.id, "output_index": self._output.index(item)}
        if self.history:
            self.history.finish(item)
        self.events.add("response.output_item.done", **head, item=item.json())

    def _end(self, status: str, **details: Any) -> None:
        if not self.is_active:
            return
        self.status = status
        if self.message:
            self._close_message(self.message)
        for call in self._calls.values() if status in ("completed", "incomplete") else ():
            self._send_call(call)
        ending = {"status_details": {"type": status, **details} if details else None, "usage": self.answer.usage()}
        self.events.add("response.done", response=self._json() | ending | {"metrics": self._metrics()})

    def _metrics(self) -> Json:
        text, voice = self.answer.generation, self.answer.voice
        metrics = {"total_ms": round(1000 * (time.time() - self.latency.began_at), 1)}
        metrics |= {"dropped_items": sum(item.is_dropped for item in self.answer.items)}
        if text is None or voice is None:
            return metrics
        written = [each for each in text.reports if each.stage in text.context.stage_names]
        said = [each for each in text.reports if each.stage not in text.context.stage_names]
        return metrics | self.latency.summary(written, said, voice.splitter(report=lambda _: None))

    def _place(self, item: Item) -> Json:
        return {"response_id": self.id, "item_id": item.id, "output_index": self._output.index(item)}

    def _json(self) -> Json:
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": self.status,
            "status_details": None,
            "output": [item.json() for item in self._output],
            "conversation_id": self.history.id if self.history else None,
            "output_modalities": ["audio" if self.settings.speaks else "text"],
            "max_output_tokens": self.settings.max_output_tokens,
            "audio": {"output": self.settings.audio.output.model_dump(include={"format", "voice"})},
            "usage": None,
            "metadata": self.metadata,
        }


def _part(message: Item) -> Json:
    text = message.content[0].text
    return {"type": "audio", "transcript": text} if message.spoken else {"type": "text", "text": text}
