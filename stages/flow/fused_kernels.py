"""The functions of `fused_ops.py` as Triton kernels, which read each input once and write each output once.

A program holds a whole token in registers, so a norm and the quantisation after it share one pass. torch.compile makes
a pass for each reduction. No kernel is tuned by timing, so the results are the same after a restart.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.execution.quantize import Scaled
from stages.flow import fused_ops
from stages.flow.fused_ops import Modulation, QkNorm, Residual


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, 0.0).to(tl.float32)


@triton.jit
def _load_scaled(
    y: tl.tensor, token_scale: tl.tensor, column_scale: tl.tensor, bias: tl.tensor,
    token: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    mask = columns < WIDTH
    values = tl.load(y + token * WIDTH + columns, mask, 0.0, eviction_policy="evict_first").to(tl.float32)
    if token_scale is not None:
        values *= tl.load(token_scale + token)
    if column_scale is not None:
        values *= _load(column_scale + columns, mask)
    if bias is not None:
        values += _load(bias + columns, mask)
    return values


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """The hardware's tanh is good to 11 bits, and keeps this kernel memory-bound."""
    inner = x * (0.7978845608 + 0.0356774081 * x * x)
    tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, is_pure=True, pack=1)
    return 0.5 * x * tanh + 0.5 * x


