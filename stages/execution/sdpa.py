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
# cuDNN builds a plan for each new sequence length, which costs more than it saves on a single call.
NON_CUDNN_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def one_off_attention(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Selects backends for a sequence length that is used once, as in a prefill."""
    return sdpa_kernel(NON_CUDNN_BACKENDS) if like.is_cuda else contextlib.nullcontext()


def repeated_attention(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Prefers cuDNN, for a sequence length that is used again at each denoising step."""
    return sdpa_kernel(CUDNN_FIRST_BACKENDS, set_priority=True) if like.is_cuda else contextlib.nullcontext()
