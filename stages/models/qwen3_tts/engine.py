"""The token engine for the talker, which generates a frame of several codes at each step.

The input at each position is the sum of a text token's embedding and those of up to a frame of codes. The host keeps
these ids, so a prefill or a frame is one CUDA graph, from the upload of its inputs to the download of its codes.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from stages.ar.cache import PADDING_SLOTS, KVCache
from stages.ar.engine import Project, TokenEngine, TokenJob, project_decode, project_prefill
from stages.ar.llama import LlamaDecoder
from stages.ar.sampling import gumbel, random_keys, sample
from stages.execution.runtime import Runtime
from stages.messages import Sampling
from stages.models.qwen3_tts.chunks import Codes
from stages.models.qwen3_tts.network import Talker
from stages.models.qwen3_tts.staging import StagingBuffer

PROMPT_ROWS = (16, 32, 64, 128, 256)  # chunk sizes for prefill, which also runs as CUDA graphs
MIN_FRAMES = 2
# The columns of a position's ids. Its codes are the last, as rows of the engine's `code_table`.
START, SLOT, KEY, TEXT, CODES = range(5)
NO_CODE, SPEAKER, FIRST_CODE = range(3)  # rows of that table: zeros, a cloned voice's embedding, and all codes


@dataclass(kw_only=True, eq=False)
class FrameJob(TokenJob):
    """`sampling` and the repetition `penalty` apply to each frame's first code, and `rest_sampling` to the others."""

    rest_sampling: Sampling
    penalty: float
    ids: NDArray[np.int64] = field(init=False)  # (positions, columns)
    sampled: bytearray = field(init=False)  # a flag for each first code


