"""The flow that all text-to-speech models share.

talker --chunks--> code2wav --audio chunks--> client
                            \\--each whole passage--> the align task --word timestamps--> client

A passage is one or more sentences that the talker synthesises in one call.
"""

import contextlib
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.contract import Stages
from stages.messages import Playback, Streamed
from stages.outputs import Event, Modality, Output
from stages.requests.speech import WORD_TIMES, Passage, Samples, Sentence, SpeechParams, Wave
from stages.speech.passage import PassageEnd, PassageRequest, say
from stages.streams import closing, merge, started

RATE = 24_000  # the sample rate that OpenAI's clients assume for PCM
CHUNKS_AHEAD = 4  # how many chunks may be decoded while a slow client reads, or while the aligner runs
MAX_PREROLL_S = 0.35
CHARACTER_S = 0.06  # of speech, roughly; it says when the passage after this one will be needed
NO_SAMPLES = np.empty(0, np.float32)


@dataclass(frozen=True)
class SpeechRequest:
    talk: Callable[[Passage, Stages], AsyncIterator[Any]]  # the model's `SpeechTask.talk`
    params: SpeechParams
    sentences: Sequence[Sentence] | AsyncIterable[Sentence] = ()  # an async iterable for streamed text
    language: str | None = None  # the request's, or else its voice's
    rate: int = RATE
    tempo: float = 1.0  # a time-stretch factor, for a model with no speed control of its own
    passage_characters: int = 0
    word_times: bool = False
    streamed: bool = True  # if False, a passage is buffered until it ends, so that it can be sampled again
    first_passage: int = 0  # the index of the first passage, where this request continues an earlier one
    overlaps: bool = False  # as in `SpeechTask`


async def speak(request: SpeechRequest, stages: Stages) -> AsyncIterator[Output | Event]:
    """Yields a segment for each passage: its audio, its word timestamps if requested, then an empty closing chunk."""
    samples, reason, segment = 0, "stop", -1
    meta: dict[str, Any] = {"sample_rate": request.rate}
    async with contextlib.aclosing(merge(_say_passages(request, stages), ahead=CHUNKS_AHEAD)) as chunks:
        async for passage, chunk in chunks:
            text = ""
            if passage.index > segment:
                segment, text, waves = passage.index, " " * bool(passage.index) + passage.text, [NO_SAMPLES]
                meta = {**meta, "segment": segment, "text": passage.text, "start_ms": 1000 * samples // request.rate}
            if not isinstance(chunk, PassageEnd):
                samples += len(chunk)
                yield _audio(chunk, meta, text=text)
                if request.word_times:
                    waves.append(chunk)
                continue
            reason = "length" if chunk.truncated else reason
            if request.word_times:
                async with contextlib.aclosing(_align(request, passage, np.concatenate(waves), meta, stages)) as items:
                    async for item in items:
                        yield item
            ending = {**meta, "ends_segment": True, "truncated": chunk.truncated}
            yield _audio(NO_SAMPLES, ending, text=text, finish_reason=reason, last=False)
    yield _audio(NO_SAMPLES, {"sample_rate": request.rate}, finish_reason=reason)
    if request.word_times:
        yield Output(Modality.TIMESTAMPS, data={Modality.TIMESTAMPS: np.empty(0, WORD_TIMES)}, finish_reason=reason)


def talk(passage: Passage, stages: Stages) -> AsyncIterator[Any]:
    """A `SpeechTask.talk`, for a talker whose outputs code2wav takes as they are."""
    return stages.stream("talker", Streamed(passage, passage.playback) if passage.playback else passage)


async def _passages(request: SpeechRequest) -> AsyncIterator[Sequence[Sentence]]:
    if isinstance(request.sentences, AsyncIterable):
        async for sentence in request.sentences:
            yield [sentence]
        return
    limit = 0 if request.word_times else request.passage_characters
    group: list[Sentence] = []
    for sentence in request.sentences:
        if group and sum(len(each.text) for each in (*group, sentence)) > limit:
            yield group
            group = []
        group.append(sentence)
    if group:
        yield group


async def _say_passages(request: SpeechRequest, stages: Stages) -> AsyncIterator[tuple[Passage, Wave | PassageEnd]]:
    groups, indexes = _passages(request), itertools.count(request.first_passage)

    async def next_passage(playback: Playback | None) -> tuple[Passage, AsyncIterator[Wave | PassageEnd]] | None:
        if (sentences := await anext(groups, None)) is None:
            return None
        words = tuple(word for sentence in sentences for word in sentence.words)
        text = " ".join(sentence.text for sentence in sentences)
        passage = Passage(text, words, request.params, next(indexes), playback=playback)
        message = PassageRequest(request.talk, passage, request.rate, request.tempo)
        return passage, stages.delegate(say, message, "talker", "code2wav")

    playback, following = Playback(tempo=request.tempo) if request.streamed else None, None
    async with contextlib.AsyncExitStack() as early:
        while current := following or await next_passage(playback):
            (passage, chunks), following = current, None
            # Text that is still arriving has no next passage to begin, and the aligner would need the spare cores.
            may_begin_next = request.overlaps and isinstance(request.sentences, Sequence) and not request.word_times
            if playback and playback.dry_at is None:
                chunks = preroll(chunks, request.rate)
            async with closing(chunks):
                async for chunk in chunks:
                    if playback and not isinstance(chunk, PassageEnd):
                        playback = playback.plus(len(chunk) / request.rate * request.tempo, time.time())
                    yield passage, chunk
                    if may_begin_next:
                        may_begin_next, rest_s = False, len(passage.text) * CHARACTER_S / request.params.speed
                        if following := await next_passage(playback and playback.plus(rest_s, time.time())):
                            following = following[0], await early.enter_async_context(started(following[1]))


async def preroll(
    chunks: AsyncIterator[Wave | PassageEnd], rate: int, clock: Callable[[], float] = time.monotonic
) -> AsyncIterator[Wave | PassageEnd]:
    """Holds a stream's first chunks until they last twice as long as they took to come, or `MAX_PREROLL_S`.

    A server that was slow with the first chunk may be as slow with the next. An idle one holds nothing back.
    """
    began, held, samples = clock(), [], 0
    async with closing(chunks):
        try:
            async for chunk in chunks:
                held.append(chunk)
                if isinstance(chunk, PassageEnd):
                    break
                if (samples := samples + len(chunk)) / rate >= min(2 * (clock() - began), MAX_PREROLL_S):
                    break
        except Exception:
            for chunk in held:
                yield chunk
            raise
        for chunk in held:
            yield chunk
        async for chunk in chunks:
            yield chunk


async def _align(
    request: SpeechRequest, passage: Passage, wave: Wave, meta: dict[str, Any], stages: Stages
) -> AsyncGenerator[Output | Event, None]:
    """Calls the align task on one passage, and offsets its timestamps to the start of the whole audio."""
    fields = {"audio": Samples(wave, request.rate), "words": passage.words, "language": request.language}
    alignment = await stages.context.resolve("align", {"model": stages.context.model_name, **fields})
    async with contextlib.aclosing(alignment.subflow()) as items:
        async for item in items:
            if isinstance(item, Output):
                times = item.data[Modality.TIMESTAMPS]
                times["start_ms"] += meta["start_ms"]
                times["end_ms"] += meta["start_ms"]
                item = Output(Modality.TIMESTAMPS, data={Modality.TIMESTAMPS: times}, meta=meta)
            yield item


def _audio(wave: Wave, meta: dict[str, Any], **more: Any) -> Output:
    return Output(Modality.AUDIO, data={Modality.AUDIO: wave}, meta=meta, **more)
