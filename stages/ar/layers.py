"""The steps between a decoder's products, over transformers' layers. On a GPU each is one kernel."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN


def norm(x: Tensor, layer: Any) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], layer.weight, layer.variance_epsilon)


def add_and_norm(stream: Tensor, update: Tensor, before_next: Any, after: Any = None) -> tuple[Tensor, Tensor]:
    """Ends one sublayer, with its closing norm if it has one, and begins the next."""
    if stream.is_cuda:
        from stages.ar import pointwise

        gain = None if after is None else after.weight
        return pointwise.add_and_norm(stream, update, gain, before_next.weight, before_next.variance_epsilon)
    stream = stream + (update if after is None else norm(update, after))
    return stream, norm(stream, before_next)


def gated(gate_up: Tensor, activation: str) -> Tensor:
    if gate_up.is_cuda and activation == "silu":
        from stages.ar import pointwise

        return pointwise.silu_gate(gate_up)
    gate, up = gate_up.chunk(2, -1)
    activated: Tensor = F.silu(gate) if activation == "silu" else ACT2FN[activation](gate)
    return activated * up
