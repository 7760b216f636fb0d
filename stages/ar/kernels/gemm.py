"""The Triton matmul for decode steps, which are memory-bound. 8-bit weights are dequantised as they are read.

It is batch-invariant: the order of the reduction depends only on the layer's shape, so a token gets the same bits in
any batch. cuBLAS picks its kernel, and with it that order, by the number of tokens.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.ar.kernels import pdl


@triton.jit
def _unpack_fp8(w: tl.tensor) -> tl.tensor:
    """Returns fp8 (E4M3) values times 2**-120 in bfloat16, exactly. Moving the bits is faster than a conversion."""
    return tl.inline_asm_elementwise(
        """{ .reg .b32 a, b;
        prmt.b32 a, $2, 0, 0x9180; prmt.b32 b, $2, 0, 0xB3A2;
        shl.b32 a, a, 4; shl.b32 b, b, 4;
        and.b32 $0, a, 0x87F087F0; and.b32 $1, b, 0x87F087F0; }""",
        "=r,=r,r", [w.to(tl.int8, bitcast=True)], tl.bfloat16, is_pure=True, pack=4,
    )  # fmt: skip


@triton.jit
def _weight_rows(tile: tl.tensor, at: tl.tensor, n: int, ROWS: tl.constexpr, GATED: tl.constexpr) -> tl.tensor:
    """A gated tile alternates 8 gate rows with their 8 up rows, which puts both sums of a pair in one thread."""
    if GATED:
        return tl.minimum(tile * (ROWS // 2) + at // 16 * 8 + at % 8, n - 1) + at // 8 % 2 * n
    return tl.minimum(tile * ROWS + at, n - 1)


@triton.jit(do_not_specialize=["m", "splits", "prefetch"])
def _matmul(
    x: tl.tensor, weight: tl.tensor, scale: tl.tensor, bias: tl.tensor, out: tl.tensor,
    m: int, n: int, k: int, span: int, splits: int, prefetch: int,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, GATED: tl.constexpr, THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of tokens and weight rows, over one split of K that is `span` long. `out` is (splits, m, n)."""
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    tile, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    begin, end = split * span, tl.minimum(split * span + span, k)
    rows = _weight_rows(tile, tl.arange(0, ROWS), n, ROWS, GATED)
    if PDL:  # one thread for each row asks for its first weights, which arrive while the previous kernel runs
        threads = tl.arange(0, THREADS)
        first = weight + _weight_rows(tile, threads // (THREADS // ROWS), n, ROWS, GATED).to(tl.int64) * k + begin
        size = tl.minimum(prefetch, end - begin) * (weight.dtype.element_ty.primitive_bitwidth // 8)
        pdl.prefetch(first, tl.where(threads % (THREADS // ROWS) == 0, size, 0))
    if scale is not None:
        factor = tl.load(scale + rows)
    if bias is not None:
        shift = tl.load(bias + rows, mask=split == 0, other=0.0).to(tl.float32)
    pdl.wait(PDL)

    weights, inputs = weight + rows.to(tl.int64)[:, None] * k, x + tokens[None, :] * k
    acc = tl.zeros((ROWS, TOKENS) if scale is None else (TOKENS, ROWS), tl.float32)
    for offset in range(begin, end, BLOCK):
        at = offset + tl.arange(0, BLOCK)
        if scale is None:
            w = tl.load(weights + at[None, :], mask=(at < end)[None, :], other=0.0, eviction_policy="evict_first")
            v = tl.load(inputs + at[:, None], mask=(at < end)[:, None] & (tokens < m)[None, :], other=0.0)
            acc = tl.dot(w, v, acc)
        else:  # with the tokens as the first operand, Triton picks the MMA that takes both operands from registers
            w = tl.load(weights.T + at[:, None], mask=(at < end)[:, None], other=0.0, eviction_policy="evict_first")
            v = tl.load(inputs.T + at[None, :], mask=(at < end)[None, :] & (tokens < m)[:, None], other=0.0)
            acc = tl.dot(v, _unpack_fp8(w) if w.dtype.is_fp8() else w.to(v.dtype), acc)
    pdl.launch_next(PDL)

    if scale is not None:
        acc = acc.T * (2.0**120 if weight.dtype.element_ty.is_fp8() else 1.0) * factor[:, None]
    if bias is not None:
        acc += shift[:, None]
    if GATED:
        gate, up = tl.split(acc.reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1).reshape(ROWS // 2, TOKENS, 2))
        result, columns = gate * tl.sigmoid(gate) * up, tile * (ROWS // 2) + tl.arange(0, ROWS // 2)
    else:
        result, columns = acc, tile * ROWS + tl.arange(0, ROWS)
    indices = (split * m + tokens[None, :]) * n + columns[:, None]
    tl.store(out + indices, result, mask=(tokens < m)[None, :] & (columns < n)[:, None])


@dataclass(frozen=True)
class Tiling:
    rows: int  # weight rows for each program
    block: int  # the block size along K
    max_tokens: int  # for each program
    warps: int
    stages: int  # software pipelining stages


PREFETCH_BYTES = 8 * 2**20


def _splits(n: int, k: int) -> int:
    """The split-K factor, so that a layer with few outputs still fills the GPU. It sets the order of the sums."""
    return max(1, min(256 // triton.cdiv(n, 64), k // 512))


def _tiling(n: int, k: int, weight_bytes: int) -> Tiling:
    """Chooses a tiling, as tuned on an H200."""
    if weight_bytes == 1:
        return Tiling(rows=64, block=256, max_tokens=32, warps=4, stages=3)
    return Tiling(rows=64, block=128, max_tokens=64, warps=4, stages=4)


@functools.cache
def _shared_memory(device: torch.device) -> int:
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


def matmul(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, *, gated: bool, partial: bool
) -> Tensor:
    """`F.linear` for a decoding batch. `scale` has a factor for each row of 8-bit weights.

    `gated` applies SwiGLU to the two halves of the outputs. `partial` splits K, and returns the float32 sums of each
    split, (splits, tokens, outputs), for the next kernel to add.
    """
    m, (rows, k) = len(x), weight.shape
    n, splits = rows // 2 if gated else rows, _splits(rows, k) if partial else 1
    tiling, span = _tiling(rows, k, weight.element_size()), triton.cdiv(k, splits * 128) * 128
    tokens = min(tiling.max_tokens, max(16, triton.next_power_of_2(m)))
    block_bytes = tiling.block * (tiling.rows * weight.element_size() + tokens * x.element_size())
    prefetch = 0 if k % 16 else PREFETCH_BYTES // (rows * splits * 128) * 128 // weight.element_size()
    out = x.new_empty(splits, m, n, dtype=torch.float32) if partial else x.new_empty(m, n)
    _matmul[(triton.cdiv(m, tokens), triton.cdiv(rows, tiling.rows) * splits)](
        x, weight, scale, bias, out, m, n, k, span, splits, prefetch,
        tokens, tiling.rows, tiling.block, gated, 32 * tiling.warps, **pdl.options(x.device),
        num_warps=tiling.warps, num_stages=min(tiling.stages, _shared_memory(x.device) // block_bytes),
    )  # fmt: skip
    return out