class FrameEngine(TokenEngine):
    def __init__(self, talker: Talker, runtime: Runtime, *, end: int, max_batch: int, capacity: int) -> None:
        super().__init__(LlamaDecoder(talker, runtime), runtime, max_batch=max_batch, capacity=capacity)
        self.talker, self.tables, self.end = talker, talker.code_tables, end
        self.vocabularies = [table.num_embeddings for table in self.tables]
        self.salts = runtime.tensor(random_keys([0, 1], sum(self.vocabularies)))
        groups, (vocabulary, codebook) = len(self.tables), self.vocabularies[:2]
        self.banned = runtime.tensor([code >= codebook and code != end for code in range(vocabulary)])
        self.is_end = runtime.tensor([code == end for code in range(vocabulary)])
        self.code_table = F.pad(torch.cat([table.weight for table in self.tables]), (0, 0, FIRST_CODE, 0))
        for table, view in zip(self.tables, self.code_table[FIRST_CODE:].split(self.vocabularies), strict=True):
            table.weight.data = view
        self.code_offsets = np.cumsum([FIRST_CODE, *self.vocabularies[:-1]])
        # The CUDA graphs' inputs and outputs, by batch row.
        self.columns = CODES + groups
        self.ids = StagingBuffer(runtime, torch.int64, max(max_batch, PROMPT_ROWS[-1]) * self.columns)
        self.sampled = StagingBuffer(runtime, torch.uint8, max_batch * vocabulary)
        self.parameters = StagingBuffer(runtime, torch.float32, max_batch * 8)
        self.frames = StagingBuffer(runtime, torch.int16, max_batch * groups)
        # The code predictor's sequence is one frame long, so each row has a fixed range of its KV cache.
        self.predictor = LlamaDecoder(talker.code_predictor, runtime)
        self.frame_cache = KVCache(self.predictor.shape, max_batch * groups, runtime, longest=groups)
        indices = torch.arange(max_batch * groups, device=runtime.device)
        self.frame_cache.rotary[PADDING_SLOTS:] = self.predictor.rotary(indices[None] % groups)
        self.frame_slots = [PADDING_SLOTS + indices[group::groups] for group in range(groups)]

    def prefill_tracks(self, job: FrameJob, text: NDArray[np.int64], codes: NDArray[np.int64]) -> None:
        """Admits and prefills a job. `text` covers its future frames too, and `codes` only its prompt."""
        job.start = self.cache.allocate(job.length)
        job.ids = ids = np.zeros((job.length, self.columns), np.int64)
        job.sampled, last = bytearray(self.vocabularies[0]), len(job.prompt) - 1
        ids[:, START], ids[:, SLOT], ids[:, TEXT] = job.start, job.start + np.arange(job.length), text
        ids[last:-1, KEY], ids[: last + 1, CODES:] = random_keys(job.seed, job.total), codes
        for first in range(0, last, PROMPT_ROWS[-1]):  # the prompt's last position is the first frame's input
            count = min(PROMPT_ROWS[-1], last - first)
            rows = min(size for size in PROMPT_ROWS if size >= count) if self.padded else count
            staged = self.ids.array(rows, self.columns)
            staged[:count], staged[count:] = ids[first : first + count], 0
            self._graphs.run(self._prefill_chunk, rows)
            self.runtime.synchronize()

    def next_frames(self, jobs: Sequence[FrameJob]) -> Codes:
        """Generates one frame for each job. A frame whose first code is `end` holds no audio."""
        rows = min(size for size in self.sizes if size >= len(jobs)) if self.padded else len(jobs)
        self._prepare_batch(jobs, rows)
        self._run_steps(self._decode_step, rows, 1)
        self.runtime.synchronize()
        frames = self.frames.array(len(jobs), len(self.tables)).copy()
        for job, frame, codes in zip(jobs, frames, frames + self.code_offsets, strict=True):
            job.sampled[frame[0]], job.ids[len(job.prompt) + job.done, CODES:] = True, codes
            job.done += 1
        return frames

    def capture(self) -> None:
        self._prepare_batch([], self.max_batch)
        for step, sizes in ((self._decode_step, self.sizes), (self._prefill_chunk, PROMPT_ROWS)):
            for rows in sizes[::-1]:
                self._graphs.capture(step, rows)
        self.runtime.synchronize()

    def _prepare_batch(self, jobs: Sequence[Any], rows: int) -> None:
        ids, parameters = self.ids.array(rows, self.columns), self.parameters.array(rows, 8)
        vocabulary, codebook = self.vocabularies[:2]
        # NumPy would release the GIL for each row, and then wait for the other threads to give it back.
        self.sampled.array(len(jobs) * vocabulary).data[:] = b"".join(job.sampled for job in jobs)
        ids[len(jobs) :], parameters[len(jobs) :] = 0, 1  # padding rows stay on slot 0
        for row, job in enumerate(jobs):
            ids[row] = job.ids[len(job.prompt) - 1 + job.done]
            first, rest = _parameters(job.sampling, vocabulary), _parameters(job.rest_sampling, codebook)
            parameters[row] = *first, *rest, job.penalty, job.done < MIN_FRAMES

    def _hidden(self, ids: Tensor, project: Project, *, multi_token: bool) -> Tensor:
        """Runs the talker on one position for each row."""
        starts, slots = ids[:, :KEY].T.contiguous()
        self.cache.rotary[slots] = self.model.rotary((slots - starts)[None])
        # Summed in float64, since the order of a GPU's sum depends on the number of rows.
        codes = F.embedding(ids[:, CODES:], self.code_table).sum(1, dtype=torch.float64).to(self.code_table.dtype)
        attend = functools.partial(self.cache.decode, starts=starts, slots=slots, multi_token=multi_token)
        return self.model.hidden(self.talker.embed_text(ids[:, TEXT], project) + codes, attend, project)

    def _prefill_chunk(self, rows: int) -> None:
        self._hidden(self.ids.upload(rows, self.columns), project_prefill, multi_token=True)

    def _decode_step(self, rows: int) -> None:
        """Samples each row's next frame, code by code."""
        ids, parameters = self.ids.upload(rows, self.columns), self.parameters.upload(rows, 8).split(1, dim=1)
        state = self._hidden(ids, project_decode, multi_token=False)
        noises = gumbel(ids[:, KEY], self.salts).split(self.vocabularies, dim=1)
        codes = [sample(self._first_logits(state, *parameters[6:]), noises[0], *parameters[:3])]
        for group in range(1, len(self.tables)):
            embedded = self.tables[group - 1](codes[-1])
            logits = self._predict([state, embedded] if group == 1 else [embedded], group)
            codes.append(sample(logits, noises[group], *parameters[3:6]))
        self.frames.download(torch.stack(codes, dim=1))

    def _first_logits(self, state: Tensor, penalty: Tensor, too_early: Tensor) -> Tensor:
        logits = self.logits[: len(state)].copy_(project_decode(state, self.model.head)).float()
        penalties = torch.where(self.sampled.upload(*logits.shape) > 0, penalty, 1)
        logits = torch.where(logits < 0, logits * penalties, logits / penalties)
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


def _parameters(sampling: Sampling, vocabulary: int) -> tuple[float, float, int]:
    return sampling.temperature, sampling.top_p, min(sampling.top_k or vocabulary, vocabulary)
