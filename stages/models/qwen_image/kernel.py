"""QK-norm, RoPE and scatter in one Triton kernel. torch.compile makes three, which take over four times as long."""

import math

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _norm_rope(
    y: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, EPS: tl.constexpr, H: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    y = y.to(tl.float32)
    y *= tl.rsqrt(tl.sum(y * y, 1) / D + EPS)[:, None] * tl.load(weight + tl.arange(0, D))[None, :]
    even, odd = tl.split(tl.reshape(y, (H, D // 2, 2)))
    return y * cos + tl.reshape(tl.join(odd, even), (H, D)) * sin


@triton.jit
def _norm_rope_scatter(
    qkv: tl.tensor, indices: tl.tensor, rotary: tl.tensor, q_weight: tl.tensor, k_weight: tl.tensor,
    q: tl.tensor, k: tl.tensor, v: tl.tensor, EPS: tl.constexpr, HEADS: tl.constexpr, H: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    row, d = tl.program_id(0).to(tl.int64), tl.arange(0, D)[None, :]
    within = (tl.program_id(1) * H + tl.arange(0, H))[:, None] * D + d
    source, target = qkv + row * 3 * HEADS * D + within, tl.load(indices + row) * HEADS * D + within
    cos, sin = tl.load(rotary + row * 2 * D + d), tl.load(rotary + (row * 2 + 1) * D + d)
    tl.store(q + target, _norm_rope(tl.load(source), q_weight, cos, sin, EPS, H, D))
    tl.store(k + target, _norm_rope(tl.load(source + HEADS * D), k_weight, cos, sin, EPS, H, D))
    tl.store(v + target, tl.load(source + 2 * HEADS * D))


def norm_rope_scatter(
    qkv: Tensor, indices: Tensor, rotary: Tensor, weights: list[Tensor], into: list[Tensor], eps: float
) -> None:
    heads, width = into[0].shape[1:]
    group = math.gcd(heads, 8)
    _norm_rope_scatter[(len(qkv), heads // group)](qkv, indices, rotary, *weights, *into, eps, heads, group, width)
