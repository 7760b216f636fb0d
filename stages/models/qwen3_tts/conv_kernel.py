"""The Triton kernel of the codec's convolutions: an implicit GEMM, with the bias, residual and activation fused in.

It is batch-invariant: the order of the reduction depends only on the layer's shape. That of cuDNN does not.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice


@triton.jit(do_not_specialize=["m", "steps_in", "steps_out", "steps_residual", "rate", "taps", "dilation"])
def _conv(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, snake: tl.tensor, frames: tl.tensor,
    out: tl.tensor, activated: tl.tensor, m: int, steps_in: int, steps_out: int, steps_residual: int, rate: int,
    taps: int, dilation: int, n: int, k: int, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of time steps and output channels. The steps of all rows of the batch are on one axis."""
    tiles = tl.cdiv(n, N)
    places, columns = tl.program_id(0) // tiles * M + tl.arange(0, M), tl.program_id(0) % tiles * N + tl.arange(0, N)
    row, step = tl.minimum(places, m - 1) // steps_out, tl.minimum(places, m - 1) % steps_out
    first_real = steps_in - tl.load(frames + row).to(tl.int32) * rate
    inputs = x + ((row * steps_in + step) * k)[:, None]
    weights = weight + (tl.minimum(columns, n - 1) * taps * k)[None, :]
    blocks, acc = tl.cdiv(k, K), tl.zeros((M, N), tl.float32)
    for index in range(taps * blocks):
        tap, at = index // blocks, index % blocks * K + tl.arange(0, K)
        real = step + tap * dilation >= first_real
        a = tl.load(inputs + (tap * dilation * k + at)[None, :], mask=real[:, None] & (at < k)[None, :], other=0.0)
        b = tl.load(weights + (tap * k + at)[:, None], mask=(at < k)[:, None], other=0.0)
        acc = tl.dot(a, b, acc)

    acc += tl.load(bias + columns, mask=columns < n).to(tl.float32)[None, :]
    where, inside = places[:, None] * n + columns[None, :], (places < m)[:, None] & (columns < n)[None, :]
    if residual is not None:
        aligned = (row + 1) * steps_residual - steps_out + step
        acc += tl.load(residual + aligned[:, None] * n + columns[None, :], mask=inside).to(tl.float32)
    if out is not None:
        tl.store(out + where, acc, mask=inside)
    if snake is not None:
        wave = libdevice.fast_sinf(acc * tl.load(snake + columns, mask=columns < n)[None, :])
        tl.store(activated + where, acc + tl.load(snake + n + columns, mask=columns < n)[None, :] * wave * wave, inside)


def _tiling(n: int, k: int) -> tuple[int, int, int, int, int]:
    """Returns the tile's steps, outputs and inputs, its warps and its pipelining stages, as tuned on an H200."""
    if n <= 16:
        return 64, 16, 32, 4, 4
    if k % 64:
        return 128, 32, 32, 4, 4
    return (128, 64, 64, 4, 3) if k < 512 else (64, 64, 64, 4, 4)  # the narrow layers have the most steps


def conv(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, snake: Tensor | None, frames: Tensor,
    rate: int, dilation: int, keep: bool,
) -> tuple[Tensor | None, Tensor | None]:  # fmt: skip
    """The GPU path of `Conv`. Returns the output if `keep`, and its activation if there is a `snake`."""
    (rows, steps_in, k), (n, taps, _) = x.shape, weight.shape
    steps_out = steps_in - (taps - 1) * dilation
    out, activated = (x.new_empty(rows, steps_out, n) if wanted else None for wanted in (keep, snake is not None))
    *tile, warps, stages = _tiling(n, k)
    _conv[(triton.cdiv(rows * steps_out, tile[0]) * triton.cdiv(n, tile[1]),)](
        x.contiguous(), weight, bias, residual, snake, frames, out, activated, rows * steps_out, steps_in, steps_out,
        0 if residual is None else residual.shape[1], rate, taps, dilation, n, k, *tile,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out, activated
