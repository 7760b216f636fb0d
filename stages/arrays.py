"""Tensors as NumPy arrays and back, bfloat16 included, so that messages need no torch."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_PINNED_BYTES = 2**25  # torch keeps a pinned block for reuse, and never gives it back


def to_array(tensor: Tensor) -> NDArray[Any]:
    if tensor.dtype == torch.bfloat16:
        return tensor.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.cpu().numpy()


def host_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy. From a GPU it is in pinned memory, which is several times as fast, unless it is large."""
    pinned = tensor.is_cuda and tensor.nbytes <= MAX_PINNED_BYTES
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=pinned).copy_(tensor.detach())


def start_download(tensor: Tensor) -> Callable[[], Tensor]:
    """Queues a copy to the host. The returned function waits for that copy, and not for work that is queued later."""
    if not tensor.is_cuda:
        copy = tensor.clone()
        return lambda: copy
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()

    def finish() -> Tensor:
        copied.synchronize()
        return copy

    return finish


def start_upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Queues a copy from the host. A plain `to` would first wait for all of the GPU's queued work."""
    return tensor if tensor.device == device else tensor.pin_memory().to(device, non_blocking=True)


def to_tensor(array: NDArray[Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.view(np.int16), device=device).view(torch.bfloat16).to(dtype)
    return torch.tensor(array.astype(np.float32), device=device).to(dtype)
