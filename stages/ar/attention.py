"""Split-KV decode attention in Triton. No launch shape depends on a sequence length, so CUDA graphs can capture it."""

import triton
import triton.language as tl
from torch import Tensor, empty, float32

SPLITS = 16  # KV splits for each sequence; fixed, so that the result is batch-invariant


@triton.jit
def _apply_rope(head: tl.tensor, d: tl.tensor, valid: tl.tensor, table: tl.tensor, ROTARY: tl.constexpr) -> tl.tensor:
    rotary_part = d < ROTARY
    cos = tl.load(table + d, mask=rotary_part, other=1.0)
    sin = tl.load(table + ROTARY + d, mask=rotary_part, other=0.0)
    low = d < ROTARY // 2
    own = tl.load(head + d, mask=valid, other=0.0)
    partner = tl.load(head + tl.where(low, d + ROTARY // 2, d - ROTARY // 2), mask=valid & rotary_part, other=0.0)
    # Two kernels store keys after RoPE. The explicit FMA makes both round in the same way.
    return tl.fma(own.to(tl.float32), cos, partner.to(tl.float32) * tl.where(low, -sin, sin)).to(own.dtype)


@triton.jit
def _store(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, rotary: tl.tensor, slots: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr, D: tl.constexpr,
) -> None:  # fmt: skip
    row, kv_head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, D)
    slot, head = tl.load(slots + row), qkv + (row * (HEADS + 2 * KV_HEADS) + HEADS + kv_head) * DIM
    where = (slot * KV_HEADS + kv_head) * DIM + d
    tl.store(keys + where, _apply_rope(head, d, d < DIM, rotary + slot * 2 * ROTARY, ROTARY), mask=d < DIM)
    tl.store(values + where, tl.load(head + KV_HEADS * DIM + d, mask=d < DIM), mask=d < DIM)


@triton.jit
def _attend_split(
    qkv: tl.tensor, keys: tl.tensor, values: tl.tensor, rotary: tl.tensor, starts: tl.tensor, slots: tl.tensor,
    partial: tl.tensor, lse: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROTARY: tl.constexpr, SCALE: tl.constexpr,
    SPLITS: tl.constexpr, G: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Online softmax for one sequence and one KV head with its query heads, over one split of the cached keys."""
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start, slot = tl.load(starts + row), tl.load(slots + row)
    g, d = tl.arange(0, G), tl.arange(0, D)[None, :]
    heads, real = kv_head * (HEADS // KV_HEADS) + g, g < HEADS // KV_HEADS
    token, table = qkv + row * (HEADS + 2 * KV_HEADS) * DIM, rotary + slot * 2 * ROTARY
    q = _apply_rope(token + heads[:, None] * DIM, d, real[:, None] & (d < DIM), table, ROTARY)
    key = _apply_rope(token + (HEADS + kv_head) * DIM, d, d < DIM, table, ROTARY)
    value = tl.load(token + (HEADS + KV_HEADS + kv_head) * DIM + d, mask=d < DIM, other=0.0)

    # The last split caches the new token and starts its softmax from it. The loop below never reads that slot.
    owner = split == SPLITS - 1
    tl.store(keys + (slot * KV_HEADS + kv_head) * DIM + d, key, mask=owner & (d < DIM))
    tl.store(values + (slot * KV_HEADS + kv_head) * DIM + d, value, mask=owner & (d < DIM))
    row_max = tl.where(owner, tl.sum(q.to(tl.float32) * key.to(tl.float32), 1) * SCALE, -1e30)
    row_sum = tl.full((G,), 1.0, tl.float32)  # in the other splits, the very low row_max cancels this term
    acc = tl.zeros((G, D), tl.float32) + value.to(tl.float32)

    for first in range(split * BLOCK, (slot - start).to(tl.int32), SPLITS * BLOCK):
        at = start + first + tl.arange(0, BLOCK)
        where, cached = (at[:, None] * KV_HEADS + kv_head) * DIM + d, (at < slot)[:, None] & (d < DIM)
        k, v = tl.load(keys + where, mask=cached, other=0.0), tl.load(values + where, mask=cached, other=0.0)
        scores = tl.where((at < slot)[None, :], tl.dot(q, tl.trans(k)) * SCALE, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale, probs = tl.exp(row_max - new_max), tl.exp(scores - new_max[:, None])
        row_sum = row_sum * rescale + tl.sum(probs, 1)
        acc = acc * rescale[:, None] + tl.dot(probs.to(v.dtype), v)
        row_max = new_max

    out = (row * HEADS + heads) * SPLITS + split
    tl.store(partial + out[:, None] * D + d, acc / row_sum[:, None], mask=real[:, None])
    tl.store(lse + out, row_max + tl.log(row_sum), mask=real)


@triton.jit
def _merge_splits(
    partial: tl.tensor, lse: tl.tensor, out: tl.tensor, DIM: tl.constexpr, SPLITS: tl.constexpr, D: tl.constexpr
) -> None:
    head, d = tl.program_id(0), tl.arange(0, D)
    splits = head * SPLITS + tl.arange(0, SPLITS)
    split_lse = tl.load(lse + splits)
    weights = tl.exp(split_lse - tl.max(split_lse, 0))
    acc = tl.sum(tl.load(partial + splits[:, None] * D + d[None, :]) * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * DIM + d, acc, mask=d < DIM)


def decode_attention(
    qkv: Tensor, entries: Tensor, rotary: Tensor, starts: Tensor, slots: Tensor, heads: int, multi_token: bool
) -> Tensor:
    """The GPU path of `KVCache.decode`: RoPE, the cache write and attention, in two kernel launches."""
    rows, (kv_heads, dim) = len(qkv), entries.shape[2:]
    group, width = (max(16, triton.next_power_of_2(size)) for size in (heads // kv_heads, dim))
    partial = empty(rows, heads, SPLITS, width, dtype=float32, device=qkv.device)
    lse, out = partial.new_empty(rows, heads, SPLITS), qkv.new_empty(rows, heads * dim)
    if multi_token:  # these rows read each other's slots, so all must be written first
        _store[(rows, kv_heads)](
            qkv, entries[0], entries[1], rotary, slots, heads, kv_heads, dim, rotary.shape[2], width
        )
    _attend_split[(rows, kv_heads, SPLITS)](
        qkv, entries[0], entries[1], rotary, starts, slots, partial, lse,
        heads, kv_heads, dim, rotary.shape[2], dim**-0.5, SPLITS, group, width, 64, num_stages=2,
    )  # fmt: skip
    _merge_splits[(rows * heads,)](partial, lse, out, dim, SPLITS, width)
    return out
