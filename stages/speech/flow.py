"""The flow that all text-to-speech models share.

talker --chunks--> code2wav --audio chunks--> client
                            \\--each whole passage--> the align task --word timestamps--> client

A passage is one or more sentences that the talker synthesises in one call.
"""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.contract import Stages
from stages.errors import GenerationFailed
from stages.outputs import Event, Modality, Output
from stages.requests.speech import WORD_TIMES, Passage, Samples, Sentence, SpeechParams, Truncated, Wave
from stages.speech.audio import StreamingResampler
from stages.streams import merge

RATE = 24_000  # the sample rate that OpenAI's clients assume for PCM
CHUNKS_AHEAD = 4  # how many chunks may be decoded while a slow client reads, or while the aligner runs
ATTEMPTS = 3  # for a passage on which the talker never emits its end token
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


@dataclass(frozen=True)
class PassageEnd:
    """Follows a passage's last chunk."""

    truncated: bool  # by the request's own max_new_tokens
    discarded: bool = False  # the talker did not stop, so this attempt's audio is dropped


async def speak(request: SpeechRequest, stages: Stages) -> AsyncIterator[Output | Event]:
    """Yields a segment for each passage: its audio, its word timestamps if requested, then an empty closing chunk."""
    samples, reason, segment = 0, "stop", -1
    meta: dict[str, Any] = {"sample_rate": request.rate}
    async with contextlib.aclosing(merge(_decode(request, stages), ahead=CHUNKS_AHEAD)) as chunks:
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
    return stages.stream("talker", passage)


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


async def _talk(request: SpeechRequest, stages: Stages) -> AsyncIterator[tuple[Passage, Any]]:
    index = request.first_passage
    async for sentences in _passages(request):
        words = tuple(word for sentence in sentences for word in sentence.words)
        text = " ".join(sentence.text for sentence in sentences)
        for attempt in range(1 if request.streamed else ATTEMPTS):
            passage, truncated = Passage(text, words, request.params, index, attempt), False
            async for message in request.talk(passage, stages):
                if not (truncated := isinstance(message, Truncated)):
                    yield passage, message
            if not truncated or request.params.max_tokens is not None:
                yield passage, PassageEnd(truncated)
                break
            yield passage, PassageEnd(truncated=False, discarded=True)
        else:
            tries = "" if request.streamed else f" in {ATTEMPTS} attempts"
            raise GenerationFailed(
                f"the model did not finish saying {text[:60]!r}{tries}; "
                "try another seed or a higher temperature, or set max_new_tokens to accept a cut"
            )
        index += 1


async def _decode(request: SpeechRequest, stages: Stages) -> AsyncGenerator[tuple[Passage, Wave | PassageEnd], None]:
    resampler = StreamingResampler(request.rate, request.tempo)
    held: list[Wave] = []
    async with contextlib.aclosing(merge(_talk(request, stages), ahead=2)) as messages:
        async for passage, message in messages:
            if isinstance(message, PassageEnd):
                if not message.discarded:
                    for wave in filter(len, [*held, resampler.finish()]):
                        yield passage, wave
                    yield passage, message
                resampler, held = StreamingResampler(request.rate, request.tempo), []
                continue
            async for samples in stages.stream("code2wav", message):
                wave = resampler.add(samples)
                if not request.streamed:
                    held.append(wave)
                elif len(wave):
                    yield passage, wave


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