@triton.jit
def _per_token(
    y: tl.tensor, token_scale: tl.tensor, column_scale: tl.tensor, bias: tl.tensor,
    x: tl.tensor, gate_rows: tl.tensor, gate: tl.tensor, gate_stride: int, summed: tl.tensor,
    rows: tl.tensor, shift: tl.tensor, scale: tl.tensor, EPS: tl.constexpr, stride: int,
    out: tl.tensor, out_scale: tl.tensor, GELU: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """GELU, a gated residual, adaptive layer norm and quantisation. A part whose tensors are None is compiled out."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    own, mask = token * WIDTH + columns, columns < WIDTH
    values = _load_scaled(y, token_scale, column_scale, bias, token, columns, WIDTH)
    if GELU:
        values = _gelu(values)
    if x is not None:
        values = _load(x + own, mask) + values * _load(gate + tl.load(gate_rows + token) * gate_stride + columns, mask)
        tl.store(summed + own, values, mask)
    if rows is not None:
        at = tl.load(rows + token) * stride + columns
        values = tl.where(mask, values - tl.sum(values) / WIDTH, 0.0)
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + EPS)
        values = values * (1 + _load(scale + at, mask)) + _load(shift + at, mask)
    if out_scale is not None:
        step = tl.maximum(tl.max(tl.abs(values)), 1e-12) / 448
        tl.store(out_scale + token, step)
        values *= 1 / step
    if out is not None:
        tl.store(out + own, values, mask)


def _launch(
    y: Scaled,
    residual: Residual | None,
    summed: Tensor | None,
    by: Modulation | None,
    out: Scaled | None,
    *,
    gelu: bool,
) -> None:
    tokens, width = y.values.shape
    block = triton.next_power_of_2(width)
    _per_token[(tokens,)](
        *y,
        *((*residual, residual.gate.stride(0)) if residual else (None, None, None, 0)),
        summed,
        *((*by, by.shift.stride(0)) if by else (None, None, None, None, 0)),
        *(out[:2] if out else (None, None)),
        *(gelu, width, block),
        num_warps=min(max(block // 1024, 4), 16),
    )


def _empty(like: Tensor, *, fp8: bool) -> Scaled:
    if not fp8:
        return Scaled(torch.empty_like(like))
    return Scaled(torch.empty_like(like, dtype=torch.float8_e4m3fn), like.new_empty(len(like), 1, dtype=torch.float32))


def activate(y: Scaled, *, gelu: bool = False, fp8: bool = False) -> Scaled:
    if not (gelu or fp8) and y.column_scale is None:
        return y
    _launch(y, None, None, None, out := _empty(y.values, fp8=fp8), gelu=gelu)
    return out


def add(y: Scaled, residual: Residual) -> Tensor:
    _launch(y, residual, summed := torch.empty_like(residual.x), None, None, gelu=False)
    return summed


def modulate(x: Tensor, by: Modulation, *, fp8: bool) -> Scaled:
    _launch(Scaled(x), None, None, by, out := _empty(x, fp8=fp8), gelu=False)
    return out


def add_modulate(y: Scaled, residual: Residual, by: Modulation, *, fp8: bool) -> tuple[Tensor, Scaled]:
    summed, out = torch.empty_like(residual.x), _empty(residual.x, fp8=fp8)
    _launch(y, residual, summed, by, out, gelu=False)
    return summed, out


@triton.jit
def _norm_rope(
    qkv: tl.tensor, token_scale: tl.tensor, column_scale: tl.tensor, bias: tl.tensor, rotary: tl.tensor,
    q_weight: tl.tensor, k_weight: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, indices: tl.tensor,
    EPS: tl.constexpr, CENTRED: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    """One token and `GROUP` heads."""
    token = tl.program_id(0).to(tl.int64)
    columns = (tl.program_id(1) * GROUP + tl.arange(0, GROUP))[:, None] * D + tl.arange(0, D)[None, :]
    d = columns % D  # each head loads the tables itself, since a broadcast would go through shared memory
    target = (token if indices is None else tl.load(indices + token)) * HEADS * D + columns
    cos, sin = tl.load(rotary + token * 2 * D + d), tl.load(rotary + (token * 2 + 1) * D + d)
    queries = _load_scaled(qkv, token_scale, column_scale, bias, token, columns, 3 * HEADS * D)
    keys = _load_scaled(qkv, token_scale, column_scale, bias, token, HEADS * D + columns, 3 * HEADS * D)
    if v is not None:
        values = _load_scaled(qkv, token_scale, column_scale, bias, token, 2 * HEADS * D + columns, 3 * HEADS * D)
        tl.store(v + target, values)
    tl.store(q + target, _rotate(_norm(queries, q_weight, d, EPS, CENTRED), cos, sin, INTERLEAVED, GROUP, D))
    tl.store(k + target, _rotate(_norm(keys, k_weight, d, EPS, CENTRED), cos, sin, INTERLEAVED, GROUP, D))


@triton.jit
def _norm(y: tl.tensor, weight: tl.tensor, d: tl.tensor, EPS: tl.constexpr, CENTRED: tl.constexpr) -> tl.tensor:
    D: tl.constexpr = y.shape[1]
    if CENTRED:
        y -= tl.sum(y, 1)[:, None] / D
    y *= tl.rsqrt(tl.sum(y * y, 1) / D + EPS)[:, None]
    if weight is not None:
        y *= tl.load(weight + d)
    return y


@triton.jit
def _rotate(
    y: tl.tensor, cos: tl.tensor, sin: tl.tensor, INTERLEAVED: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    if INTERLEAVED:
        even, odd = tl.split(tl.reshape(y, (GROUP, D // 2, 2)))
        partners = tl.reshape(tl.join(odd, even), (GROUP, D))
    else:
        partners = tl.reshape(tl.flip(tl.reshape(y, (GROUP, 2, D // 2)), 1), (GROUP, D))
    return y * cos + partners * sin


def norm_rope(
    qkv: Scaled,
    rotary: Tensor,
    norm: QkNorm,
    *,
    interleaved: bool,
    into: tuple[Sequence[Tensor], Tensor] | None = None,
) -> Sequence[Tensor]:
    tokens, width = len(rotary), rotary.shape[2]
    if width.bit_count() != 1:
        return fused_ops.norm_rope(qkv, rotary, norm, interleaved=interleaved, into=into)
    heads = qkv.values.shape[1] // (3 * width)
    keeps_v = into is None and qkv.column_scale is None  # V then needs no copy
    outs, indices = into or ([qkv.values.new_empty(tokens, heads, width) for _ in range(3 - keeps_v)], None)
    group = math.gcd(heads, 8)
    _norm_rope[(tokens, heads // group)](
        *(*qkv, rotary, norm.q_weight, norm.k_weight, *outs[:2], None if keeps_v else outs[2], indices),
        *(norm.eps, norm.centred, interleaved, heads, group, width),
    )
    return [*outs, qkv.values.unflatten(1, (3, heads, width))[:, 2]] if keeps_v else outs
