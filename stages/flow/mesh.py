"""Splits one image's denoising over ranks, by CFG parallelism and by Ulysses sequence parallelism."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from stages.flow import attention

KeysValues = tuple[Tensor, Tensor]  # each (tokens, heads, head_dim)


class Mesh:
    """The device mesh: `teams` CFG-parallel groups, each of `degree` sequence-parallel ranks.

    This rank is number `part` in group `team`. `Mesh()` is a single device, and communicates nothing.
    """

    def __init__(self, teams: int = 1, degree: int = 1) -> None:
        self.teams, self.degree = teams, degree
        self.attention_backend: attention.Backend = "sdpa"
        self.team, self.part = divmod(dist.get_rank() if teams * degree > 1 else 0, degree)
        self.group: Any = dist.new_subgroups(degree)[0] if degree > 1 else None

    def branches(self, count: int) -> range:
        """Returns the CFG branches that this rank runs, out of `count`."""
        return range(self.team, count, self.teams)

    def share(self, length: int, part: int | None = None) -> range:
        """Returns a rank's shard of `length` tokens or heads. Shards differ in size by at most one."""
        part = self.part if part is None else part
        return range(length * part // self.degree, length * (part + 1) // self.degree)

    def sum_over_team(self, values: Tensor) -> Tensor:
        """All-reduces in place over the sequence-parallel group."""
        if self.degree > 1:
            dist.all_reduce(values, group=self.group)
        return values

    def sum_over_all(self, values: Tensor) -> Tensor:
        """All-reduces in place over all ranks."""
        if self.teams * self.degree > 1:
            dist.all_reduce(values)
        return values

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, length: int, context: KeysValues | None = None, *, into: Sequence[Tensor]
    ) -> None:
        """Ulysses attention for this rank's shard of `length` tokens. `context` is extra, unsharded keys and values.

        One all-to-all turns shards of tokens into shards of heads, and a second turns them back. The result is written
        to `into`, which is one tensor, or two that take the first tokens and the rest.
        """
        if self.degree == 1:
            self._attend(q, k, v, context, into)
            return
        tokens, heads = ([len(self.share(n, part)) for part in range(self.degree)] for n in (length, q.shape[1]))
        mine, dim = self.share(q.shape[1]), q.shape[2]
        parts = self._all_to_all(torch.stack([q, k, v], 1).split(heads, 2), [(n, 3, len(mine), dim) for n in tokens])
        if context:
            context = context[0][:, mine.start : mine.stop], context[1][:, mine.start : mine.stop]
        all_q, all_k, all_v = torch.cat(parts).unbind(1)
        attn_out = all_q.new_empty(all_q.shape)
        if mine:
            self._attend(all_q, all_k, all_v, context, [attn_out])
        parts = self._all_to_all(attn_out.split(tokens), [(len(q), n, dim) for n in heads])
        attention.split_into(torch.cat(parts, 1), into)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, context: KeysValues | None, into: Sequence[Tensor]) -> None:
        if context:
            k, v = torch.cat([context[0], k]), torch.cat([context[1], v])
        attention.attend(self.attention_backend, q, k, v, into)

    def _all_to_all(self, parts: tuple[Tensor, ...], shapes: list[tuple[int, ...]]) -> list[Tensor]:
        """Sends one part to each rank of the group, and receives one of the given shape from each."""
        sent, sizes = torch.cat([part.flatten() for part in parts]), [math.prod(shape) for shape in shapes]
        received = sent.new_empty(sum(sizes))
        dist.all_to_all_single(received, sent, sizes, [part.numel() for part in parts], group=self.group)
        return [flat.view(shape) for flat, shape in zip(received.split(sizes), shapes, strict=True)]
