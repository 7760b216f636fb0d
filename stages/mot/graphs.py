"""CUDA graphs for small denoising steps, whose kernels take longer to launch than to run."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from stages.execution.cuda_graphs import CudaGraphCache
from stages.execution.offload import ALIGNMENT
from stages.execution.runtime import Runtime

ARENA_BYTES = 256 * 2**20
MAX_CACHED_SHAPES = 128  # each image size needs its own graphs, for each number of CFG branches and range of blocks

A = TypeVar("A")
R = TypeVar("R")


class ArenaGraphs:
    """Copies the inputs into one static buffer, the arena, so that a graph serves any request of the same shapes."""

    def __init__(self, runtime: Runtime) -> None:
        self.enabled = runtime.optimized and runtime.gpu
        self._cache = CudaGraphCache(runtime, MAX_CACHED_SHAPES)
        if self.enabled:
            self._arena = torch.empty(ARENA_BYTES, dtype=torch.uint8, device=runtime.device)
            self._main, self._side = torch.cuda.Stream(), torch.cuda.Stream(priority=-1)

    def fits(self, inputs: Sequence[Tensor]) -> bool:
        return self.enabled and _offsets(inputs)[-1] <= ARENA_BYTES

    def run(self, name: Hashable, work: Callable[[list[Tensor]], Iterator[None]], inputs: list[Tensor]) -> list[Tensor]:
        """Returns the inputs' copies, which `work` has changed in place. They are valid until the next call."""
        copies = [
            self._arena[at : at + each.nbytes].view(each.dtype).view(each.shape).copy_(each)
            for each, at in zip(inputs, _offsets(inputs), strict=False)
        ]
        self._cache.run_piecewise((name, tuple(each.shape for each in inputs)), lambda: work(copies), self._main)
        return copies

    def map_concurrently(self, function: Callable[[A], R], items: Sequence[A]) -> list[R]:
        """Like `map`, but in a graph the first item's kernels run on a second CUDA stream.

        The text expert reads all of its weights for a few marker tokens, and the latent expert's matmuls can hide that.
        """
        if not self._cache.capturing:
            return [function(item) for item in items]
        self._side.wait_stream(self._main)
        with torch.cuda.stream(self._side):
            first = function(items[0])
        rest = [function(item) for item in items[1:]]
        self._main.wait_stream(self._side)
        return [first, *rest]


def _offsets(inputs: Sequence[Tensor]) -> list[int]:
    return list(itertools.accumulate((-(-each.nbytes // ALIGNMENT) * ALIGNMENT for each in inputs), initial=0))
