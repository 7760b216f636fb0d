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

COLUMNS = 128  # the block size along K


@triton.jit(do_not_specialize=["m"])
def _matmul(
    x: tl.tensor, weight: tl.tensor, scale: tl.tensor, bias: tl.tensor, out: tl.tensor, m: int, n: int, k: int,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of tokens and weight rows, over one split of K. `out` is (splits, m, n)."""
    tokens, split = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1) % SPLITS
    rows = tl.program_id(1) // SPLITS * ROWS + tl.arange(0, ROWS)
    weight_rows = weight + tl.minimum(rows, n - 1).to(tl.int64)[:, None] * k
    inputs = x + tokens[None, :] * k
    acc = tl.zeros((ROWS, TOKENS), tl.float32)
    for offset in range(split * BLOCK, k, SPLITS * BLOCK):
        at = offset + tl.arange(0, BLOCK)
        w = tl.load(weight_rows + at[None, :], mask=(at < k)[None, :], other=0.0, eviction_policy="evict_first")
        v = tl.load(inputs + at[:, None], mask=(at < k)[:, None] & (tokens < m)[None, :], other=0.0)
        if w.dtype.is_fp8():  # the direct conversion to bfloat16 is slower than the read itself
            w = w.to(tl.float32)
        acc = tl.dot(w.to(v.dtype), v, acc)
    if scale is not None:
        acc *= tl.load(scale + rows, mask=rows < n)[:, None]
    if bias is not None:
        acc += tl.load(bias + rows, mask=(rows < n) & (split == 0), other=0.0).to(tl.float32)[:, None]
    indices = (split * m + tokens[None, :]) * n + rows[:, None]
    tl.store(out + indices, acc, mask=(tokens < m)[None, :] & (rows < n)[:, None])


@triton.jit
def _sum_splits(partial: tl.tensor, out: tl.tensor, count: int, SPLITS: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        acc += tl.load(partial + split * count + at, mask=at < count)
    tl.store(out + at, acc, mask=at < count)


@dataclass(frozen=True)
class Tiling:
    rows: int  # weight rows for each program
    splits: int  # the split-K factor, so that a layer with few outputs still fills the GPU
    max_tokens: int  # for each program
    warps: int
    stages: int  # software pipelining stages


@functools.cache
def _tiling(n: int, k: int, weight_bytes: int) -> Tiling:
    """Chooses a tiling, as tuned on an H200. For batch invariance it must not depend on the number of tokens."""
    tiles, most_splits = triton.cdiv(n, 64), triton.cdiv(k, 512)
    if weight_bytes == 1:
        rows, splits = (64, 1) if tiles > 128 else (32, min(4, most_splits))
        return Tiling(rows, splits, max_tokens=16, warps=2, stages=4)
    if tiles > 128:
        return Tiling(rows=64, splits=1, max_tokens=64, warps=4, stages=4)
    splits = 1 if tiles >= 64 and k <= 4096 else min(128 // tiles, most_splits)
    return Tiling(rows=64, splits=splits, max_tokens=64, warps=4, stages=6)


@functools.cache
def _shared_memory(device: torch.device) -> int:
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


def matmul(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """`F.linear` for a decoding batch. `scale` has a factor for each row of 8-bit weights."""
    m, (n, k) = len(x), weight.shape
    tiling = _tiling(n, k, weight.element_size())
    tokens = min(tiling.max_tokens, max(16, triton.next_power_of_2(m)))
    block_bytes = COLUMNS * (tiling.rows * weight.element_size() + tokens * x.element_size())
    out = x.new_empty(m, n)
    partial = out if tiling.splits == 1 else x.new_empty(tiling.splits, m, n, dtype=torch.float32)
    _matmul[(triton.cdiv(m, tokens), triton.cdiv(n, tiling.rows) * tiling.splits)](
        x, weight, scale, bias, partial, m, n, k, tokens, tiling.rows, COLUMNS, tiling.splits,
        num_warps=tiling.warps, num_stages=min(tiling.stages, _shared_memory(x.device) // block_bytes),
    )  # fmt: skip
    if tiling.splits > 1:
        _sum_splits[(triton.cdiv(m * n, 512),)](partial, out, m * n, tiling.splits, 512)
    return out
