"""The KV cache: one pool of token slots, in which each sequence owns a contiguous range."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stages.ar.layers import norm
from stages.execution.runtime import Runtime
from stages.execution.sdpa import one_off_attention

PADDING_SLOTS = 2  # the first slots are scratch space for the rows that pad a batch

QkNorms = tuple[Any, Any] | None  # the RMSNorm layers for each head of the queries and of the keys, as in Qwen3


@dataclass(frozen=True)
class AttentionShape:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    rotary_dim: int


class KVCache:
    def __init__(self, shape: AttentionShape, capacity: int, runtime: Runtime, *, longest: int | None = None) -> None:
        """`longest` bounds the length of a sequence. Attention over short sequences takes one kernel less."""
        self.longest = longest or capacity
        self.shape, self.capacity, self.slots = shape, capacity, PADDING_SLOTS + capacity
        size = (shape.layers, 2, self.slots, shape.kv_heads, shape.head_dim)
        self.entries = torch.empty(size, dtype=runtime.dtype, device=runtime.device)
        # Each slot's RoPE cos and sin.
        self.rotary = torch.zeros(self.slots, 2, shape.rotary_dim, device=runtime.device)
        self._allocated: dict[int, int] = {}  # the length of each range, by its start

    def find(self, length: int) -> int | None:
        """Returns the start of the first free range of this length, or None."""
        start = PADDING_SLOTS
        for taken in sorted(self._allocated):
            if taken - start >= length:
                break
            start = taken + self._allocated[taken]
        return start if start + length <= self.slots else None

    def allocate(self, length: int) -> int:
        start = self.find(length)
        if start is None:
            raise MemoryError(f"the KV cache has no free range of {length} tokens")
        self._allocated[start] = length
        return start

    def free(self, start: int) -> None:
        del self._allocated[start]

    def prefill(self, layer: int, qkv: Tensor, start: int, norms: QkNorms = None) -> Tensor:
        """Stores a prompt's keys and values, and attends causally within it."""
        slots = slice(start, start + len(qkv))
        return self._attend(self._store(layer, qkv, slots, norms), layer, slots)

    def decode(
        self, layer: int, qkv: Tensor, starts: Tensor, slots: Tensor, multi_token: bool = False, norms: QkNorms = None
    ) -> Tensor:
        """Caches each row's token in its slot, and attends over its sequence from `starts` up to that slot.

        `multi_token` means that several rows belong to one sequence, as in speculative decoding. On a GPU, `qkv` may
        be a matmul's partial sums.
        """
        if qkv.is_cuda:
            from stages.ar.kernels.attention import decode_attention

            weights = (norms[0].weight, norms[1].weight, norms[0].variance_epsilon) if norms else None
            return decode_attention(
                qkv,
                self.entries[layer],
                self.rotary,
                starts,
                slots,
                self.shape.heads,
                multi_token,
                weights,
                self.longest,
            )
        rows = zip(self._store(layer, qkv, slots, norms).split(1), starts.tolist(), slots.tolist(), strict=True)
        return torch.cat([self._attend(query, layer, slice(start, slot + 1)) for query, start, slot in rows])

    def _store(self, layer: int, qkv: Tensor, slots: slice | Tensor, norms: QkNorms) -> Tensor:
        """Applies any QK-norm and RoPE to queries and keys, caches keys and values, and returns the queries."""
        shape = self.shape
        qk, values = qkv.unflatten(1, (-1, shape.head_dim)).split([shape.heads + shape.kv_heads, shape.kv_heads], 1)
        if norms:
            qk = torch.cat([norm(qk[:, : shape.heads], norms[0]), norm(qk[:, shape.heads :], norms[1])], 1)
        cos, sin = self.rotary[slots].split(1, dim=1)
        rotary_part = qk[..., : shape.rotary_dim]
        first, second = rotary_part.chunk(2, -1)
        rotary_part.copy_(rotary_part * cos + torch.cat([-second, first], -1) * sin)
        self.entries[layer, 0, slots] = qk[:, shape.heads :]
        self.entries[layer, 1, slots] = values
        return qk[:, : shape.heads]

    def _attend(self, queries: Tensor, layer: int, slots: slice) -> Tensor:
        keys, values = self.entries[layer, :, slots].transpose(1, 2).split(1)
        # is_causal aligns to the top left: right for a whole prompt, wrong for one token over a cache.
        with one_off_attention(queries):
            attn_out = F.scaled_dot_product_attention(
                queries.transpose(0, 1)[None], keys, values, is_causal=len(queries) > 1, enable_gqa=True
            )
        return attn_out[0].transpose(0, 1).flatten(1)
