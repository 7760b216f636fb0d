"""The memory-bound operations between a transformer block's matmuls, in plain torch.

`fused_kernels.py` has the same functions as one Triton kernel each, and these are its reference.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from stages.execution.quantize import Scaled, quantize_rowwise


class Modulation(NamedTuple):
    """Adaptive layer norm's parameters. `shift` and `scale` are (rows, width), and `rows` has each token's row."""

    rows: Tensor
    shift: Tensor
    scale: Tensor
    eps: float


class Residual(NamedTuple):
    """A gated residual connection. `gate` is (rows, width), and `rows` has each token's row."""

    x: Tensor
    rows: Tensor
    gate: Tensor


class QkNorm(NamedTuple):
    """The norm of each head's queries and keys: an RMS norm, or a layer norm if `centred`."""

    eps: float
    centred: bool = False
    q_weight: Tensor | None = None
    k_weight: Tensor | None = None


def activate(y: Scaled, *, gelu: bool = False, fp8: bool = False) -> Scaled:
    """Applies the pending scales, then tanh GELU and quantisation where they are asked for."""
    x = F.gelu(y.dense(), approximate="tanh") if gelu else y.dense()
    return Scaled(*quantize_rowwise(x, "fp8")) if fp8 else Scaled(x)


def add(y: Scaled, residual: Residual) -> Tensor:
    return residual.x + y.dense() * residual.gate[residual.rows]


def modulate(x: Tensor, by: Modulation, *, fp8: bool) -> Scaled:
    normed = F.layer_norm(x, x.shape[-1:], eps=by.eps)
    return activate(Scaled(normed * (1 + by.scale[by.rows]) + by.shift[by.rows]), fp8=fp8)


def add_modulate(y: Scaled, residual: Residual, by: Modulation, *, fp8: bool) -> tuple[Tensor, Scaled]:
    """Returns the result of `add`, and that of `modulate` on it."""
    x = add(y, residual)
    return x, modulate(x, by, fp8=fp8)


def norm_rope(
    qkv: Scaled,
    rotary: Tensor,
    norm: QkNorm,
    *,
    interleaved: bool,
    into: tuple[Sequence[Tensor], Tensor] | None = None,
) -> Sequence[Tensor]:
    """Applies QK-norm and RoPE to a fused projection. Returns Q, K and V, each (tokens, heads, head_dim).

    `rotary` is (tokens, 2, head_dim): cos and signed sin. RoPE pairs adjacent channels if `interleaved`, and otherwise
    the two halves of a head. `into` is three tensors to write to and return, and each token's row in them.
    """
    *qk, v = qkv.dense().unflatten(1, (3, -1, rotary.shape[2])).unbind(1)
    cos, sin = rotary.split(1, dim=1)
    results = []
    for y, weight in zip(qk, (norm.q_weight, norm.k_weight), strict=True):
        y = (F.layer_norm if norm.centred else F.rms_norm)(y, y.shape[-1:], weight, eps=norm.eps)
        partners = y.unflatten(2, (-1, 2)).flip(3) if interleaved else y.unflatten(2, (2, -1)).flip(2)
        results.append((y * cos + partners.flatten(2) * sin).to(y.dtype))
    if into is None:
        return [*results, v]
    for target, values in zip(into[0], [*results, v], strict=True):
        target[into[1]] = values
    return into[0]
