"""Triton kernels for the layers between a VAE's convolutions, on channels-last tensors.

Only the number of channels is compiled in, so one warm-up covers every image size. The launch shapes are fixed, so the
sums have the same order in every process.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

TILE, WARPS = 4096, 8  # the values that a program holds at once, and its warps
SPLITS = 512  # the partial sums of each channel in a group norm


@triton.jit
def _tile(first: tl.tensor, pixels: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Returns the offsets of ROWS pixels' channels, and their mask."""
    rows, channels = first + tl.arange(0, ROWS).to(tl.int64)[:, None], tl.arange(0, C)[None, :]
    return rows * WIDTH + channels, (rows < pixels) & (channels < WIDTH)


@triton.jit(do_not_specialize=["pixels"])
def _channel_sums(
    x: tl.tensor, sums: tl.tensor, pixels: tl.tensor,
    SPLITS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    split, channels = tl.program_id(0), tl.arange(0, C)
    total, squares = tl.zeros((ROWS, C), tl.float32), tl.zeros((ROWS, C), tl.float32)
    for first in range(split * ROWS, pixels, SPLITS * ROWS):
        at, inside = _tile(first, pixels, WIDTH, ROWS, C)
        values = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
        total += values
        squares += values * values
    tl.store(sums + split * WIDTH + channels, tl.sum(total, 0), mask=channels < WIDTH)
    tl.store(sums + (SPLITS + split) * WIDTH + channels, tl.sum(squares, 0), mask=channels < WIDTH)


@triton.jit(do_not_specialize=["pixels"])
def _group_affine(
    sums: tl.tensor, conv_bias: tl.tensor, weight: tl.tensor, bias: tl.tensor, affine: tl.tensor, pixels: tl.tensor,
    eps: tl.tensor, SPLITS: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, G: tl.constexpr,
) -> None:  # fmt: skip
    """Folds one group's mean and variance, and the norm's weights, into a scale and a shift for each channel."""
    channels, inside = tl.program_id(0) * GROUP + tl.arange(0, G), tl.arange(0, G) < GROUP
    at, count = tl.arange(0, SPLITS)[:, None] * WIDTH + channels[None, :], pixels.to(tl.float32)
    means = tl.sum(tl.load(sums + at, mask=inside[None, :], other=0.0), 0) / count
    squares = tl.sum(tl.load(sums + SPLITS * WIDTH + at, mask=inside[None, :], other=0.0), 0) / count
    offsets = tl.zeros((G,), tl.float32)
    if conv_bias is not None:
        offsets += tl.load(conv_bias + channels, mask=inside, other=0.0)
    offsets -= tl.sum(means + offsets) / GROUP  # adding these to the channels gives the group a mean of zero
    variances = tl.maximum(squares - means * means, 0.0) + (means + offsets) * (means + offsets)
    scale = tl.rsqrt(tl.sum(tl.where(inside, variances, 0.0)) / GROUP + eps) * tl.load(weight + channels, mask=inside)
    tl.store(affine + channels, scale, mask=inside)
    tl.store(affine + WIDTH + channels, tl.load(bias + channels, mask=inside) + offsets * scale, mask=inside)


@triton.jit(do_not_specialize=["pixels"])
def _affine_silu(
    x: tl.tensor, affine: tl.tensor, out: tl.tensor, pixels: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    at, inside = _tile(tl.program_id(0) * ROWS, pixels, WIDTH, ROWS, C)
    channels = tl.arange(0, C)[None, :]
    scale = tl.load(affine + channels, mask=channels < WIDTH)
    y = tl.load(x + at, mask=inside).to(tl.float32) * scale + tl.load(affine + WIDTH + channels, mask=channels < WIDTH)
    tl.store(out + at, y * tl.sigmoid(y), mask=inside)


@triton.jit(do_not_specialize=["pixels"])
def _rms_norm_silu(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, pixels: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    at, inside = _tile(tl.program_id(0) * ROWS, pixels, WIDTH, ROWS, C)
    channels, values = tl.arange(0, C)[None, :], tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.maximum(tl.sum(values * values, 1), 1e-24) / WIDTH)  # the same floor as in `F.normalize`
    y = values * scale[:, None] * tl.load(weight + channels, mask=channels < WIDTH)
    tl.store(out + at, y * tl.sigmoid(y), mask=inside)


@triton.jit(do_not_specialize=["pixels"])
def _add_residual(
    x: tl.tensor, residual: tl.tensor, bias: tl.tensor, pixels: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    at, inside = _tile(tl.program_id(0) * ROWS, pixels, WIDTH, ROWS, C)
    channels = tl.arange(0, C)[None, :]
    y = tl.load(x + at, mask=inside).to(tl.float32) + tl.load(bias + channels, mask=channels < WIDTH)
    tl.store(x + at, y + tl.load(residual + at, mask=inside), mask=inside)


@triton.jit(do_not_specialize=["pixels", "rows", "columns"])
def _interleave(
    x: tl.tensor, bias: tl.tensor, out: tl.tensor, pixels: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """`pixels`, `rows` and `columns` are the output's."""
    first, channels = tl.program_id(0) * ROWS, tl.arange(0, C)[None, :]
    at, inside = _tile(first, pixels, WIDTH, ROWS, C)
    pixel = first + tl.arange(0, ROWS)[:, None]
    image, row, column = pixel // columns // rows, pixel // columns % rows, pixel % columns
    source = (image * (rows // 2 + 1) + (row + 1) // 2) * (columns // 2 + 1) + (column + 1) // 2
    y = tl.load(x + (4 * source + row % 2 * 2 + column % 2).to(tl.int64) * WIDTH + channels, mask=inside)
    tl.store(out + at, y.to(tl.float32) + tl.load(bias + channels, mask=channels < WIDTH), mask=inside)


def _tiling(x: Tensor) -> tuple[int, tuple[int], tuple[int, int, int]]:
    """Returns the pixels in (..., channels), a grid that covers them, and the kernels' WIDTH, ROWS and C."""
    width = x.shape[-1]
    pixels, padded = x.numel() // width, triton.next_power_of_2(width)
    rows = max(1, TILE // padded)
    return pixels, (triton.cdiv(pixels, rows),), (width, rows, padded)


def group_norm_silu(x: Tensor, norm: nn.GroupNorm, conv_bias: Tensor | None = None) -> Tensor:
    """GroupNorm and SiLU of (batch, channels, ...). `conv_bias` is added to the channels first."""
    x = x.movedim(1, -1).contiguous()
    out, width = torch.empty_like(x), x.shape[-1]
    sums, affine = (x.new_empty(shape, dtype=torch.float32) for shape in ((2, SPLITS, width), (2, width)))
    group = width // norm.num_groups
    for image, result in zip(x, out, strict=True):
        pixels, grid, sizes = _tiling(image)
        _channel_sums[(SPLITS,)](image, sums, pixels, SPLITS, *sizes, num_warps=WARPS)
        _group_affine[(norm.num_groups,)](
            sums, conv_bias, norm.weight, norm.bias, affine, pixels, norm.eps,
            SPLITS, width, group, triton.next_power_of_2(group), num_warps=WARPS,
        )  # fmt: skip
        _affine_silu[grid](image, affine, result, pixels, *sizes, num_warps=WARPS)
    return out.movedim(-1, 1)


def rms_norm_silu(x: Tensor, weight: Tensor) -> Tensor:
    """RMSNorm over the channels of (batch, channels, ...), and SiLU."""
    x = x.movedim(1, -1).contiguous()
    out, (pixels, grid, sizes) = torch.empty_like(x), _tiling(x)
    _rms_norm_silu[grid](x, weight, out, pixels, *sizes, num_warps=WARPS)
    return out.movedim(-1, 1)


def add_residual(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    """Adds a residual and a bias for each channel to (batch, channels, ...), which it may overwrite."""
    x = x.movedim(1, -1).contiguous()
    pixels, grid, sizes = _tiling(x)
    _add_residual[grid](x, residual.movedim(1, -1).contiguous(), bias, pixels, *sizes, num_warps=WARPS)
    return x.movedim(-1, 1)


def interleave(x: Tensor, bias: Tensor) -> Tensor:
    """Shuffles (batch, 2 * 2 * channels, h + 1, w + 1) to (batch, channels, 2h, 2w), and adds a bias.

    This is a pixel shuffle in which odd rows and columns come from the next input pixel.
    """
    x = x.movedim(1, -1).contiguous()
    out = x.new_empty(len(x), 2 * x.shape[1] - 2, 2 * x.shape[2] - 2, len(bias))
    pixels, grid, sizes = _tiling(out)
    _interleave[grid](x, bias, out, pixels, *out.shape[1:3], *sizes, num_warps=WARPS)
    return out.movedim(-1, 1)
