"""A request's way through the stages of any speech model.

talker --chunks--> code2wav --audio chunks--> client
                            \\--each whole passage--> aligner --word times--> client
"""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.contract import AlignTask, SpeechTask, Stages, TextTask
from stages.errors import GenerationFailed
from stages.outputs import Modality, Output, OutputAccumulator, OutputKind
from stages.requests.speech import AlignRequest, Passage, Samples, Sentence, SpeechParams, Truncated, Wave
from stages.speech.audio import Converter, resample
from stages.speech.sayable import accepts, sayable
from stages.speech.sentences import Splitter
from stages.streams import merge
from stages.text_messages import TextRequest

RATE = 24_000  # what OpenAI's clients take PCM to be
CHUNKS_AHEAD = 4  # of a slow listener, or while the aligner works
ATTEMPTS = 3  # at a passage whose talker does not stop
TIMES = np.dtype([("word", object), ("start_ms", np.int32), ("end_ms", np.int32)])


@dataclass(frozen=True)
class SpeechRequest:
    task: SpeechTask
    params: SpeechParams
    sentences: Sequence[Sentence] | AsyncIterable[Sentence] = ()  # the second for text that is still arriving
    rate: int = RATE
    align: AlignTask | None = None  # given if word times are wanted
    streamed: bool = True  # if not, a passage is held until it has ended, so that it can be sampled again
    first_passage: int = 0  # its index, where this request goes on from an earlier one

    @property
    def language(self) -> str | None:
        return self.params.language or self.task.voices.get(self.params.voice or "")

    def splitter(self, *, clauses: bool = False) -> Splitter:
        return Splitter(english=self.language in (None, "english"), clauses=clauses)

    def check(self, sentences: Sequence[Sentence]) -> None:
        words = [word for sentence in sentences for word in sentence.words]
        self.task.check(self.params, words)
        if self.align:
            self.align.check(words, self.language)

    def sayable(self, sentence: Sentence) -> Sentence | None:
        return sayable(sentence, functools.partial(self.task.check, self.params))


@dataclass(frozen=True)
class Ended:
    """Follows a passage's last chunk."""

    truncated: bool  # at the request's own limit
    discarded: bool = False  # the talker did not stop, and the passage comes again


