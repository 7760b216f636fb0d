"""`/v1/audio/speech/stream`: speech for text that is still arriving, in vLLM-Omni's WebSocket messages."""

import asyncio
import base64
import contextlib
import json
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from graph.api import sound
from graph.api.body import without_nulls
from graph.api.errors import explain
from graph.api.json_limits import from_json
from graph.api.listener import paced
from graph.api.speaker import Speaker, hire, words_of
from graph.api.speech_fields import VoiceFields
from stages.errors import BadRequest
from stages.outputs import Modality, Output, View
from stages.speech.messages import Sentence

IDLE_S = 300
MAX_HELD = 32_768  # characters of an utterance that is not split
MAX_WAITING = 16 * 2**20  # bytes of messages that have come and not had their turn
router = APIRouter()


class SessionFields(VoiceFields):
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] = "none"


class Closed(Exception):
    """The session is over. An argument is the error to send first."""


@router.websocket("/v1/audio/speech/stream")
async def stream(socket: WebSocket) -> None:
    await socket.accept()
    session = Session(socket)
    tasks = [asyncio.create_task(session.listen()), asyncio.create_task(session.serve())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        endings = await asyncio.gather(*tasks, return_exceptions=True)
    with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # the client may have gone
        for ending in endings:
            if isinstance(ending, Closed) and ending.args:
                await session.refuse(*ending.args)
            elif isinstance(ending, Exception) and not isinstance(ending, Closed | WebSocketDisconnect):
                await session.refuse(ending)
        await socket.close()


class Session:
    def __init__(self, socket: WebSocket) -> None:
        self.socket, self._send = socket, paced(socket.scope, socket.send)
        self.inbox, self.waiting = asyncio.Queue[str | bytes](), 0
        self.utterances = 0

    async def listen(self) -> None:
        """Reads on while the stages work, so that a client that leaves stops them."""
        while (message := await self.socket.receive())["type"] == "websocket.receive":
            self.inbox.put_nowait(raw := message.get("text") or message.get("bytes") or "")
            self.waiting += len(raw) + 64
            if self.waiting > MAX_WAITING:
                raise Closed(BadRequest("text", f"at most {MAX_WAITING >> 20} MiB of messages may wait to be spoken"))

    async def serve(self) -> None:
        speaker: Speaker[SessionFields] | None = None
        while True:
            try:
                message = await self.next()
                if message["type"] == "session.config":
                    given = {name: value for name, value in message.items() if name != "type"}
                    speaker = await hire(self.socket.app.state, SessionFields, given)
                elif speaker is None:
                    raise BadRequest("type", "the first message must be session.config")
                else:
                    await Utterance(self, speaker, message).run()
                    self.utterances += 1
            except BadRequest as error:
                if speaker is None:
                    raise Closed(error) from None
                await self.refuse(error)

    async def next(self) -> dict[str, Any]:
        try:
            async with asyncio.timeout(IDLE_S):
                raw = await self.inbox.get()
        except TimeoutError:
            raise Closed(BadRequest(None, f"no message came for {IDLE_S} seconds")) from None
        self.waiting -= len(raw) + 64
        message = without_nulls(from_json(raw, "message"), "message")
        if (kind := message.get("type")) == "session.close":
            raise Closed
        if kind not in ("session.config", "input.text", "input.done"):
            raise BadRequest("type", "must be session.config, input.text, input.done or session.close")
        text = message.setdefault("text", "") if kind == "input.text" else ""
        if not isinstance(text, str) or len(text) > MAX_HELD or text != text.encode(errors="ignore").decode():
            raise BadRequest("text", f"must be a string of valid Unicode, with at most {MAX_HELD} characters")
        return message

    async def send(self, payload: dict[str, Any] | bytes) -> None:
        body = {"bytes": payload} if isinstance(payload, bytes) else {"text": json.dumps(payload)}
        await self._send({"type": "websocket.send", **body})

    async def refuse(self, error: Exception, **more: Any) -> None:
        await self.send({**explain(error)[1]["error"], "type": "error", **more})


class Utterance:
    """The text up to an `input.done`. It goes out in units: each sentence, or else all of it."""

    def __init__(self, session: Session, speaker: Speaker[SessionFields], first: dict[str, Any]) -> None:
        self.session, self.speaker, self.fields = session, speaker, speaker.fields
        self.pieces = Pieces(session, first)
        self.splitter = speaker.request.splitter(clauses=self.fields.split_granularity == "clause")
        self.units = 0
        self.unit: Unit | None = None

    async def run(self) -> None:
        try:
            if self.fields.split_granularity != "none":
                await self._say(self._sentences(), None)
            elif sentences := self.splitter.feed(text := await self._whole()) + self.splitter.finish():
                self.speaker.request.check(sentences)
                await self._say(sentences, text.strip())
        except (Closed, WebSocketDisconnect):
            raise
        except Exception as error:
            partial = {"partial_audio": True, "action": "discard"} if self.unit and self.unit.bytes else {}
            await self.session.refuse(error, **partial)
            if self.unit:
                await self.unit.done(error=True)
            async for _ in self.pieces:  # or the rest would be taken for a new utterance
                pass
        done = {"type": "session.done", "utterance_index": self.session.utterances, "total_sentences": self.units}
        await self.session.send(done | {"seed": self.speaker.request.voicing.seed})

    async def _say(self, sentences: Sequence[Sentence] | AsyncIterable[Sentence], whole: str | None) -> None:
        async with contextlib.aclosing(self.speaker.outputs(sentences, View.DELTA)) as outputs:
            async for output in outputs:
                if self.unit is None and "segment" in output.meta:
                    self.unit = Unit(self.session, self.fields, self.units, output.meta["start_ms"])
                    self.units += 1
                    await self.unit.start(whole or output.meta["text"])
                if self.unit is None:
                    continue
                await self.unit.add(output)
                if output.finish_reason or (whole is None and output.meta.get("ends_segment")):
                    await self.unit.finish()
                    self.unit = None

    async def _whole(self) -> str:
        text = ""
        async for piece in self.pieces:
            if len(text := text + piece) > MAX_HELD:
                raise BadRequest("text", f"may be at most {MAX_HELD} characters, unless split_granularity is set")
        return text

    async def _sentences(self) -> AsyncIterator[Sentence]:
        done = False
        while not done:
            done = (piece := await anext(self.pieces, None)) is None
            for sentence in self.splitter.finish() if piece is None else self.splitter.feed(piece):
                try:
                    self.speaker.request.check([sentence])
                except BadRequest as error:
                    await self.session.refuse(error)
                else:
                    yield sentence


class Pieces(AsyncIterator[str]):
    """An utterance's texts. Unlike a generator, it goes on after the task that was reading it is cancelled."""

    def __init__(self, session: Session, first: dict[str, Any]) -> None:
        self.session = session
        self.message: dict[str, Any] | None = first

    async def __anext__(self) -> str:
        while True:
            try:
                self.message = self.message or await self.session.next()
                if self.message["type"] == "input.done":
                    raise StopAsyncIteration
                message, self.message = self.message, None
                if message["type"] == "input.text":
                    return str(message["text"])
                raise BadRequest("type", "session.config must wait until input.done has ended the utterance")
            except BadRequest as error:
                await self.session.refuse(error)


class Unit:
    """What lies between an `audio.start` and its `audio.done`: one file, with times counted from its start."""

    def __init__(self, session: Session, fields: SessionFields, index: int, start_ms: int) -> None:
        self.session, self.fields, self.start_ms = session, fields, start_ms
        self.head = {"utterance_index": session.utterances, "sentence_index": index}
        self.encoder = sound.Encoder(fields.response_format, fields.sample_rate) if fields.stream_audio else None
        self.held = [np.empty(0, np.float32)]
        self.words: list[dict[str, Any]] = []
        self.bytes = self.chunks = self.samples = self.sent_ms = 0
        self.truncated = False

    async def start(self, text: str) -> None:
        about = {"format": self.fields.response_format, "sample_rate": self.fields.sample_rate}
        more = {"word_timestamps": True} if self.fields.word_timestamps else {}
        await self.session.send({"type": "audio.start", **self.head, "sentence_text": text, **about, **more})

    async def add(self, output: Output) -> None:
        self.truncated |= output.meta.get("truncated", False)
        if output.modality == Modality.TIMESTAMPS:
            self.words += words_of(output, self.start_ms)
            return
        self.samples += len(wave := output.data[Modality.AUDIO])
        if self.encoder:
            await self._audio(await asyncio.to_thread(self.encoder.add, wave))
        else:
            self.held.append(wave)

    async def finish(self) -> None:
        if self.encoder:
            await self._audio(self.encoder.finish())
        else:
            whole = np.concatenate(self.held), self.fields.response_format, self.fields.sample_rate
            await self._audio(await asyncio.to_thread(sound.encode, *whole))
        if self.fields.word_timestamps:
            self.sent_ms = 0
            await self._chunk(b"", self.words)
        await self.done(error=False)

    async def done(self, *, error: bool) -> None:
        ending = {"total_bytes": self.bytes, "error": error, "truncated": self.truncated}
        await self.session.send({"type": "audio.done", **self.head, **ending})

    async def _audio(self, piece: bytes) -> None:
        self.bytes += len(piece)
        if piece:
            await (self._chunk(piece, None) if self.fields.word_timestamps else self.session.send(piece))

    async def _chunk(self, piece: bytes, words: list[dict[str, Any]] | None) -> None:
        began, self.sent_ms = self.sent_ms, round(1000 * self.samples / self.fields.sample_rate)
        place = {"chunk_id": self.chunks, "chunk_start_ms": began, "chunk_end_ms": self.sent_ms}
        audio = {"sample_rate": self.fields.sample_rate, "audio_b64": base64.b64encode(piece).decode()}
        self.chunks += 1
        await self.session.send({"type": "audio.chunk", **self.head, **place, **audio, "timestamps": words})
