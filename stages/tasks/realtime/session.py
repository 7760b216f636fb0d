"""A session: it joins the user's turns, the history and the responses. Each public method is one client event.

microphone --> InputBuffer --turns--> Transcriber --> History --> Answer --> Response --> events
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.errors import BadRequest
from stages.requests.context import RequestContext
from stages.requests.fields import without_nulls
from stages.requests.speech import Samples
from stages.speech.vad import RATE
from stages.tasks.realtime.answer import Answer
from stages.tasks.realtime.configure import check_settings, response_settings
from stages.tasks.realtime.events import Events, SessionError, new_id
from stages.tasks.realtime.formats import to_wave
from stages.tasks.realtime.history import History, unanswered
from stages.tasks.realtime.items import Content, Item, read_item
from stages.tasks.realtime.latency import Latency
from stages.tasks.realtime.response import Response
from stages.tasks.realtime.settings import ResponseOptions, Settings, TurnDetection, checked
from stages.tasks.realtime.transcriber import Transcriber
from stages.tasks.realtime.turns import InputBuffer, SpeechStarted

MAX_SESSION_S = 4 * 3600
MAX_RESPONSES = 8  # at once, of which one may be in the conversation
INLINE_S = 0.5  # longer audio goes through the voice detector off the event loop


@dataclass(frozen=True)
class Turn:
    item: Item
    context: RequestContext  # its transcription and its response are one request
    ended_at: float


class Session:
    """Only a turn or a response is a request, so an idle session holds no slot."""

    def __init__(self, context: RequestContext, events: Events, settings: Settings) -> None:
        self.context, self.events, self.settings = context, events, settings
        self.id, self.expires_at = new_id("sess"), int(time.time()) + MAX_SESSION_S
        self.history, self.buffer = History(events), InputBuffer()
        self.transcriber = Transcriber(events, self._respond_if_due)
        self.changed = asyncio.Event()  # set whenever `is_busy` or `nbytes` may have changed
        # Those whose tasks have not ended, and the size of what each was given.
        self._responses: dict[Response, int] = {}
        self._latest: Response | None = None  # in the conversation
        self._next_item_id = new_id("item")
        self._unanswered: list[Item] = []  # the detected turns that are to get a response
        self._last_turn: Turn | None = None  # until a response has begun
        self._settings_size = 0

    @property
    def is_busy(self) -> bool:
        has_turn = self.buffer.speaking if self._detection else self.buffer.nbytes
        return bool(has_turn or self.transcriber.pending or self._responses)

    @property
    def nbytes(self) -> int:
        """Roughly, the memory that the client has made it hold."""
        conversation = self.history.nbytes + self._settings_size + sum(self._responses.values())
        return self.buffer.nbytes + self.transcriber.nbytes + conversation

    async def open(self) -> None:
        await check_settings(self.settings, self.context.renewed())
        self.events.add("session.created", session=self._json())

    async def close(self) -> None:
        self._unanswered = []
        for task in (tasks := [*self.transcriber.pending, *(each.task for each in self._responses)]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def update(self, session: Mapping[str, Any]) -> None:
        """If any setting is refused, none changes."""
        settings, ignored = self.settings.updated(session, "session")
        await check_settings(settings, self.context.renewed())
        self.settings, self._settings_size = settings, len(repr(settings))
        self.events.add("session.updated", session=self._json(), ignored_fields=ignored[:100])

    async def append_audio(self, audio: bytes) -> None:
        self.context.bind("transcription")
        audio_format, detection = self.settings.audio.input.format, self._detection
        seconds = len(audio) / audio_format.sample_bytes / audio_format.rate
        self.transcriber.check_room(self.buffer.nbytes / 2 / RATE + seconds, "audio")
        if seconds <= INLINE_S:
            changes = self.buffer.append(audio, audio_format, detection)
        else:
            changes = await asyncio.to_thread(self.buffer.append, audio, audio_format, detection)
        for change in changes:
            head = {"item_id": self._next_item_id}
            if isinstance(change, SpeechStarted):
                self.events.add("input_audio_buffer.speech_started", audio_start_ms=change.start_ms, **head)
                self._interrupt()
            else:
                self.events.add("input_audio_buffer.speech_stopped", audio_end_ms=change.end_ms, **head)
                item = self._commit(change.pcm)
                self._unanswered += [item] if detection and detection.create_response else []

    def commit_audio(self) -> None:
        if not (pcm := self._take_audio()):
            raise SessionError(None, "the input audio buffer is empty", "input_audio_buffer_commit_empty")
        self._commit(pcm)

    def clear_audio(self) -> None:
        self._take_audio()
        self._next_item_id = new_id("item")
        self.events.add("input_audio_buffer.cleared")
        self._respond_if_due()

    def create_item(self, item: Mapping[str, Any], previous_item_id: str | None) -> None:
        new, audio = read_item(item, "item", self.settings.audio.input.format)
        if audio:
            self.context.bind("transcription")
            self.transcriber.check_room(sum(max(len(each.wave) / each.rate, 1) for each in audio.values()), "item")
        self.history.add(new, self.history.check_new(new, previous_item_id))
        self.history.finish(new)
        for index, samples in audio.items():
            self.transcriber.start(self.context.renewed(), new, index, samples, self.settings)

    def retrieve_item(self, item_id: str) -> None:
        item = self.history.find(item_id, code="item_retrieve_invalid_item_id")
        self.events.add("conversation.item.retrieved", item=item.json())

    def delete_item(self, item_id: str) -> None:
        item = self.history.find(item_id, code="item_delete_invalid_item_id")
        self._cancel_writer_of(item)
        for task in item.transcribing:
            task.cancel()
        self._unanswered = [each for each in self._unanswered if each is not item]
        self.history.delete(item)

    def truncate_item(self, item_id: str, audio_end_ms: int) -> None:
        item = self.history.find(item_id, code="item_truncate_invalid_item_id")
        if item.spoken:
            self._cancel_writer_of(item)
        self.history.truncate(item, audio_end_ms)

    def create_response(self, response: Mapping[str, Any]) -> None:
        response = without_nulls(response, "response")
        options = checked(ResponseOptions, response, "response")
        settings, in_conversation = response_settings(self.settings, response), options.conversation == "auto"
        if in_conversation and self._latest and self._latest.is_active:
            cause = f"the response {self._latest.id} is in progress; cancel it, or wait for its response.done"
            raise SessionError(None, cause, "conversation_already_has_active_response")
        if not in_conversation and sum(each.is_active for each in self._responses) >= MAX_RESPONSES:
            raise BadRequest("response", f"a session may have {MAX_RESPONSES} responses in progress")
        items = list(self.history.items)
        if options.input is not None:
            items = self.history.read_input(options.input, settings.audio.input.format)
        context, latency, turn = self.context.renewed(), Latency(time.time()), self._last_turn
        if in_conversation:
            if turn and items[-1:] == [turn.item]:
                context, latency = turn.context, Latency(turn.ended_at, turn.item.reports)
            self._unanswered, self._last_turn = [], None
        answer, history = Answer(context, settings, items), self.history if in_conversation else None
        started = Response(answer, self.events, history, options.metadata, latency)
        self._responses[started] = len(repr(response))
        self._latest = started if in_conversation else self._latest
        started.task.add_done_callback(lambda _: self._response_ended(started))

    def cancel_response(self, response_id: str | None) -> None:
        wanted = response_id or (self._latest and self._latest.id)
        if not (response := next((each for each in self._responses if each.id == wanted and each.is_active), None)):
            cause = "Cancellation failed: no such response is in progress"  # LiveKit knows it by its first two words
            raise SessionError(None, cause, "response_cancel_not_active")
        response.cancel("client_cancelled")

    @property
    def _detection(self) -> TurnDetection | None:
        return self.settings.audio.input.turn_detection

    def _take_audio(self) -> bytes:
        if self.buffer.speaking:
            head = {"item_id": self._next_item_id}
            self.events.add("input_audio_buffer.speech_stopped", audio_end_ms=self.buffer.end_ms, **head)
        return self.buffer.take()

    def _commit(self, pcm: bytes) -> Item:
        item = Item("message", self._next_item_id, role="user", content=[Content("input_audio")])
        self._last_turn = turn = Turn(item, self.context.renewed(), time.time())
        self._next_item_id = new_id("item")
        previous = self.history.items[-1].id if self.history.items else None
        self.events.add("input_audio_buffer.committed", previous_item_id=previous, item_id=item.id)
        self.history.add(item)
        self.history.finish(item)
        self.transcriber.start(turn.context, item, 0, Samples(to_wave(np.frombuffer(pcm, "<i2")), RATE), self.settings)
        return item

    def _interrupt(self) -> None:
        """The user has begun to speak. The history keeps what a client that plays audio as it comes has played."""
        if not (self._detection and self._detection.interrupt_response and (response := self._latest)):
            return
        was_active, message = response.is_active, response.message
        response.cancel("turn_detected")
        if message and (spoken := message.spoken) and message in self.history.items and not message.is_truncated:
            # A program that sends recordings at its own pace does not listen in real time, and has the whole answer.
            is_listening = self.buffer.live_since < (spoken.began_at or 0) - 1
            if was_active or (is_listening and spoken.unplayed_ms):
                self.history.truncate(message, max(round(spoken.length_ms - spoken.unplayed_ms), 0))
        if was_active and self._detection.create_response and not (message and message.text):
            self._unanswered += unanswered(response.answer.items)  # so that a cough does not lose a question

    def _respond_if_due(self) -> None:
        """Detected turns get one response, once the user is silent and all have a transcript. Noise gets none."""
        self.changed.set()
        is_responding = self._latest and self._latest.is_active
        if self.buffer.speaking or self.transcriber.pending or is_responding:
            return
        is_asked = any(item.text or item.output or item.failure for item in self._unanswered)
        if is_asked and self.settings.type == "realtime":
            self.create_response({})
        self._unanswered = []

    def _response_ended(self, response: Response) -> None:
        del self._responses[response]
        self._respond_if_due()

    def _cancel_writer_of(self, item: Item) -> None:
        if self._latest and self._latest.message is item:
            self._latest.cancel("client_cancelled")

    def _json(self) -> dict[str, Any]:
        kind = "realtime.session" if self.settings.type == "realtime" else "realtime.transcription_session"
        return {"id": self.id, "object": kind, "expires_at": self.expires_at, **self.settings.shown()}
