"""The part of the speech flow that calls only the talker and code2wav. If they are colocated, it runs beside them."""

import dataclasses
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stages.contract import Stages
from stages.errors import GenerationFailed
from stages.messages import Streamed
from stages.requests.speech import Passage, Truncated, Wave
from stages.speech.audio import StreamingResampler

ATTEMPTS = 3  # for a passage on which the talker never emits its end token


@dataclass(frozen=True)
class PassageRequest:
    talk: Callable[[Passage, Stages], AsyncIterator[Any]]  # the model's `SpeechTask.talk`
    passage: Passage
    rate: int
    tempo: float


@dataclass(frozen=True)
class PassageEnd:
    """Follows a passage's last chunk."""

    truncated: bool  # at the talker's length limit


async def say(request: PassageRequest, stages: Stages) -> AsyncIterator[Wave | PassageEnd]:
    """Yields a passage's audio, then its end. Unless it is streamed, a passage that does not stop is sampled again."""
    streamed = request.passage.playback is not None
    for attempt in range(1 if streamed else ATTEMPTS):
        held: list[Wave] = []
        async for item in _attempt(request, dataclasses.replace(request.passage, attempt=attempt), stages):
            if not isinstance(item, PassageEnd):
                if streamed:
                    yield item
                else:
                    held.append(item)
            elif not item.truncated or request.passage.params.max_tokens is not None:
                if held:
                    yield np.concatenate(held)
                yield item
                return
    tries = "" if streamed else f" in {ATTEMPTS} attempts"
    raise GenerationFailed(
        f"the model did not finish saying {request.passage.text[:60]!r}{tries}; "
        "try another seed or a higher temperature, or set max_new_tokens to accept a cut"
    )


async def _attempt(request: PassageRequest, passage: Passage, stages: Stages) -> AsyncIterator[Wave | PassageEnd]:
    """The talker does not wait for its outputs to be read, so it runs ahead of code2wav."""
    resampler, playback, truncated = StreamingResampler(request.rate, request.tempo), passage.playback, False
    async for message in request.talk(passage, stages):
        if truncated := isinstance(message, Truncated):
            continue
        async for samples in stages.stream("code2wav", Streamed(message, playback) if playback else message):
            playback = playback and playback.plus(len(samples.wave) / samples.rate, time.time())
            if len(wave := resampler.add(samples)):
                yield wave
    if len(wave := resampler.finish()):
        yield wave
    yield PassageEnd(truncated)
