"""The GPU paths of `stages.ar.sampling`, as one Triton kernel each."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice


@triton.jit
def _gumbel(keys: tl.tensor, salts: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, ids = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = (tl.load(keys + row) ^ tl.load(salts + ids, mask=ids < SIZE)).to(tl.uint64, bitcast=True)
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    uniform = ((x >> 41).to(tl.float32) + 0.5) * 2.0**-23
    tl.store(out + row * SIZE + ids, -libdevice.log(-libdevice.log(uniform)), mask=ids < SIZE)


def gumbel(keys: Tensor, salts: Tensor) -> Tensor:
    out = keys.new_empty(len(keys), len(salts), dtype=torch.float32)
    _gumbel[(len(keys), triton.cdiv(len(salts), 256))](keys.contiguous(), salts, out, len(salts), 256)
    return out


@triton.jit
def _float_at(rank: tl.tensor) -> tl.tensor:
    """Maps unsigned integers to floats, keeping their order."""
    return tl.where(rank >> 31 == 1, rank ^ 0x80000000, rank ^ 0xFFFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _cutoff(logits: tl.tensor, weights: tl.tensor, target: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Returns the largest logit at and above which the weights add up to `target`, by bisection on its bits."""
    rank, bit = tl.full((), 0, tl.uint32), tl.full((), 0x80000000, tl.uint32)
    for _ in range(BITS):
        reached = tl.sum(tl.where(logits >= _float_at(rank | bit), weights, 0)) >= target
        rank, bit = tl.where(reached, rank | bit, rank), bit >> 1
    return tl.min(tl.where(logits < _float_at(rank), float("inf"), logits))


@triton.jit(
    do_not_specialize=["t_stride", "p_stride", "k_stride"],
    do_not_specialize_on_alignment=["temperatures", "top_ps", "top_ks"],
)
def _sample(
    all_logits: tl.tensor, all_noise: tl.tensor, temperatures: tl.tensor, top_ps: tl.tensor, top_ks: tl.tensor,
    out: tl.tensor, logits_stride: int, noise_stride: int, t_stride: int, p_stride: int, k_stride: int,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Samples one row. Top-k and top-p each keep the logits from some cutoff up, so no sort is needed."""
    row, ids = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits = tl.load(all_logits + row * logits_stride + ids, mask=ids < SIZE, other=-float("inf")).to(tl.float32)
    temperature = tl.load(temperatures + row * t_stride)
    top_p, top_k = tl.load(top_ps + row * p_stride), tl.load(top_ks + row * k_stride)
    least = -float("inf")
    if top_k < SIZE:
        least = _cutoff(logits, 1.0, top_k, BITS)
    if top_p < 1:
        best, sharpness = tl.max(logits), 1 / tl.maximum(temperature, 1e-5)
        probs = tl.exp((logits - best) * sharpness)
        # Of the logits that tie with the k-th, only as many count as top-k has room for.
        ties = (top_k - tl.sum(tl.where(logits > least, 1.0, 0.0))) * tl.exp((least - best) * sharpness)
        total = tl.sum(tl.where(logits > least, probs, 0.0)) + ties
        least = tl.maximum(least, _cutoff(logits, probs, tl.maximum(total * top_p, 1.0), BITS))
    noise = tl.load(all_noise + row * noise_stride + ids, mask=ids < SIZE, other=0.0)
    scores = tl.where(logits < least, -float("inf"), logits + noise * temperature)
    tl.store(out + row, tl.minimum(tl.argmax(scores, 0), SIZE - 1))


def sample(logits: Tensor, noise: Tensor, temperature: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    (rows, size), inputs = logits.shape, (logits, noise, temperature, top_p, top_k)
    out, block = logits.new_empty(rows, dtype=torch.int64), triton.next_power_of_2(size)
    strides, bits = (each.stride(0) for each in inputs), 16 if logits.dtype == torch.bfloat16 else 32
    _sample[(rows,)](*inputs, out, *strides, size, block, bits, num_warps=max(4, block // 1024))
    return out


@triton.jit
def _weights(ranked: tl.tensor, ids: tl.tensor, count: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Returns the probabilities of these ranks in fixed point, relative to the best. From `count` on they are 0."""
    logits = tl.load(ranked + ids, mask=ids < count, other=-float("inf")).to(tl.float32)
    return (tl.exp((logits - tl.load(ranked).to(tl.float32)) / tl.maximum(temperature, 1e-5)) * 2.0**40).to(tl.int64)


@triton.jit(
    do_not_specialize=["t_stride", "p_stride", "k_stride"],
    do_not_specialize_on_alignment=["temperatures", "top_ps", "top_ks"],
)
def _least_kept(
    all_ranked: tl.tensor, temperatures: tl.tensor, top_ps: tl.tensor, top_ks: tl.tensor, out: tl.tensor,
    t_stride: int, p_stride: int, k_stride: int, SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Reads one row only as far as top-k goes, and then again as far as top-p goes."""
    row, ids = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    ranked, temperature = all_ranked + row * SIZE, tl.load(temperatures + row * t_stride)
    top_p, top_k = tl.load(top_ps + row * p_stride), tl.minimum(tl.load(top_ks + row * k_stride), SIZE).to(tl.int32)
    kept = top_k
    if top_p < 1:
        totals = tl.zeros((BLOCK,), tl.int64)
        for first in range(0, top_k, BLOCK):
            totals += _weights(ranked, first + ids, top_k, temperature)
        left, kept, read = (tl.sum(totals).to(tl.float64) * top_p).to(tl.int64), top_k * 0, top_k * 0
        while (left > 0) & (read < top_k):
            weights = _weights(ranked, read + ids, top_k, temperature)
            kept += tl.sum(((tl.cumsum(weights, 0) - weights < left) & (read + ids < top_k)).to(tl.int32))
            left, read = left - tl.sum(weights), read + BLOCK
    tl.store(out + row, tl.load(ranked + tl.maximum(kept, 1) - 1))


def least_kept(ranked: Tensor, temperature: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    (rows, size), settings, out = ranked.shape, (temperature, top_p, top_k), ranked.new_empty(len(ranked), 1)
    strides = (each.stride(0) for each in settings)
    _least_kept[(rows,)](ranked.contiguous(), *settings, out, *strides, size, 4096, num_warps=16)
    return out
