"""The Triton matmul for decode steps, which are memory-bound. 8-bit weights are dequantised as they are read.

It is batch-invariant: the order of the reduction depends only on the layer's shape, so a token gets the same bits in
any batch. cuBLAS picks its kernel, and with it that order, by the number of tokens.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from stages.ar.kernels import pdl, tilings

AFTER_WAIT, AT_START = tl.constexpr(tilings.AFTER_WAIT), tl.constexpr(tilings.AT_START)
PREFETCH_BYTES = 6 * 2**20  # of a layer's weights, read into the L2 cache while the previous kernel runs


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


@triton.jit
def _load_inputs(inputs: tl.tensor, at: tl.tensor, end: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.load(inputs + at[:, None], mask=(at < end)[:, None] & real[None, :], other=0.0)


@triton.jit
def _prefetch(
    weight: tl.tensor, tile: tl.tensor, n: int, k: int, begin: tl.tensor, end: tl.tensor,
    ROWS: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """Starts to read these columns of a tile into the L2 cache, two lines of each row at a time."""
    LINE: tl.constexpr = 1024 // weight.dtype.element_ty.primitive_bitwidth
    lines = tl.arange(0, 2 * ROWS)
    first = weight + _weight_rows(tile, lines // 2, n, ROWS, GATED).to(tl.int64) * k
    for offset in range(begin, end, 2 * LINE):
        pdl.prefetch_lines(first + tl.minimum(offset + lines % 2 * LINE, end - 1))


@triton.jit(do_not_specialize=["m", "splits", "prefetch", "launch_next"])
def _matmul(
    x: tl.tensor, weight: tl.tensor, scale: tl.tensor, bias: tl.tensor, out: tl.tensor,
    m: int, n: int, k: int, span: int, splits: int, prefetch: int, launch_next: int,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, GATED: tl.constexpr, PRELOAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of tokens and weight rows, over one split of K that is `span` long. `out` is (splits, m, n)."""
    if launch_next == AT_START:
        pdl.launch_next(PDL)
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    tile, split = tl.program_id(1) // splits, tl.program_id(1) % splits
    begin, end = split * span, tl.minimum(split * span + span, k)
    rows = _weight_rows(tile, tl.arange(0, ROWS), n, ROWS, GATED)
    weights, inputs = weight + rows.to(tl.int64)[:, None] * k, x + tokens[None, :] * k
    if scale is not None:
        factor = tl.load(scale + rows) * (2.0**120 if weight.dtype.element_ty.is_fp8() else 1.0)
    if bias is not None:
        shift = tl.load(bias + rows, mask=split == 0, other=0.0).to(tl.float32)
    if PDL and not PRELOAD:
        _prefetch(weight, tile, n, k, begin, tl.minimum(begin + prefetch, end), ROWS, GATED)
        pdl.wait(PDL)
        if launch_next == AFTER_WAIT:
            pdl.launch_next(PDL)

    acc, ahead = tl.zeros((ROWS, TOKENS), tl.float32), tl.zeros((BLOCK, TOKENS), x.dtype.element_ty)
    ready = m * 0  # the number of tokens that may be read
    for offset in range(begin, end, BLOCK):
        at = offset + tl.arange(0, BLOCK)
        w = tl.load(weights + at[None, :], mask=(at < end)[None, :], other=0.0, eviction_policy="evict_first")
        if PRELOAD:  # with the wait inside the loop, Triton's pipeline loads its first blocks of weights before it
            v = ahead
            if offset == begin:
                ready = pdl.wait_for(m, PDL)
                if launch_next == AFTER_WAIT:
                    pdl.launch_next(PDL)
                v = _load_inputs(inputs, at, end, tokens < ready)
            ahead = _load_inputs(inputs, at + BLOCK, end, tokens < ready)
            pdl.wait(PDL)  # returns at once, but keeps the assembler from moving that load after the MMAs
        else:
            v = _load_inputs(inputs, at, end, tokens < m)
        acc = tl.dot(_unpack_fp8(w) if w.dtype.is_fp8() else w.to(v.dtype), v, acc)
    pdl.launch_next(PDL)

    if scale is not None:
        acc *= factor[:, None]
    if bias is not None:
        acc += shift[:, None]
    if GATED:
        gate, up = tl.split(acc.reshape(ROWS // 16, 2, 8, TOKENS).permute(0, 2, 3, 1).reshape(ROWS // 2, TOKENS, 2))
        result, columns = gate * tl.sigmoid(gate) * up, tile * (ROWS // 2) + tl.arange(0, ROWS // 2)
    else:
        result, columns = acc, tile * ROWS + tl.arange(0, ROWS)
    indices = (split * m + tokens[None, :]) * n + columns[:, None]
    tl.store(out + indices, result, mask=(tokens < m)[None, :] & (columns < n)[:, None])


@functools.cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def matmul(
    x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None, *, gated: bool, partial: bool
) -> Tensor:
    """`F.linear` for a decoding batch. `scale` has a factor for each row of 8-bit weights.

    `gated` applies SwiGLU to the two halves of the outputs. `partial` splits K, and returns the float32 sums of each
    split, (splits, tokens, outputs), for the next kernel to add.
    """
    m, (rows, k), size, gpu = len(x), weight.shape, weight.element_size(), _properties(x.device)
    layer = tilings.layer_tiling(rows, k, size)
    span = triton.cdiv(k, (layer.splits if partial else 1) * 128) * 128
    n, splits = rows // 2 if gated else rows, triton.cdiv(k, span)  # an empty split would skip the wait
    # A tile of 8 tokens uses another MMA instruction, which only on Hopper is known to give the same bits.
    if m <= tilings.SMALL_BATCH and gpu.major == 9:
        tiling, tokens = layer.small, tilings.SMALL_BATCH
    else:
        tiling, tokens = layer.large, min(32 * size, max(16, triton.next_power_of_2(m)))
    stage_bytes = tiling.block * (tiling.rows * size + (0 if tiling.preload else tokens * x.element_size()))
    prefetch = PREFETCH_BYTES // (rows * splits * 256) * 256 // size
    out = x.new_empty(splits, m, n, dtype=torch.float32) if partial else x.new_empty(m, n)
    _matmul[(triton.cdiv(m, tokens), triton.cdiv(rows, tiling.rows) * splits)](
        x, weight, scale, bias, out, m, n, k, span, splits, prefetch, tiling.launch_next,
        tokens, tiling.rows, tiling.block, gated, tiling.preload, **pdl.options(x.device),
        num_warps=tiling.warps, num_stages=min(tiling.stages, gpu.shared_memory_per_block_optin // stage_bytes),
    )  # fmt: skip
    return out
