"""A speech request that lacks only its text, and the script that it makes of a text."""

import asyncio
import dataclasses
import functools
import hashlib
import json
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from stages.errors import BadRequest
from stages.requests.context import RequestContext
from stages.requests.speech import Sentence, SpeechParams, Word
from stages.requests.task import Generation
from stages.speech.document.spans import Lexicon
from stages.speech.flow import Speaker, SpeechRequest, speak
from stages.speech.sayable import sayable
from stages.speech.sentences import SLICE, SentenceSplitter, Silences
from stages.tasks.speech_fields import VoiceFields

MAX_SPEAKERS = 64  # that the markup of one request may name
KEPT_CHARACTERS = 8192  # the sentences of a longer text are not kept, but split again as they are spoken
F = TypeVar("F", bound=VoiceFields)


@dataclass
class Script:
    """A text that has been checked. Its memory is little more than the text's own."""

    text: str
    splitter: Callable[[], SentenceSplitter]
    count: int = 0  # of its sentences
    word_count: int = 0
    word_bytes: int = 0  # of all its written words, as JSON strings
    digest: str = ""  # of where its sentences end
    kept: list[Sentence] | None = None

    async def sentences(self, first: int = 0) -> AsyncIterator[Sentence]:
        if self.kept is not None:
            for sentence in self.kept[first:]:
                yield sentence
            return
        async for sentence in split(self.splitter(), self.text, final=True):
            if (first := first - 1) < 0:
                yield sentence


async def split(splitter: SentenceSplitter, text: str, *, final: bool) -> AsyncIterator[Sentence]:
    """Lets other requests have the event loop after each slice."""
    for at in range(0, len(text), SLICE):
        if at:
            await asyncio.sleep(0)
        for sentence in splitter.feed(text[at : at + SLICE]):
            yield sentence
    for sentence in splitter.finish() if final else ():
        yield sentence


@dataclass
class Synthesizer(Generic[F]):
    """It can speak any number of texts."""

    context: RequestContext
    fields: F
    request: SpeechRequest
    model_check: Callable[[SpeechParams, Sequence[Word]], None]
    ignored: list[str]
    lexicon: Lexicon | None
    language_of: Callable[[str], str | None]  # a voice that markup names
    find_speaker: Callable[[str], Awaitable[Speaker]]
    speakers: dict[str, Speaker] = field(default_factory=dict)  # those that have been checked
    first_clause: bool = False  # as in `SentenceSplitter`, for a listener who waits for the text to be written

    def splitter(self, **options: Any) -> SentenceSplitter:
        """`options` are further arguments of the splitter."""
        fields = self.fields
        seconds = fields.paragraph_silence, fields.heading_silence, fields.scene_silence
        return SentenceSplitter(
            english=self.request.language in (None, "english"),
            silences=Silences(*(each / fields.speed for each in seconds)),
            lexicon=self.lexicon,
            first_clause=self.first_clause,
            speaks_english=lambda name: self.language_of(name) in (None, "english"),
            **options,
        )

    async def read(self, text: str) -> Script:
        """Raises `BadRequest` if any of the text cannot be said."""
        script, digest = Script(text, self.splitter), hashlib.sha256()
        script.kept = [] if len(text) <= KEPT_CHARACTERS else None
        async for sentence in split(self.splitter(), text, final=True):
            await self.check(sentence)
            script.count, script.word_count = script.count + 1, script.word_count + len(sentence.words)
            if self.request.word_times:
                script.word_bytes += sum(len(json.dumps(word.written)) for word in sentence.words)
            digest.update(sentence.text.encode() + b"\n")
            if script.kept is not None:
                script.kept.append(sentence)
        script.digest = digest.hexdigest()[:16]
        return script

    async def check(self, sentence: Sentence) -> None:
        """Raises `BadRequest` for what the voice cannot say, or the aligner cannot time if that is wanted."""
        speaker = await self._speaker(sentence.voice)
        self.model_check(self._params(speaker), sentence.words)
        if self.request.word_times:
            self.context.tasks["align"].check(sentence.words, speaker.language)

    async def sayable(self, sentence: Sentence) -> Sentence | None:
        """The request's own voice stands in for one that cannot be had."""
        try:
            speaker = await self._speaker(sentence.voice)
        except BadRequest:
            speaker, sentence = await self._speaker(None), dataclasses.replace(sentence, voice=None)
        return sayable(sentence, functools.partial(self.model_check, self._params(speaker)))

    def speech_request(self, sentences: Sequence[Sentence] | AsyncIterable[Sentence], **changes: Any) -> SpeechRequest:
        """Each sentence must have been through `check` or `sayable`. `changes` are to other fields of the result."""
        return dataclasses.replace(self.request, sentences=sentences, speakers=self.speakers, **changes)

    def generation(self, sentences: Sequence[Sentence] | AsyncIterable[Sentence], **changes: Any) -> Generation[F]:
        return Generation(self.context, self.fields, speak, [self.speech_request(sentences, **changes)], self.ignored)

    async def _speaker(self, name: str | None) -> Speaker:
        if not name:
            return self.request.speaker(None)
        if name not in self.speakers:
            if len(self.speakers) >= MAX_SPEAKERS:
                raise BadRequest("input", f"may name at most {MAX_SPEAKERS} voices, and {name[:60]!r} is one more")
            try:
                same = (each for other, each in self.speakers.items() if other.casefold() == name.casefold())
                speaker = next(same, None) or await self.find_speaker(name)
                self.model_check(self._params(speaker), ())
            except BadRequest as error:
                raise BadRequest("input", f'<voice name="{name[:60]}">: {error.cause}') from None
            self.speakers[name] = speaker
        return self.speakers[name]

    def _params(self, speaker: Speaker) -> SpeechParams:
        return dataclasses.replace(self.request.params, voice=speaker.voice, reference=speaker.reference)
