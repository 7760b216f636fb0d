"""The flow of a speech session: it splits text that is still arriving into sentences, and has them spoken."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from stages.errors import BadRequest
from stages.outputs import Output
from stages.requests.speech import Sentence
from stages.tasks.speech_generation import Synthesizer

MAX_CHARACTERS = 32_768  # of an utterance that is spoken whole
SLICE = 512  # characters that are split into sentences before other requests get the event loop


class Utterance:
    """One turn of a session. It is admitted once, with its first sentence.

    The speech task runs only while there is something to say, so that waiting for text does not count as load.
    """

    def __init__(self, synthesizer: Synthesizer[Any], *, streamed: bool, clauses: bool) -> None:
        self.synthesizer = dataclasses.replace(synthesizer, context=synthesizer.context.renewed())
        self.streamed, self.splitter = streamed, synthesizer.splitter(clauses=clauses)
        self.text = ""  # all of it, if it is spoken whole
        self._passages = 0  # spoken so far; each passage's index is part of its seed

    async def speak_whole(self, pieces: AsyncIterator[str]) -> AsyncGenerator[Output, None]:
        """Waits for all of the text, and refuses all of it if any word cannot be said."""
        async for piece in pieces:
            self.text += piece
            if len(self.text) > MAX_CHARACTERS:
                raise BadRequest("text", f"may be at most {MAX_CHARACTERS} characters, unless split_granularity is set")
        sentences = []
        async for sentence in self._split(self.text, final=True):
            self.synthesizer.check([sentence])
            sentences.append(sentence)
        if sentences:
            async with contextlib.aclosing(self._speak(sentences)) as outputs:
                async for output in outputs:
                    yield output

    async def speak_each(
        self, pieces: AsyncIterator[str], report: Callable[[BadRequest], Awaitable[None]]
    ) -> AsyncGenerator[Output, None]:
        """Speaks each sentence once it is complete. What the voice cannot say is left out, and given to `report`."""
        queue, ended = asyncio.Queue[Sentence | None](2), False
        reader = asyncio.create_task(self._read(pieces, queue, report))

        async def ready(sentence: Sentence | None) -> AsyncIterator[Sentence]:
            """This sentence, and those after it that have already come."""
            nonlocal ended
            while sentence:
                yield sentence
                if queue.empty():
                    return
                sentence = queue.get_nowait()
            ended = True

        try:
            while not ended and (first := await queue.get()):
                async with contextlib.aclosing(self._speak(ready(first))) as outputs:
                    async for output in outputs:
                        yield output
            await reader
        finally:
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)

    async def _read(
        self,
        pieces: AsyncIterator[str],
        queue: asyncio.Queue[Sentence | None],
        report: Callable[[BadRequest], Awaitable[None]],
    ) -> None:
        """Ends the queue with None even if `pieces` fails, so that the sentences before the failure are spoken."""
        try:
            final = False
            while not final:
                final = (piece := await anext(pieces, None)) is None
                async for sentence in self._split(piece or "", final=final):
                    try:
                        self.synthesizer.check([sentence])
                    except BadRequest as error:
                        await report(error)
                    if kept := self.synthesizer.sayable(sentence):
                        await queue.put(kept)
        except Exception:
            await queue.put(None)
            raise
        await queue.put(None)

    async def _split(self, text: str, *, final: bool) -> AsyncIterator[Sentence]:
        for at in range(0, len(text), SLICE):
            for sentence in self.splitter.feed(text[at : at + SLICE]):
                yield sentence
            await asyncio.sleep(0)
        for sentence in self.splitter.finish() if final else ():
            yield sentence

    async def _speak(self, sentences: Sequence[Sentence] | AsyncIterable[Sentence]) -> AsyncGenerator[Output, None]:
        generation = self.synthesizer.generation(sentences, streamed=self.streamed, first_passage=self._passages)
        async with contextlib.aclosing(generation.events()) as events:
            async for event in events:
                if isinstance(output := event.item, Output):
                    self._passages += "ends_segment" in output.meta
                    yield output
