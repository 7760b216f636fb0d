"""Host buffers through which a CUDA graph reads its inputs and writes its outputs."""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.execution.runtime import Runtime


class StagingBuffer:
    """Pinned memory, whose copies to and from the device are captured in a graph.

    A step then makes two calls to torch: a replay and a sync. That matters in a process with other busy threads, since
    each call releases the GIL and has to wait for it again. The host may use the buffer only after that sync.
    """

    def __init__(self, runtime: Runtime, dtype: torch.dtype, size: int) -> None:
        self._device, self._host = runtime.device, torch.zeros(size, dtype=dtype, pin_memory=runtime.gpu)
        self._array = self._host.numpy()

    def array(self, *shape: int) -> NDArray[Any]:
        """The start of the buffer, for the host to read or write."""
        return self._array[: math.prod(shape)].reshape(shape)

    def upload(self, *shape: int) -> Tensor:
        return self._host[: math.prod(shape)].view(shape).to(self._device, non_blocking=True)

    def download(self, values: Tensor) -> None:
        self._host[: values.numel()].copy_(values.to(self._host.dtype).flatten(), non_blocking=True)
