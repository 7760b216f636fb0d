"""Triton kernels for fused add and RMSNorm, and for SiLU gating."""

import triton
import triton.language as tl
from torch import Tensor, empty_like


@triton.jit
def _add_and_norm(
    residual: tl.tensor, update: tl.tensor, post_norm: tl.tensor, next_norm: tl.tensor, total: tl.tensor,
    normed: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
    change = tl.load(update + at, mask=inside, other=0.0).to(tl.float32)
    if post_norm is not None:
        change *= tl.rsqrt(tl.sum(change * change) / WIDTH + EPS) * tl.load(post_norm + columns, mask=inside, other=0.0)
    x += change
    norm_weight = tl.load(next_norm + columns, mask=inside, other=0.0)
    tl.store(total + at, x, mask=inside)
    tl.store(normed + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS) * norm_weight, mask=inside)


def add_and_norm(
    residual: Tensor, update: Tensor, post_norm: Tensor | None, next_norm: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    (rows, width), total, normed = residual.shape, empty_like(residual), empty_like(residual)
    block = triton.next_power_of_2(width)
    _add_and_norm[(rows,)](residual, update, post_norm, next_norm, total, normed, eps, width, block, num_warps=8)
    return total, normed


@triton.jit
def _silu_gate(both: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both + 2 * row * WIDTH + columns, mask=columns < WIDTH).to(tl.float32)
    up = tl.load(both + (2 * row + 1) * WIDTH + columns, mask=columns < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, mask=columns < WIDTH)


def silu_gate(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    _silu_gate[(rows, triton.cdiv(width, 1024))](gate_up, out, width, 1024)
    return out
