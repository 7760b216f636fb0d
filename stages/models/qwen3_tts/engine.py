"""The token engine for the talker, which takes embeddings and generates a frame of several codes at each step."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.ar.cache import PADDING_SLOTS, KVCache
from stages.ar.engine import TokenEngine, TokenJob, project_decode, project_prefill
from stages.ar.llama import LlamaDecoder
from stages.ar.sampling import random_keys, sample
from stages.execution.runtime import Runtime
from stages.messages import Sampling
from stages.models.qwen3_tts.chunks import Codes
from stages.models.qwen3_tts.network import Talker

PROMPT_ROWS = (16, 32, 64, 128, 256)  # chunk sizes for prefill, which also runs as CUDA graphs
MIN_FRAMES = 2


@dataclass(kw_only=True, eq=False)
class FrameJob(TokenJob):
    """`sampling` and the repetition `penalty` apply to each frame's first code, and `rest_sampling` to the others."""

    rest_sampling: Sampling
    penalty: float
    sampled: set[int] = field(default_factory=set)


class FrameEngine(TokenEngine):
    def __init__(self, talker: Talker, runtime: Runtime, *, end: int, max_batch: int, capacity: int) -> None:
        super().__init__(LlamaDecoder(talker, runtime), runtime, max_batch=max_batch, capacity=capacity)
        self.talker, self.tables, self.end = talker, talker.code_tables, end
        self.vocabularies = [table.num_embeddings for table in self.tables]
        self.salts = runtime.tensor(random_keys([0, 1], sum(self.vocabularies)))
        groups, (vocabulary, codebook) = len(self.tables), self.vocabularies[:2]
        self.banned = runtime.tensor([code >= codebook and code != end for code in range(vocabulary)])
        self.is_end = runtime.tensor([code == end for code in range(vocabulary)])
        # Input embeddings by cache slot. The text's are written at prefill, and each frame's codes are added to them.
        self.inputs = self.logits.new_empty(self.cache.slots, talker.config.hidden_size)
        self.inputs[:PADDING_SLOTS] = 0
        # Static buffers for the CUDA graphs, indexed by batch row.
        self.frames = self.tokens.new_zeros(max_batch, groups)
        self.penalties = self.settings.new_ones(max_batch, vocabulary)
        # temperature, top_p, top_k, and whether the end token is still masked
        self.rest_settings = self.settings.new_ones(max_batch, 4)
        self.prompt_starts, self.prompt_slots = (self.tokens.new_zeros(PROMPT_ROWS[-1]) for _ in range(2))
        # The code predictor's sequence is one frame long, so each row has a fixed range of its KV cache.
        self.predictor = LlamaDecoder(talker.code_predictor, runtime)
        self.frame_cache = KVCache(self.predictor.shape, max_batch * groups, runtime)
        indices = torch.arange(max_batch * groups, device=runtime.device)
        self.frame_cache.rotary[PADDING_SLOTS:] = self.predictor.rotary(indices[None] % groups)
        self.frame_slots = [PADDING_SLOTS + indices[group::groups] for group in range(groups)]

    def prefill_embeddings(self, job: FrameJob, inputs: Tensor) -> None:
        """Admits and prefills a job. `inputs` embeds the prompt, then the text that goes with each future frame."""
        prompt = self._allocate(job, job.seed)
        start, last = prompt.start, prompt.stop
        self.inputs[start : start + job.length] = inputs
        for first in range(start, last, PROMPT_ROWS[-1]):
            count = min(PROMPT_ROWS[-1], last - first)
            rows = min(size for size in PROMPT_ROWS if size >= count) if self.padded else count
            indices = np.zeros((2, rows), np.int64)
            indices[0, :count], indices[1, :count] = start, np.arange(first, first + count)
            self.prompt_starts[:rows].copy_(torch.from_numpy(indices[0]))
            self.prompt_slots[:rows].copy_(torch.from_numpy(indices[1]))
            self._graphs.run(self._prefill_chunk, rows)

    def next_frames(self, jobs: Sequence[FrameJob]) -> Codes:
        """Generates one frame for each job. A frame whose first code is `end` holds no audio."""
        self.decode(jobs, 1)
        frames = self.frames[: len(jobs)].cpu().numpy().astype(np.int16)
        for job, frame in zip(jobs, frames, strict=True):
            job.sampled.add(int(frame[0]))
        return frames

    def capture(self) -> None:
        super().capture()
        self.prompt_starts.zero_()
        self.prompt_slots.zero_()
        for rows in PROMPT_ROWS[::-1]:
            self._graphs.capture(self._prefill_chunk, rows)

    def _prepare_batch(self, jobs: Sequence[Any], rows: int) -> None:
        super()._prepare_batch(jobs, rows)
        penalties, settings = np.ones((rows, self.vocabularies[0]), np.float32), np.ones((rows, 4), np.float32)
        for row, job in enumerate(jobs):
            rest = job.rest_sampling
            penalties[row, list(job.sampled)] = job.penalty
            settings[row] = rest.temperature, rest.top_p, rest.top_k or self.vocabularies[1], job.done < MIN_FRAMES
        self.penalties[:rows].copy_(torch.from_numpy(penalties))
        self.rest_settings[:rows].copy_(torch.from_numpy(settings))

    def _prefill_chunk(self, rows: int) -> None:
        slots = self.prompt_slots[:rows]
        attend = functools.partial(self.cache.decode, starts=self.prompt_starts[:rows], slots=slots, multi_token=True)
        self.model.hidden(self.inputs[slots], attend, project_prefill)

    def _decode_step(self, rows: int) -> None:
        """Samples each row's next frame, code by code, and adds its embedding to the next slot's input."""
        slots = self.slots[:rows]
        attend = functools.partial(self.cache.decode, starts=self.starts[:rows], slots=slots)
        state = self.model.hidden(self.inputs[slots], attend, project_decode)
        noises = self._gumbel(self.keys[slots], self.salts).split(self.vocabularies, dim=1)
        *settings, too_early = self.rest_settings[:rows].split(1, dim=1)
        codes = [sample(self._first_logits(state, too_early), noises[0], *self.settings[:rows].split(1, dim=1))]
        embedded = [self.tables[0](codes[0])]
        for group in range(1, len(self.tables)):
            logits = self._predict([state, embedded[0]] if group == 1 else embedded[-1:], group)
            codes.append(sample(logits, noises[group], *settings))
            embedded.append(self.tables[group](codes[-1]))
        self.frames[:rows].copy_(torch.stack(codes, dim=1))
        # Summed in float64, since the order of a GPU's sum depends on the number of rows.
        self.inputs[slots + 1] += torch.stack(embedded).sum(0, dtype=torch.float64).to(self.inputs.dtype)

    def _first_logits(self, state: Tensor, too_early: Tensor) -> Tensor:
        rows = len(state)
        logits = self.logits[:rows].copy_(project_decode(state, self.model.head)).float()
        logits = torch.where(logits < 0, logits * self.penalties[:rows], logits / self.penalties[:rows])
        return logits.masked_fill(self.banned | (self.is_end & (too_early > 0)), -torch.inf)

    def _predict(self, inputs: list[Tensor], group: int) -> Tensor:
        """Runs the code predictor on its new inputs, and returns the logits of the frame's code number `group`."""
        rows, multi_token = len(inputs[0]), len(inputs) > 1
        x, starts, slots = inputs[-1], self.frame_slots[0][:rows], self.frame_slots[group][:rows]
        if multi_token:
            x, starts, slots = torch.cat(inputs), torch.cat([starts, starts]), torch.cat([starts, slots])
        if (projection := self.talker.code_predictor.small_to_mtp_projection) is not None:
            x = project_decode(x, projection)
        attend = functools.partial(self.frame_cache.decode, starts=starts, slots=slots, multi_token=multi_token)
        return project_decode(self.predictor.hidden(x, attend, project_decode)[-rows:], self.predictor.head[group - 1])
