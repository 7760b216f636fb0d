"""The built-in token engine: continuous batching, with sampling on the GPU and several decode steps for each sync.

A sequence gets the same tokens in any batch: its prompt is prefilled alone, and every decode kernel is batch-invariant.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stages.ar.cache import AttentionShape, KVCache, QkNorms
from stages.ar.kernels.cpu_gemm import PackedLinear
from stages.ar.layers import gated
from stages.ar.sampling import LogitsProcessor, gumbel, random_keys, sample
from stages.arrays import start_download
from stages.contract import Job
from stages.execution.cuda_graphs import CudaGraphCache
from stages.execution.runtime import Runtime
from stages.messages import Sampling

STEPS_PER_SYNC = 16  # decode steps between two syncs with the GPU, at which requests join and leave
PREFILL_ROWS = 128  # a short prompt is prefilled by a CUDA graph, in chunks of this many tokens
SHORT_PROMPT = 4 * PREFILL_ROWS  # above this, one eager pass with the library's kernels is faster


class Attend(Protocol):
    def __call__(self, layer: int, qkv: Tensor, *, norms: QkNorms = None) -> Tensor:
        """Takes a layer's index and its fused QKV, before any QK-norm and RoPE."""


class Project(Protocol):
    def __call__(self, x: Tensor, layer: Any, *, gate: str | None = None, partial: bool = False) -> Tensor:
        """Applies a linear layer.

        `gate` names the activation of a fused gate/up layer, whose halves are then multiplied. `partial` allows the
        result to be a split-K matmul's partial sums, (splits, tokens, outputs), which `Attend` and `add_and_norm` take.
        """


class Decoder(Protocol):
    """What the engine needs of a model."""

    shape: AttentionShape
    head: nn.Linear  # its outputs are the ids that may be sampled

    def rotary(self, positions: Tensor) -> Tensor:
        """Returns RoPE's cos and sin, (tokens, 2, rotary_dim) in float32, for positions (axes, tokens)."""

    def hidden(self, tokens: Tensor, attend: Attend, project: Project) -> Tensor:
        """Returns the last hidden states, after the final norm.

        Attention and linear layers go through the callbacks.
        """


@dataclass(kw_only=True, eq=False)
class TokenJob(Job):
    """One sequence to generate. `total` is the most tokens to generate, and `done` counts those so far."""

    prompt: NDArray[np.int64]
    positions: NDArray[np.int64]  # (RoPE axes, prompt length + total)
    sampling: Sampling
    seed: int
    processors: Sequence[LogitsProcessor] = ()  # applied in order to the logits of each token that is generated
    cache_salt: bytes = b""  # a digest of any other input that its keys and values depend on, such as an encoder's
    cached_tokens: int = 0  # of its prompt, those that were in the cache when it started
    start: int | None = None  # its first slot in the cache
    began: float | None = None  # the time of its first decode step

    @property
    def length(self) -> int:
        return len(self.prompt) + self.total


def project_prefill(x: Tensor, layer: Any, *, gate: str | None = None, partial: bool = False) -> Tensor:
    return gated(layer(x), gate)


def project_decode(x: Tensor, layer: Any, *, gate: str | None = None, partial: bool = False) -> Tensor:
    """Applies a linear layer batch-invariantly: a row's result does not depend on the other rows or their number."""
    if isinstance(layer, PackedLinear):
        return gated(layer.decode(x), gate)
    if not x.is_cuda:
        return gated(torch.cat([layer(row) for row in x.split(1)]) if len(x) > 1 else layer(x), gate)
    from stages.ar.kernels.gemm import matmul

    y = matmul(x, layer.weight, getattr(layer, "scale", None), layer.bias, gated=gate == "silu", partial=partial)
    return y if gate == "silu" else gated(y, gate)


@contextlib.contextmanager
def _failing_alone(job: TokenJob) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        job.fail(error)


def _process(job: TokenJob, logits: Tensor) -> Tensor:
    with _failing_alone(job):
        for processor in () if job.failure else job.processors:
            logits = processor(logits)
    return logits


def _accept(jobs: Iterable[TokenJob], tokens: Tensor) -> None:
    for job, token in zip(jobs, tokens.tolist(), strict=True):
        with _failing_alone(job):
            for processor in () if job.failure else job.processors:
                processor.accept(token)


