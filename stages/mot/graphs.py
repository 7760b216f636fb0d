"""CUDA graphs for passes so small that launching their kernels would take longer than running them."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from stages.execution.offload import ALIGNMENT
from stages.execution.runtime import Runtime

ARENA_BYTES = 256 * 2**20
KEPT = 128  # recordings; each size and length of prompt has its own

A = TypeVar("A")
R = TypeVar("R")


class ArenaGraphs:
    """All graphs work on copies of their inputs in one arena, so they serve any request and hold none's memory."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._recordings: dict[Hashable, tuple[list[Tensor], list[torch.cuda.CUDAGraph]]] = {}  # by last use
        self._recording, self._address_version = False, -1
        self._pool: Any = None
        if runtime.optimized and runtime.gpu:
            self._arena = torch.empty(ARENA_BYTES, dtype=torch.uint8, device=runtime.device)
            self._main, self._side = torch.cuda.Stream(), torch.cuda.Stream(priority=-1)

    def fits(self, inputs: Sequence[Tensor]) -> bool:
        return self.runtime.optimized and self.runtime.gpu and _offsets(inputs)[-1] <= ARENA_BYTES

    def run(self, name: Hashable, work: Callable[[list[Tensor]], Iterator[None]], inputs: list[Tensor]) -> list[Tensor]:
        """Copies of the inputs, after `work` has changed them in place. They last until the next call."""
        if self._address_version != self.runtime.weights.address_version:  # a graph holds the weights' addresses
            self._recordings, self._pool, self._address_version = (
                {},
                torch.cuda.graph_pool_handle(),
                self.runtime.weights.address_version,
            )
        key = name, tuple(each.shape for each in inputs)
        if key not in self._recordings and len(self._recordings) == KEPT:
            del self._recordings[next(iter(self._recordings))]
        fixed, graphs = self._recordings.pop(key) if key in self._recordings else (self._carve(inputs), [])
        for copy, each in zip(fixed, inputs, strict=True):
            copy.copy_(each)
        for graph in graphs:
            graph.replay()
        try:
            self._recordings[key] = fixed, graphs or self._record(work(fixed))
        except Exception:
            self._address_version = -1  # the pool may have ended with these graphs
            raise
        return fixed

    def map_concurrently(self, function: Callable[[A], R], items: Sequence[A]) -> list[R]:
        """In a graph, the first item's kernels run beside the others'.

        A few marker tokens must read a whole copy of the weights, which the latent tokens' products can hide.
        """
        if not self._recording:
            return [function(item) for item in items]
        self._side.wait_stream(self._main)
        with torch.cuda.stream(self._side):
            first = function(items[0])
        rest = [function(item) for item in items[1:]]
        self._main.wait_stream(self._side)
        return [first, *rest]

    def _carve(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        places = zip(inputs, _offsets(inputs), strict=False)
        return [self._arena[at : at + each.nbytes].view(each.dtype).view(each.shape) for each, at in places]

    def _record(self, work: Iterator[None]) -> list[torch.cuda.CUDAGraph]:
        """A graph for each stretch between two pauses, run at once. `torch.cuda.graph` would wait for the device."""
        graphs, more = [], True
        while more:
            graphs.append(graph := torch.cuda.CUDAGraph())
            with torch.cuda.stream(self._main), self.runtime.without_compiling():
                graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
                self._recording = True
                try:
                    more = next(work, False) is None
                finally:
                    self._recording = False
                    graph.capture_end()
            graph.replay()
        return graphs


def _offsets(inputs: Sequence[Tensor]) -> list[int]:
    return list(itertools.accumulate((-(-each.nbytes // ALIGNMENT) * ALIGNMENT for each in inputs), initial=0))
