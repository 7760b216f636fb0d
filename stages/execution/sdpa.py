"""Chooses the backends of `scaled_dot_product_attention`."""

import contextlib
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

CUDNN_FIRST_BACKENDS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
# Not cuDNN: it plans anew for each length, and every prompt has another.
NON_CUDNN_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def one_off_attention(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Picks kernels for lengths that will not come again."""
    return sdpa_kernel(NON_CUDNN_BACKENDS) if like.is_cuda else contextlib.nullcontext()


def repeated_attention(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Picks kernels for lengths that come again at each step, which repays cuDNN's planning."""
    return sdpa_kernel(CUDNN_FIRST_BACKENDS, set_priority=True) if like.is_cuda else contextlib.nullcontext()
