"""The aligner stage. One pass of transformers' model gives the times of all of a passage's words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from transformers import Qwen3ASRForTokenClassification, Qwen3ASRProcessor

from stages.checkpoint import ROOT
from stages.contract import Job, StageOptions
from stages.errors import BadRequest
from stages.execution.sdpa import one_off_attention
from stages.models.qwen3_aligner import RATE, check
from stages.requests.speech import AlignRequest, Wave, Word
from stages.runtime import TorchStage


@dataclass(kw_only=True, eq=False)
class AlignJob(Job):
    wave: Wave
    parts: list[list[str]]  # each word's units that the model times separately, such as Chinese characters


class AlignerStage(TorchStage[AlignJob]):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.processor = Qwen3ASRProcessor.from_pretrained(options.checkpoint.path(ROOT), trust_remote_code=False)
        self.model = self.runtime.load(Qwen3ASRForTokenClassification, ROOT)
        self.longest_s = self.model.config.num_labels * self.processor.timestamp_segment_time / 1000

    def open(self, message: AlignRequest) -> AlignJob:
        check(message.words, message.language)
        if (seconds := len(message.wave) / RATE) > self.longest_s:
            raise BadRequest("input", f"a passage lasts {seconds:.0f} s, and word times end at {self.longest_s:.0f} s")
        # Parts hold only letters, digits and apostrophes, so none can spell a control token.
        parts = [self.processor.split_words_for_alignment(word.spoken) for word in message.words]
        return AlignJob(wave=message.wave, parts=parts, step_cost=1 + seconds)

    def step(self, jobs: Sequence[AlignJob]) -> None:
        for job in jobs:
            found = self._time(job.wave, [part for parts in job.parts for part in parts])
            spans, first = np.zeros((len(job.parts), 2), np.int32), 0
            for span, parts in zip(spans, job.parts, strict=True):
                if parts:  # a word with none gets an empty span at the end of the previous word
                    span[:] = found[first, 0], found[first + len(parts) - 1, 1]
                first += len(parts)
            ordered = np.maximum.accumulate(spans.ravel()).clip(max=len(job.wave) * 1000 // RATE)
            job.outputs.append(ordered.reshape(-1, 2))
            job.done = 1

    def rehearse(self) -> None:
        self.run_alone(AlignRequest(np.zeros(RATE, np.float32), (Word("a", "a"),)))

    def _time(self, wave: Wave, parts: list[str]) -> NDArray[np.int32]:
        if not parts or not len(wave):
            return np.zeros((len(parts), 2), np.int32)
        # The model is never told the language. The processor would use it only to split the text again.
        inputs, lists = self.processor.prepare_forced_aligner_inputs(wave, " ".join(parts))
        inputs = inputs.to(self.runtime.device, self.runtime.dtype)
        with one_off_attention(inputs["input_ids"]):
            logits = self.model(**inputs, use_cache=False).logits
        marker = self.model.config.timestamp_token_id
        [timed] = self.processor.decode_forced_alignment(logits, inputs["input_ids"], lists, marker)
        return np.rint([[1000 * part["start_time"], 1000 * part["end_time"]] for part in timed]).astype(np.int32)
