"""Triton kernels for fused add and RMSNorm, and for SiLU gating."""

import triton
import triton.language as tl
from torch import Tensor, empty_like

from stages.ar.kernels import pdl


@triton.jit
def load_sum(pointers: tl.tensor, mask: tl.tensor, stride: int, PARTS: tl.constexpr) -> tl.tensor:
    """Loads the partial sums of a split-K matmul, and adds them in a fixed order."""
    total = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride, mask=mask, other=0.0)
    return total


@triton.jit
def _add_and_norm(
    residual: tl.tensor, update: tl.tensor, post_norm: tl.tensor, next_norm: tl.tensor, total: tl.tensor,
    normed: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl.launch_next(PDL)
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    next_weight = tl.load(next_norm + columns, mask=inside, other=0.0)
    if post_norm is not None:
        post_weight = tl.load(post_norm + columns, mask=inside, other=0.0)
    pdl.wait(PDL)
    x = tl.load(residual + at, mask=inside, other=0.0).to(tl.float32)
    change = load_sum(update + at, inside, tl.num_programs(0) * WIDTH, PARTS)
    if post_norm is not None:
        change *= tl.rsqrt(tl.sum(change * change) / WIDTH + EPS) * post_weight
    x += change
    tl.store(total + at, x, mask=inside)
    tl.store(normed + at, x * tl.rsqrt(tl.sum(x * x) / WIDTH + EPS) * next_weight, mask=inside)


def add_and_norm(
    residual: Tensor, update: Tensor, post_norm: Tensor | None, next_norm: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    (rows, width), total, normed = residual.shape, empty_like(residual), empty_like(residual)
    block, parts = triton.next_power_of_2(width), update.numel() // residual.numel()
    _add_and_norm[(rows,)](
        residual, update, post_norm, next_norm, total, normed, eps, width, block, parts,
        num_warps=16, **pdl.options(residual.device),
    )  # fmt: skip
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
