"""Chooses the backend of `scaled_dot_product_attention`, for the calling thread alone.

torch's `sdpa_kernel` sets flags of the whole process, so it would change the results of the other stages there.
Inside a compiled function, torch's default applies.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.overrides import TorchFunctionMode


def one_off_attention(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Avoids cuDNN, whose plan for a new sequence length costs more than it saves on a single call, as in a prefill."""
    return _Backend(cudnn=False) if like.is_cuda else contextlib.nullcontext()


def repeated_attention(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Prefers cuDNN, for a sequence length that is used again at each denoising step."""
    return _Backend(cudnn=True) if like.is_cuda else contextlib.nullcontext()


class _Backend(TorchFunctionMode):
    def __init__(self, *, cudnn: bool) -> None:
        super().__init__()
        self.cudnn = cudnn

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        chooses = func is F.scaled_dot_product_attention and not torch.compiler.is_compiling()
        return (self._attend if chooses else func)(*args, **(kwargs or {}))

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        qkv = query, key, value
        params = cuda.SDPAParams(*qkv, attn_mask, dropout_p, is_causal, enable_gqa)
        if cuda.can_use_cudnn_attention(params):  # otherwise there is nothing to prefer or to avoid
            if not self.cudnn and cuda.can_use_flash_attention(params):
                return torch._scaled_dot_product_flash_attention(*qkv, dropout_p, is_causal, scale=scale)[0]
            if self.cudnn or cuda.can_use_efficient_attention(params):
                op: Any = torch._scaled_dot_product_cudnn_attention
                op = op if self.cudnn else torch._scaled_dot_product_efficient_attention
                bias = None if attn_mask is None else _as_bias(attn_mask, query, key.shape[-2])
                return op(*qkv, bias, False, dropout_p, is_causal, scale=scale)[0]
        return F.scaled_dot_product_attention(*qkv, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _as_bias(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """Returns the mask as the kernels take it: additive, with all four axes, and with aligned rows."""
    bias = query.new_zeros(*mask.shape[:-1], keys + -keys % 16)[..., :keys]
    bias = bias.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else bias.copy_(mask)
    return bias.expand(*query.shape[:-1], keys)