async def speak(request: SpeechRequest, stages: Stages) -> AsyncIterator[Output]:
    """Each passage is a segment: its audio, its word times if wanted, then an empty chunk that ends it."""
    samples, reason, begun = 0, "stop", -1
    meta: dict[str, Any] = {"sample_rate": request.rate}
    async with contextlib.aclosing(merge(_decode(request, stages), ahead=CHUNKS_AHEAD)) as chunks:
        async for passage, chunk in chunks:
            text = ""
            if passage.index > begun:
                begun, text = passage.index, " " * bool(passage.index) + passage.text
                meta = {**meta, "segment": begun, "text": passage.text, "start_ms": 1000 * samples // request.rate}
                heard = OutputAccumulator(Modality.AUDIO, OutputKind.FINAL_ONLY)
            if not isinstance(chunk, Ended):
                samples += len(chunk)
                yield (output := _audio(chunk, meta, text=text))
                if request.align:
                    heard.add(output)
                continue
            reason = "length" if chunk.truncated else reason
            if request.align:
                yield await _align(request, request.align, passage, heard.whole(), meta, stages)
            ending = {**meta, "ends_segment": True, "truncated": chunk.truncated}
            yield _audio(np.empty(0, np.float32), ending, text=text, finish_reason=reason, last=False)
    yield _audio(np.empty(0, np.float32), {"sample_rate": request.rate}, finish_reason=reason)
    if request.align:
        yield Output(Modality.TIMESTAMPS, data={Modality.TIMESTAMPS: np.empty(0, TIMES)}, finish_reason=reason)


async def answer_aloud(request: tuple[TextTask, TextRequest, SpeechRequest], stages: Stages) -> AsyncIterator[Output]:
    """Writes an answer, and speaks each sentence once it is whole. Only what the voice cannot say is left out."""
    task, question, speech = request
    sentences, splitter = asyncio.Queue[Sentence | None](), speech.splitter()

    async def write() -> AsyncIterator[Output]:
        async for output in task.flow(question, stages):
            for sentence in splitter.feed(output.text) + (splitter.finish() if output.finish_reason else []):
                if kept := speech.sayable(sentence):
                    sentences.put_nowait(kept)
            yield output
        sentences.put_nowait(None)

    spoken = speak(dataclasses.replace(speech, sentences=drain(sentences)), stages)
    async with contextlib.aclosing(merge(write(), spoken)) as outputs:
        async for output in outputs:
            yield output


def talk(passage: Passage, stages: Stages) -> AsyncIterator[Any]:
    """A `SpeechTask.talk`, for a talker whose outputs code2wav takes as they are."""
    return stages.stream("talker", passage)


async def drain(sentences: asyncio.Queue[Sentence | None]) -> AsyncIterator[Sentence]:
    while (sentence := await sentences.get()) is not None:
        yield sentence


async def _passages(request: SpeechRequest) -> AsyncIterator[Sequence[Sentence]]:
    if isinstance(request.sentences, AsyncIterable):
        async for sentence in request.sentences:
            yield [sentence]
        return
    room = 0 if request.align else request.task.passage_characters
    group: list[Sentence] = []
    for sentence in request.sentences:
        if group and sum(len(each.text) for each in (*group, sentence)) > room:
            yield group
            group = []
        group.append(sentence)
    if group:
        yield group


async def _talk(request: SpeechRequest, stages: Stages) -> AsyncIterator[tuple[Passage, Any]]:
    index = request.first_passage
    async for sentences in _passages(request):
        words = tuple(word for sentence in sentences for word in sentence.words)
        text = " ".join(sentence.text for sentence in sentences)
        for attempt in range(1 if request.streamed else ATTEMPTS):
            passage, truncated = Passage(text, words, request.params, index, attempt), False
            async for message in request.task.talk(passage, stages):
                if not (truncated := isinstance(message, Truncated)):
                    yield passage, message
            if not truncated or request.params.max_tokens is not None:
                yield passage, Ended(truncated)
                break
            yield passage, Ended(truncated=False, discarded=True)
        else:
            tries = "" if request.streamed else f" in {ATTEMPTS} attempts"
            raise GenerationFailed(
                f"the model did not finish saying {text[:60]!r}{tries}; "
                "try another seed or a higher temperature, or set max_new_tokens to accept a cut"
            )
        index += 1


async def _decode(request: SpeechRequest, stages: Stages) -> AsyncGenerator[tuple[Passage, Wave | Ended], None]:
    tempo = 1.0 if request.task.controls_speed else request.params.speed
    converter = Converter(request.rate, tempo)
    held: list[Wave] = []
    async with contextlib.aclosing(merge(_talk(request, stages), ahead=2)) as messages:
        async for passage, message in messages:
            if isinstance(message, Ended):
                if not message.discarded:
                    for wave in filter(len, [*held, converter.finish()]):
                        yield passage, wave
                    yield passage, message
                converter, held = Converter(request.rate, tempo), []
                continue
            async for samples in stages.stream("code2wav", message):
                wave = converter.add(samples)
                if not request.streamed:
                    held.append(wave)
                elif len(wave):
                    yield passage, wave


async def _align(
    request: SpeechRequest, task: AlignTask, passage: Passage, heard: Output, meta: dict[str, Any], stages: Stages
) -> Output:
    """A word that the aligner cannot take gets no time, at the end of the word before it."""
    times = np.zeros(len(passage.words), TIMES)
    known = [accepts(lambda words: task.check(words, request.language), word) for word in passage.words]
    if Modality.AUDIO in heard.data and any(known):
        wave = await asyncio.to_thread(resample, Samples(heard.data[Modality.AUDIO], request.rate), task.rate)
        words, found = tuple(itertools.compress(passage.words, known)), np.zeros((len(known), 2), np.int32)
        found[known] = await stages.call("aligner", AlignRequest(wave, words, request.language))
        found = np.where(np.array(known)[:, None], found, np.maximum.accumulate(found[:, 1:]))
        times["start_ms"], times["end_ms"] = found.clip(0, 1000 * len(heard.data[Modality.AUDIO]) // request.rate).T
    times["word"] = [word.written for word in passage.words]
    times["start_ms"] += meta["start_ms"]
    times["end_ms"] += meta["start_ms"]
    return Output(Modality.TIMESTAMPS, data={Modality.TIMESTAMPS: times}, meta=meta)


def _audio(wave: Wave, meta: dict[str, Any], **more: Any) -> Output:
    return Output(Modality.AUDIO, data={Modality.AUDIO: wave}, meta=meta, **more)
