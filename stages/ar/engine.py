"""Decodes many sequences at once. All that a token needs stays on the device between bursts."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from stages.ar.cache import KVCache, Shape
from stages.ar.sampling import gumbel, random_keys, sample
from stages.contract import Job
from stages.messages import Sampling
from stages.runtime import Runtime

BURST = 16  # tokens between two waits for the device; requests join and leave between bursts

Attend = Callable[[int, Tensor], Tensor]  # a layer's index and its (tokens, q + k + v), unrotated
Project = Callable[[Tensor, nn.Linear], Tensor]


class Decoder(Protocol):
    """What the engine needs of a model."""

    shape: Shape
    head: nn.Linear  # its outputs are the ids that may be sampled

    def rotary(self, positions: Tensor) -> Tensor:
        """Cos and sin, (tokens, 2, rotary_dim) in float32, for positions (axes, tokens)."""

    def hidden(self, tokens: Tensor, attend: Attend, project: Project) -> Tensor:
        """The final, normalised states of these tokens."""


@dataclass(kw_only=True, eq=False)
class TokenJob(Job):
    prompt: NDArray[np.int64]
    positions: NDArray[np.int64]  # (axes, prompt and all tokens to come)
    sampling: Sampling
    seed: int
    start: int | None = None  # its first slot in the cache

    @property
    def length(self) -> int:
        return len(self.prompt) + self.total


def project_prompt(x: Tensor, layer: nn.Linear) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def project_batch(x: Tensor, layer: nn.Linear) -> Tensor:
    if len(x) > 1 and not x.is_cuda:  # row by row, so that company cannot change the rounding
        return torch.cat([project_prompt(row, layer) for row in x.split(1)])
    if len(x) == 1 and x.is_cuda:
        from stages.ar.kernels import matvec

        return matvec(x, layer.weight, layer.bias)
    return project_prompt(x, layer)


class TokenEngine:
    def __init__(self, model: Decoder, runtime: Runtime, *, max_rows: int, capacity: int) -> None:
        self.model, self.runtime, self.max_rows = model, runtime, max_rows
        self.cache = KVCache(model.shape, capacity, runtime)
        # By slot: the token there, and the key that samples the token after it.
        self.tokens, self.keys = torch.zeros(2, self.cache.slots, dtype=torch.int64, device=runtime.device)
        self.salts = runtime.tensor(random_keys([0, 1], model.head.out_features))
        # By row. Padding rows rest on slot 0, with a stride of 0.
        self.starts, self.slots, self.strides = (self.tokens.new_zeros(max_rows) for _ in range(3))
        self.settings = torch.ones(max_rows, 3, device=runtime.device)
        self.logits = torch.empty(max_rows, len(self.salts), dtype=runtime.dtype, device=runtime.device)
        self._gumbel = runtime.compile(gumbel, rows=1)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}

    def has_room(self, job: TokenJob) -> bool:
        return self.cache.find(job.length) is not None

    def prefill(self, job: TokenJob) -> None:
        """Caches all of the prompt but its last token, which the first decode step takes."""
        start = job.start = self.cache.claim(job.length)
        last, end, upload = start + len(job.prompt) - 1, start + job.length, self.runtime.tensor
        self.tokens[start : last + 1] = upload(job.prompt)
        self.keys[last : end - 1] = upload(random_keys(job.seed % 2**64, job.total))
        self.cache.rotary[start:end] = self.model.rotary(upload(job.positions))
        if last > start:
            self.model.hidden(
                self.tokens[start:last], functools.partial(self.cache.prefill, start=start), project_prompt
            )

    def decode(self, jobs: Sequence[TokenJob], limit: int = BURST) -> None:
        """Adds up to `limit` tokens to each job, and waits for the device once."""
        count = min(limit, *(job.total - job.done for job in jobs))
        rows = min((size for size in self._graphs if size >= len(jobs)), default=len(jobs))
        self._seat(jobs, rows)
        for _ in range(count):
            if self._graphs:
                self._graphs[rows].replay()
            else:
                self._advance(rows)
        self.runtime.wait()
        for job in jobs:
            job.done += count

    def generated(self, job: TokenJob) -> NDArray[np.int64]:
        first = (job.start or 0) + len(job.prompt)
        return self.tokens[first : first + job.done].cpu().numpy().copy()

    def free(self, job: TokenJob) -> None:
        if job.start is not None:
            self.cache.free(job.start)
            job.start = None

    def capture(self) -> None:
        """Records one decode step as a CUDA graph, for each of a ladder of batch sizes."""
        sizes = {min(size, self.max_rows) for size in (1, 2, 4, *range(8, self.max_rows + 8, 8))}
        pool = torch.cuda.graph_pool_handle()
        for rows in sorted(sizes, reverse=True):
            self._seat([], rows)
            self._advance(rows)  # compiles, which may not happen during capture
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                self._advance(rows)
            self._graphs[rows] = graph

    def _seat(self, jobs: Sequence[TokenJob], rows: int) -> None:
        places, settings = np.zeros((3, rows), np.int64), np.ones((rows, 3), np.float32)
        vocabulary = len(self.salts)
        for row, job in enumerate(jobs):
            start, sampling = job.start or 0, job.sampling
            places[:, row] = start, start + len(job.prompt) - 1 + job.done, 1
            settings[row] = sampling.temperature, sampling.top_p, min(sampling.top_k or vocabulary, vocabulary)
        for buffer, values in zip(
            (self.starts, self.slots, self.strides, self.settings), (*places, settings), strict=True
        ):
            buffer[:rows].copy_(torch.from_numpy(values))

    def _advance(self, rows: int) -> None:
        """Feeds each row its newest token and writes the next one behind it."""
        slots = self.slots[:rows]
        attend = functools.partial(self.cache.decode, starts=self.starts[:rows], slots=slots)
        hidden = self.model.hidden(self.tokens[slots], attend, project_batch)
        logits = self.logits[:rows].copy_(project_batch(hidden, self.model.head))
        noise = self._gumbel(self.keys[slots], self.salts)
        self.tokens[slots + 1] = sample(logits, noise, *self.settings[:rows].split(1, dim=1))
        slots += self.strides[:rows]
