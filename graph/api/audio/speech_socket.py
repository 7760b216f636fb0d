"""`/v1/audio/speech/stream`: speech for text that is still arriving, in vLLM-Omni's WebSocket messages."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import Any, Literal

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from graph.api.audio.generation import Speaker, hire
from graph.api.audio.protocol import VoiceFields
from graph.api.audio.socket_audio import Unit
from graph.api.audio.socket_connection import Closed, Connection
from stages.errors import BadRequest, Overloaded
from stages.outputs import OutputKind
from stages.requests.speech import Sentence

MAX_HELD = 32_768  # characters of an utterance that is not split
SLICE = 512  # characters that are split into sentences between two turns of the event loop
router = APIRouter()


class SessionFields(VoiceFields):
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] = "none"


@router.websocket("/v1/audio/speech/stream")
async def stream(socket: WebSocket) -> None:
    await socket.accept()
    connection = Connection(socket, socket.app.state.sockets)
    listening, serving = asyncio.create_task(connection.listen()), asyncio.create_task(Session(connection).serve())
    try:
        endings: list[asyncio.Future[Any]] = [connection.ended, serving, listening]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        first = next(ending for ending in endings if ending.done())
        cause = first.exception() or first.result()
        serving.cancel()
        await asyncio.gather(serving, return_exceptions=True)
        if isinstance(cause, Closed):
            await connection.close(cause.args[0] if cause.args else None)
        elif isinstance(cause, Exception) and not isinstance(cause, WebSocketDisconnect):
            await connection.close(cause)
    finally:
        connection.connections.remove(connection)
        listening.cancel()
        serving.cancel()
        await asyncio.gather(listening, serving, return_exceptions=True)


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection, self.state = connection, connection.socket.app.state
        self.utterances = 0

    async def serve(self) -> None:
        speaker: Speaker[SessionFields] | None = None
        while True:
            try:
                with self.state.drain.idle():
                    message = await self.next()
                if message["type"] == "session.config":
                    speaker = await self._configure(message)
                elif speaker is None:
                    raise BadRequest("type", "the first message must be session.config")
                else:
                    await Utterance(self, speaker, message).run()
                    self.utterances += 1
            except (BadRequest, Overloaded) as error:
                if speaker is None:
                    raise Closed(error) from None
                await self.connection.refuse(error)

    async def next(self) -> dict[str, Any]:
        message = await self.connection.receive()
        if (kind := message.get("type")) == "session.close":
            raise Closed
        if kind not in ("session.config", "input.text", "input.done"):
            raise BadRequest("type", "must be session.config, input.text, input.done or session.close")
        if kind == "session.config":
            return message
        text = message.get("text", "") if kind == "input.text" else ""
        if not isinstance(text, str) or len(text) > MAX_HELD or text != text.encode(errors="ignore").decode():
            raise BadRequest("text", f"must be a string of valid Unicode, with at most {MAX_HELD} characters")
        return {"type": kind, "text": text}

    async def _configure(self, message: dict[str, Any]) -> Speaker[SessionFields]:
        del message["type"]
        speaker = await hire(self.state, SessionFields, message)
        reference = speaker.request.params.reference
        recording = reference.wave.nbytes if reference and reference.wave is not None else 0
        self.connection.keep(self.connection.last_size + recording)
        return speaker


class Utterance:
    """The text up to an `input.done`. It goes out in units: each sentence, or else all of it.

    The driver runs only while there is something to say, so that a wait for text does not count as load.
    """

    def __init__(self, session: Session, speaker: Speaker[SessionFields], first: dict[str, Any]) -> None:
        self.session, self.connection, self.speaker, self.fields = session, session.connection, speaker, speaker.fields
        self.pieces = self._pieces(first)
        self.splitter = speaker.request.splitter(clauses=self.fields.split_granularity == "clause")
        self.units = 0
        self.unit: Unit | None = None

    async def run(self) -> None:
        await (self._say_whole() if self.fields.split_granularity == "none" else self._say_each())
        done = {"type": "session.done", "utterance_index": self.session.utterances, "total_sentences": self.units}
        await self.connection.send(done | {"seed": self.speaker.request.params.seed})

    async def _pieces(self, message: dict[str, Any] | None) -> AsyncIterator[str]:
        while True:
            try:
                message = message or await self.session.next()
                if message["type"] == "input.done":
                    return
                if message["type"] != "input.text":
                    raise BadRequest("type", "session.config must wait until input.done has ended the utterance")
                yield message["text"]
            except BadRequest as error:
                await self.connection.refuse(error)
            message = None

    async def _split(self, text: str, *, final: bool) -> AsyncIterator[Sentence]:
        for at in range(0, len(text), SLICE):
            for sentence in self.splitter.feed(text[at : at + SLICE]):
                yield sentence
            await asyncio.sleep(0)
        for sentence in self.splitter.finish() if final else ():
            yield sentence

    async def _say_whole(self) -> None:
        async with self._reporting():
            text, sentences = "", []
            async for piece in self.pieces:
                if len(text := text + piece) > MAX_HELD:
                    raise BadRequest("text", f"may be at most {MAX_HELD} characters, unless split_granularity is set")
            async for sentence in self._split(text, final=True):
                self.speaker.request.check([sentence])
                sentences.append(sentence)
            if sentences:
                await self._say(sentences, text.strip())
        async for _ in self.pieces:  # after a failure, or the rest would be taken for a new utterance
            pass

    async def _say_each(self) -> None:
        queue = asyncio.Queue[Sentence | None](2)
        reader, ended, dropping = asyncio.create_task(self._read(queue)), False, False

        async def at_hand(sentence: Sentence | None) -> AsyncIterator[Sentence]:
            """This sentence, and those after it that need no wait."""
            nonlocal ended
            while sentence:
                yield sentence
                if queue.empty() or dropping:
                    return
                sentence = queue.get_nowait()
            ended = True

        try:
            async with self._reporting():
                while not ended:
                    if first := await queue.get():
                        await self._say(at_hand(first), None)
                    else:
                        ended = True
            dropping = True  # after a failure, the rest of the utterance
            while not ended:
                ended = await queue.get() is None
            await reader
        finally:
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)

    async def _read(self, queue: asyncio.Queue[Sentence | None]) -> None:
        """Ends the queue with None, also when the session closes, so that the sentences before that are said."""
        try:
            final = False
            while not final:
                final = (piece := await anext(self.pieces, None)) is None
                async for sentence in self._split(piece or "", final=final):
                    try:
                        self.speaker.request.check([sentence])
                    except BadRequest as error:
                        await self.connection.refuse(error)
                    if kept := self.speaker.request.sayable(sentence):
                        await queue.put(kept)
        except Exception:
            await queue.put(None)
            raise
        await queue.put(None)

    async def _say(self, sentences: Sequence[Sentence] | AsyncIterable[Sentence], whole: str | None) -> None:
        """An utterance is admitted once, with its first sentence."""
        streamed, request = (
            self.fields.stream_audio,
            dataclasses.replace(self.speaker.request, first_passage=self.units),
        )
        speaker = dataclasses.replace(self.speaker, request=request)
        run = speaker.outputs(sentences, OutputKind.DELTA, streamed=streamed, admit=not self.units)
        async with contextlib.aclosing(run) as outputs:
            async for output in outputs:
                if self.unit is None and "segment" in output.meta:
                    head = {"utterance_index": self.session.utterances, "sentence_index": self.units}
                    self.unit = Unit(self.connection, self.fields, head, output.meta["start_ms"], streamed=streamed)
                    self.units += 1
                    await self.unit.start(whole or output.meta["text"])
                if self.unit is None:
                    continue
                await self.unit.add(output)
                if output.finish_reason or (whole is None and output.meta.get("ends_segment")):
                    await self.unit.finish()
                    self.unit.close()
                    self.unit = None

    @contextlib.asynccontextmanager
    async def _reporting(self) -> AsyncIterator[None]:
        """A failure inside is sent to the client, and the session goes on."""
        try:
            yield
        except (Closed, WebSocketDisconnect):
            raise
        except Exception as error:
            partial = {"partial_audio": True, "action": "discard"} if self.unit and self.unit.bytes else {}
            await self.connection.refuse(error, **partial)
            if self.unit:
                await self.unit.done(error=True)
        finally:
            if self.unit:
                self.unit.close()
