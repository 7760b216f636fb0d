"""A denoising step's attention in Triton.

The kernel reads each context's address and length from the GPU's memory, so one CUDA graph serves every prompt.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

# The launch is not autotuned, so every replica sums in the same order. It fits in 99 KB of shared memory before Hopper.
ROWS, KEYS, WARPS, STAGES = 64, 64, 4, 3


@triton.jit
def _accumulate(
    acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, q: tl.tensor, kv: tl.tensor, start: tl.tensor,
    stop: tl.tensor, KV_WIDTH: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr, D: tl.constexpr, N: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Continues an online softmax over tokens `start` to `stop` of `kv`. WHOLE says that they fill blocks of N."""
    d = tl.arange(0, D)[None, :]
    for first in range(start, stop, N):
        tokens = first + tl.arange(0, N)
        at, inside = kv + tokens[:, None] * (2 * KV_WIDTH) + d, d < DIM
        if not WHOLE:
            inside = inside & (tokens < stop)[:, None]
        scores = tl.dot(q, tl.trans(tl.load(at, mask=inside, other=0.0)))
        if not WHOLE:
            scores = tl.where((tokens < stop)[None, :], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        rescale, probs = tl.exp2(row_max - new_max), tl.exp2(scores * SCALE - new_max[:, None])
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc = tl.dot(probs.to(q.dtype), tl.load(at + KV_WIDTH, mask=inside, other=0.0), acc * rescale[:, None])
        row_max = new_max
    return acc, row_max, row_sum


@triton.jit(do_not_specialize=["block", "queries", "texts", "patches"])
def _attend(
    q: tl.tensor, text_kv: tl.tensor, latent_kv: tl.tensor, contexts: tl.tensor, out: tl.tensor,
    block: tl.tensor, queries: tl.tensor, texts: tl.tensor, patches: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr, D: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Attends for M rows of one branch and one KV head. A row is one query head of one token."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    WIDTH: tl.constexpr = KV_HEADS * DIM
    rows, kv_head, branch = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.program_id(1), tl.program_id(2)
    d = tl.arange(0, D)[None, :]
    at = ((branch * queries + rows // GROUP) * HEADS + kv_head * GROUP + rows % GROUP) * DIM + d
    inside = (rows < queries * GROUP) & (d < DIM)
    x = tl.load(q + at, mask=inside, other=0.0)
    acc, top, total = tl.zeros((M, D), tl.float32), tl.full((M,), -float("inf"), tl.float32), tl.zeros((M,), tl.float32)

    address, length = tl.load(contexts + 2 * branch), tl.load(contexts + 2 * branch + 1)
    kv = tl.multiple_of(address.to(q.dtype), 16) + block * length * (2 * WIDTH) + kv_head * DIM
    acc, top, total = _accumulate(acc, top, total, x, kv, 0, length.to(tl.int32), WIDTH, DIM, SCALE, D, N, False)
    kv = text_kv + branch * texts * (2 * WIDTH) + kv_head * DIM
    acc, top, total = _accumulate(acc, top, total, x, kv, 0, texts, WIDTH, DIM, SCALE, D, 16, False)
    kv, whole = latent_kv + branch * patches * (2 * WIDTH) + kv_head * DIM, patches // N * N
    acc, top, total = _accumulate(acc, top, total, x, kv, 0, whole, WIDTH, DIM, SCALE, D, N, True)
    acc, top, total = _accumulate(acc, top, total, x, kv, whole, patches, WIDTH, DIM, SCALE, D, N, False)
    tl.store(out + at, acc / total[:, None], mask=inside)


def denoise_attention(q: Tensor, text_kv: Tensor, latent_kv: Tensor, contexts: Tensor, block: int) -> Tensor:
    """Each CFG branch's queries attend to its context, and to its own tokens in both experts.

    `q` is (tokens, heads, head_dim), and the experts' KV are (tokens, 2, KV heads, head_dim). Each holds the branches
    in turn, with equally many tokens. `contexts` has a `Span.context_location` for each branch.
    """
    branches, (tokens, heads, dim), kv_heads = len(contexts), q.shape, text_kv.shape[2]
    out, counts = q.new_empty(tokens, heads * dim), [len(each) // branches for each in (q, text_kv, latent_kv)]
    _attend[(triton.cdiv(counts[0] * heads // kv_heads, ROWS), kv_heads, branches)](
        q.contiguous(), text_kv.contiguous(), latent_kv.contiguous(), contexts, out, block, *counts,
        heads, kv_heads, dim, math.log2(math.e) * dim**-0.5, max(16, triton.next_power_of_2(dim)), ROWS, KEYS,
        num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return out
