"""CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch

from stages.execution.runtime import Runtime


class Graphs:
    """Runs functions of fixed buffers as CUDA graphs, one for each function and sizes, if the runtime is tuned."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._graphs: dict[tuple[Callable[..., None], tuple[int, ...]], torch.cuda.CUDAGraph] = {}
        self._pool: Any = None
        self._address_version = -1  # of the weights, when the graphs were recorded

    def capture(self, function: Callable[..., None], *sizes: int) -> None:
        function(*sizes)  # compiles, which may not happen during capture
        self.run(function, *sizes, count=0)

    def run(self, function: Callable[..., None], *sizes: int, count: int = 1) -> None:
        if not self.runtime.optimized:
            for _ in range(count):
                function(*sizes)
            return
        if self._address_version != self.runtime.weights.address_version:  # a graph holds the weights' addresses
            self._graphs, self._pool, self._address_version = (
                {},
                torch.cuda.graph_pool_handle(),
                self.runtime.weights.address_version,
            )
        if (function, sizes) not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                function(*sizes)
            self._graphs[function, sizes] = graph
        for _ in range(count):
            self._graphs[function, sizes].replay()