class TokenEngine:
    """Gives each job memory of its own, and prefills its prompt at once. `PagedEngine` shares prefixes."""

    cache_type: type[KVCache] = KVCache

    def __init__(self, model: Decoder, runtime: Runtime, *, max_batch: int, capacity: int) -> None:
        self.model, self.runtime, self.max_batch = model, runtime, max_batch
        self.cache = self.cache_type(model.shape, capacity, runtime)
        # Indexed by cache slot: the token there, and the random key that samples the next token.
        self.tokens, self.keys = torch.zeros(2, self.cache.slots, dtype=torch.int64, device=runtime.device)
        self.salts = runtime.tensor(random_keys([0, 1], model.head.out_features))
        self.window = 1 + runtime.options.speculative_tokens
        # The batch sizes that have a CUDA graph.
        self.sizes = sorted({min(size, max_batch) for size in (1, 2, 4, *range(8, max_batch + 8, 8))})
        self.padded = runtime.gpu  # whether a batch is padded to the next of those sizes
        # Static inputs of the CUDA graphs, indexed by batch row. Padding rows stay on slot 0.
        rows = max(max_batch, self.window)
        self.starts, self.slots, self.last_slots = (self.tokens.new_zeros(rows) for _ in range(3))
        self.settings = torch.ones(rows, 3, device=runtime.device)
        self.logits = torch.empty(rows, len(self.salts), dtype=runtime.dtype, device=runtime.device)
        self.prefill_indices = self.tokens.new_zeros(2, PREFILL_ROWS)  # each row's start, and its slot
        self.passes = 0
        self._graphs = CudaGraphCache(runtime)

    def has_room(self, job: TokenJob) -> bool:
        return self.cache.find(job.length) is not None

    def admit(self, job: TokenJob) -> slice:
        """Allocates the job's slots and uploads its prompt. Returns the slots to prefill."""
        slots = self._allocate(job, job.seed % 2**64)
        self.tokens[slots.start : slots.stop + 1] = self.runtime.tensor(job.prompt)
        return slots

    def prefill(self, job: TokenJob) -> None:
        slots = self.admit(job)
        if self.padded and slots.stop - slots.start <= SHORT_PROMPT:
            for first in range(slots.start, slots.stop, PREFILL_ROWS):
                self._prefill_in_graph(slots.start, slice(first, slots.stop))
        elif slots.stop > slots.start:
            self._prefill_eagerly(slots.start, slots)

    def decode(self, jobs: Sequence[TokenJob], limit: int = STEPS_PER_SYNC) -> None:
        """Runs up to `limit` decode steps with one sync. Each step adds at least one token to each job."""
        began = time.monotonic()
        self._decode(jobs, limit)
        for job in jobs if limit > 1 else ():  # with a limit of 1, the step loop's own timing is exact
            job.began = job.began or began
            job.token_s = (time.monotonic() - job.began) / job.done

    def _decode(self, jobs: Sequence[TokenJob], limit: int) -> None:
        left = min(job.total - job.done for job in jobs)
        processed = {row: job for row, job in enumerate(jobs) if job.processors}
        if len(jobs) == 1 and self.window > 1 and not processed:
            self._prepare_batch([jobs[0]] * self.window, self.window)
            first = int(self.slots[0])
            self._run_steps(self._speculate, self.window, min(limit, -(-left // self.window)))
            jobs[0].done += int(self.slots[0]) - first
            return
        rows = min(size for size in self.sizes if size >= len(jobs)) if self.padded else len(jobs)
        self._prepare_batch(jobs, rows)
        for job in jobs:  # before the steps, in which a job that fails sets its own
            job.done += min(limit, left)
        if processed:
            self._run_processed_steps(processed, rows, min(limit, left))
        else:
            self._run_steps(self._decode_step, rows, min(limit, left))
        self.runtime.synchronize()

    def _run_processed_steps(self, jobs: Mapping[int, TokenJob], rows: int, count: int) -> None:
        """After each step, samples these rows of the batch again, from their processed logits and the same noise.

        The host reads a step's tokens and runs the processors while the GPU is already in the next step.
        """
        index, pending = self.runtime.tensor(list(jobs)), None
        slots, settings = self.slots[index], self.settings[index].split(1, dim=1)
        for _ in range(count):
            self._run_steps(self._decode_step, rows, 1)
            if pending is not None:
                _accept(jobs.values(), pending())
            logits = torch.stack([*map(_process, jobs.values(), self.logits[index].float())])
            tokens = sample(logits, gumbel(self.keys[slots], self.salts), *settings)
            slots += 1
            self.tokens[slots], pending = tokens, start_download(tokens)
        if pending is not None:
            _accept(jobs.values(), pending())

    def generated(self, job: TokenJob) -> NDArray[np.int64]:
        first = (job.start or 0) + len(job.prompt)
        return self.tokens[first : first + job.done].cpu().numpy().copy()

    def free(self, job: TokenJob) -> None:
        if job.start is not None:
            self.cache.free(job.start)
            job.start = None

    def capture(self) -> None:
        """Compiles the kernels, and captures every CUDA graph."""
        self.prefill_indices.zero_()
        self._graphs.capture(self._prefill_step)
        self.capture_decode()

    def capture_decode(self) -> None:
        """Compiles the decode step and captures its CUDA graph for each batch size, largest first."""
        steps = [(self._decode_step, size) for size in self.sizes[::-1]]
        if self.window > 1:
            steps.append((self._speculate, self.window))
        for step, rows in steps:
            self._prepare_batch([], rows)
            self._graphs.capture(step, rows)

    def _allocate(self, job: TokenJob, seed: int) -> slice:
        """Reserves the KV cache for the job's full length, and fills in its sampling keys and RoPE tables.

        Returns the slots of the prompt but for its last token, which is the input of the first decode step.
        """
        start = job.start = self._reserve(job)
        last, end, upload = start + len(job.prompt) - 1, start + job.length, self.runtime.tensor
        self.keys[last : end - 1] = upload(random_keys(seed, job.total))
        self.cache.rotary[self.cache.locate(slice(start, end))] = self.model.rotary(upload(job.positions))
        return slice(start, last)

    def _reserve(self, job: TokenJob) -> int:
        return self.cache.allocate(job.length)

    def _prefill_in_graph(self, start: int, slots: slice) -> None:
        """Prefills up to `PREFILL_ROWS` slots of the sequence at `start`. The decode kernels do it, row by row."""
        chunk = slots.start + np.arange(PREFILL_ROWS)
        indices = np.stack([np.full_like(chunk, start), chunk]) * (chunk < slots.stop)
        self.prefill_indices.copy_(torch.from_numpy(indices))
        self._graphs.run(self._prefill_step)

    def _prefill_eagerly(self, start: int, slots: slice) -> None:
        """Prefills these slots of the sequence at `start`. The library's kernels round by the number of slots."""
        attend = functools.partial(self.cache.prefill, start=start, cached=slots.start - start)
        self.model.hidden(self.tokens[slots], attend, project_prefill)

    def _run_steps(self, step: Callable[[int], None], rows: int, count: int) -> None:
        self.passes += count
        self._graphs.run(step, rows, count=count)

    def _prepare_batch(self, jobs: Sequence[TokenJob], rows: int) -> None:
        """Copies the jobs' slots and sampling parameters into the static input buffers."""
        indices, settings = np.zeros((3, rows), np.int64), np.ones((rows, 3), np.float32)
        vocabulary = len(self.salts)
        for row, job in enumerate(jobs):
            start, sampling = job.start or 0, job.sampling
            indices[:, row] = start, start + len(job.prompt) - 1 + job.done, start + job.length - 2
            settings[row] = sampling.temperature, sampling.top_p, min(sampling.top_k or vocabulary, vocabulary)
        buffers = self.starts, self.slots, self.last_slots, self.settings
        for buffer, values in zip(buffers, (*indices, settings), strict=True):
            buffer[:rows].copy_(torch.from_numpy(values))

    def _prefill_step(self) -> None:
        """Caches the keys and values of one chunk of a prompt."""
        starts, slots = self.prefill_indices
        attend = functools.partial(self.cache.decode, starts=starts, slots=slots, multi_token=True)
        self.model.hidden(self.tokens[slots], attend, project_decode)

    def _sample_next(self, slots: Tensor, *, multi_token: bool) -> Tensor:
        """Runs the model on the tokens in these slots, and samples the next token for each."""
        rows = len(slots)
        attend = functools.partial(self.cache.decode, starts=self.starts[:rows], slots=slots, multi_token=multi_token)
        hidden = self.model.hidden(self.tokens[slots], attend, project_decode)
        logits = self.logits[:rows].copy_(project_decode(hidden, self.model.head))
        return sample(logits, gumbel(self.keys[slots], self.salts), *self.settings[:rows].split(1, dim=1))

    def _decode_step(self, rows: int) -> None:
        """Decodes one token for each row, and moves the row on to the next slot."""
        slots = self.slots[:rows]
        self.tokens[slots + 1] = self._sample_next(slots, multi_token=False)
        torch.minimum(slots + 1, self.last_slots[:rows], out=slots)

    def _speculate(self, rows: int) -> None:
        """One step of Jacobi speculative decoding: verifies the previous step's draft tokens for a single job.

        Each slot's sampling noise is fixed by its key, so an accepted draft is exactly the token that plain decoding
        would sample.
        """
        newest, last = self.slots[:1], self.last_slots[:1]
        ahead = torch.minimum(newest + torch.arange(2 * rows, device=newest.device), last)
        guesses, sampled = self.tokens[ahead[1:rows]], self._sample_next(ahead[:rows], multi_token=True)
        self.tokens[ahead + 1] = torch.cat([sampled, sampled[-1:].expand(rows)])
        torch.minimum(newest + 1 + (sampled[:-1] == guesses).cumprod(0).sum(), last + 1, out=newest)
