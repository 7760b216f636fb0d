"""`input_audio` parts of a chat: a recogniser beside the chat model turns each into text before the model reads it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any

from stages.errors import BadRequest
from stages.requests.context import Flow, RequestContext
from stages.streams import closing, merge

MAX_RECORDINGS, MAX_SECONDS = 256, 3600  # in one conversation
AT_ONCE = 16


class SpeechInput:
    """The recordings of one request. Each one's text is empty until the request runs."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts, self.texts = parts, [""] * len(parts)
        self._waiting: list[tuple[int, Any]] = []  # each recording's index and generation
        self._lock = asyncio.Lock()

    async def resolve(self, context: RequestContext) -> None:
        """Checks every recording, with no model work."""
        if why := context.missing.get("transcription"):
            raise BadRequest("messages", f"an input_audio part cannot be read: {why}")
        if len(self.parts) > MAX_RECORDINGS:
            raise BadRequest("messages", f"may have at most {MAX_RECORDINGS} input_audio parts, got {len(self.parts)}")
        for index, part in enumerate(self.parts):
            with _errors_on_messages_field():
                self._waiting.append((index, await context.resolve("transcription", _fields(part))))
            if sum(generation.duration_s for _, generation in self._waiting) > MAX_SECONDS:
                raise BadRequest("messages", f"the input_audio parts may last {MAX_SECONDS // 60} minutes in all")

    def before(self, flow: Flow, with_texts: Callable[[Any], Any]) -> Flow:
        """The flow, run on `with_texts(request)` once the recordings are transcribed. All samples share that work."""

        async def transcribed_first(request: Any, stages: Any) -> AsyncIterator[Any]:
            async with self._lock:
                while batch := self._waiting[:AT_ONCE]:
                    async with contextlib.aclosing(merge(*(self._transcribe(*each) for each in batch))) as done:
                        async for _ in done:
                            pass
                    del self._waiting[:AT_ONCE]
            if "" in self.texts:  # the model would answer a message that says nothing
                number = f"{self.texts.index('') + 1} of {len(self.texts)}"
                raise BadRequest("messages", f"input_audio: no speech was heard in recording {number}")
            async with closing(flow(with_texts(request), stages)) as outputs:
                async for output in outputs:
                    yield output

        return transcribed_first

    async def _transcribe(self, index: int, generation: Any) -> AsyncIterator[None]:
        self.texts[index] = (await generation.reply())["text"]
        yield None


def _fields(part: Any) -> dict[str, Any]:
    """A file's own header tells its format, so the part's `format` matters only if it says that there is none."""
    part = part if isinstance(part, Mapping) else {"data": part}
    if (file := part.get("data", part.get("url"))) is None:
        raise BadRequest("file", "needs data, which is a recording in base64")
    if str(part.get("format")).startswith(("pcm", "g711")):
        raise BadRequest("format", "raw samples state no sample rate, so send them as a WAV file")
    return {"file": file, "language": part.get("language")}


@contextlib.contextmanager
def _errors_on_messages_field() -> Iterator[None]:
    try:
        yield
    except BadRequest as error:
        name = "input_audio" if error.field == "file" else f"input_audio.{error.field}"
        raise type(error)("messages", f"{name}: {error.cause}") from None
