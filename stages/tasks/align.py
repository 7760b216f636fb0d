"""Forced alignment: when each of the known words of a recording is spoken."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import InstanceOf

from stages.contract import Stages
from stages.outputs import Modality, Output
from stages.requests.context import RequestContext
from stages.requests.fields import Fields
from stages.requests.speech import WORD_TIMES, AlignRequest, Samples, Word
from stages.requests.task import Generation, Task
from stages.speech.audio import resample
from stages.speech.sayable import accepts


class AlignFields(Fields):
    """Flows give these; no route takes them."""

    model: str | None = None
    audio: InstanceOf[Samples]
    words: tuple[InstanceOf[Word], ...]
    language: str | None = None


@dataclass(frozen=True)
class AlignTask(Task):
    """Its stage is named aligner, and takes an `AlignRequest`. Its output is one array of `WORD_TIMES`."""

    fields = AlignFields

    rate: int
    check: Callable[[Sequence[Word], str | None], None]  # raises BadRequest for words or a language that it lacks

    async def resolve(self, given: Mapping[str, Any], context: RequestContext) -> Generation[AlignFields]:
        fields, ignored = AlignFields.parse(given)
        self.check((), fields.language)
        return Generation(context, fields, self._flow, [fields], ignored)

    async def _flow(self, request: AlignFields, stages: Stages) -> AsyncIterator[Output]:
        """A word that the aligner cannot take has no duration, and lies at the end of the word before it."""
        audio, times = request.audio, np.zeros(len(request.words), WORD_TIMES)
        times["word"] = [word.written for word in request.words]
        known = [accepts(lambda words: self.check(words, request.language), word) for word in request.words]
        if len(audio.wave) and any(known):
            wave = await asyncio.to_thread(resample, audio, self.rate)
            words, spans = tuple(itertools.compress(request.words, known)), np.zeros((len(known), 2), np.int32)
            spans[known] = await stages.call("aligner", AlignRequest(wave, words, request.language))
            spans = np.where(np.array(known)[:, None], spans, np.maximum.accumulate(spans[:, 1:]))
            times["start_ms"], times["end_ms"] = spans.clip(0, 1000 * len(audio.wave) // audio.rate).T
        yield Output(Modality.TIMESTAMPS, data={Modality.TIMESTAMPS: times}, finish_reason="stop")
