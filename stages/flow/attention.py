"""A denoiser's attention."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from stages.execution.sdpa import repeated_attention


def attend(q: Tensor, k: Tensor, v: Tensor, into: Sequence[Tensor]) -> None:
    """All are (tokens, heads, head_dim). `into` is one tensor, or two that take the first tokens and the rest."""
    q, k, v = (each[None].transpose(1, 2) for each in (q, k, v))
    with repeated_attention(q):
        attn_out = F.scaled_dot_product_attention(q, k, v)
    split_into(attn_out[0].transpose(0, 1), into)


def split_into(values: Tensor, into: Sequence[Tensor]) -> None:
    for part, target in zip(values.split([len(each) for each in into]), into, strict=True):
        target.copy_(part)
