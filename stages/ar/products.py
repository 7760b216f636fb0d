"""Triton products for a few rows, which are bound by reading the weights. 8-bit ones are widened as they are read."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _matvec(
    x: tl.tensor, weight: tl.tensor, scale: tl.tensor, bias: tl.tensor, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    lines = weight + tl.minimum(rows, N - 1).to(tl.int64)[:, None] * K
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for offset in range(0, K, BLOCK):
        k = offset + tl.arange(0, BLOCK)
        w = tl.load(lines + k[None, :], mask=(k < K)[None, :], other=0.0, eviction_policy="evict_first")
        sums += w.to(tl.float32) * tl.load(x + k, mask=k < K, other=0.0).to(tl.float32)[None, :]
    total = tl.sum(sums, 1)
    if scale is not None:
        total *= tl.load(scale + rows, mask=rows < N)
    if bias is not None:
        total += tl.load(bias + rows, mask=rows < N).to(tl.float32)
    tl.store(out + rows, total, mask=rows < N)


# Weight rows, columns and warps of a program, by bytes a weight and whether its rows are long. Tuned on an H200.
TILES = {(2, False): (2, 2048, 4), (2, True): (4, 1024, 4), (1, False): (2, 4096, 4), (1, True): (8, 1024, 4)}


def matvec(x: Tensor, weight: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """`F.linear` for one row."""
    n, k = weight.shape
    rows, block, warps = TILES[min(weight.element_size(), 2), k > 8192]
    out, block = x.new_empty(1, n), min(block, triton.next_power_of_2(k))
    _matvec[(triton.cdiv(n, rows),)](x, weight, scale, bias, out, n, k, rows, block, num_warps=warps)
    return out


@triton.jit(do_not_specialize=["m"])
def _matmul(
    x: tl.tensor, weight: tl.tensor, scale: tl.tensor, bias: tl.tensor, out: tl.tensor, m: int,
    N: tl.constexpr, K: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    tokens, rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    lines = weight + tl.minimum(rows, N - 1).to(tl.int64)[:, None] * K
    inputs = x + tl.minimum(tokens, m - 1)[None, :] * K
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for offset in range(0, K, BLOCK):
        k = offset + tl.arange(0, BLOCK)
        w = tl.load(lines + k[None, :], mask=(k < K)[None, :], other=0.0)
        v = tl.load(inputs + k[:, None], mask=(k < K)[:, None], other=0.0)
        total = tl.dot(w.to(v.dtype), v, total)
    total *= tl.load(scale + rows, mask=rows < N)[:, None]
    if bias is not None:
        total += tl.load(bias + rows, mask=rows < N).to(tl.float32)[:, None]
    tl.store(out + tokens[None, :] * N + rows[:, None], total, mask=(tokens < m)[None, :] & (rows < N)[:, None])


def matmul(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for a decoding batch and 8-bit weights."""
    (n, k), tokens = weight.shape, 16 if len(x) <= 16 else 32
    rows, block, stages = (64, 128, 6) if n > 4096 else (32, 256, 4)
    out, block = x.new_empty(len(x), n), min(block, max(16, triton.next_power_of_2(k)))
    _matmul[(triton.cdiv(len(x), tokens), triton.cdiv(n, rows))](
        x, weight, scale, bias, out, len(x), n, k, tokens, rows, block, num_stages=stages
    )
    return out
