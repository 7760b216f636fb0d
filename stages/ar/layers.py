"""The norms and activations between a decoder's matmuls, on transformers' weights. On a GPU each is one kernel."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN


def norm(x: Tensor, layer: Any) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], layer.weight, layer.variance_epsilon)


def add_and_norm(residual: Tensor, update: Tensor, next_norm: Any, post_norm: Any = None) -> tuple[Tensor, Tensor]:
    """Adds a sublayer's output, after any `post_norm`, to the residual. Returns the sum, and its `next_norm`.

    On a GPU, `update` may be a matmul's partial sums.
    """
    if residual.is_cuda:
        from stages.ar.kernels import pointwise

        norm_weight = None if post_norm is None else post_norm.weight
        return pointwise.add_and_norm(residual, update, norm_weight, next_norm.weight, next_norm.variance_epsilon)
    residual = residual + (update if post_norm is None else norm(update, post_norm))
    return residual, norm(residual, next_norm)


def gated(gate_up: Tensor, activation: str | None) -> Tensor:
    """Multiplies the activated first half by the second. With no activation, returns its input."""
    if activation is None:
        return gate_up
    if gate_up.is_cuda and activation == "silu":
        from stages.ar.kernels import pointwise

        return pointwise.silu_gate(gate_up)
    gate, up = gate_up.chunk(2, -1)
    activated: Tensor = F.silu(gate) if activation == "silu" else ACT2FN[activation](gate)
    return activated * up
