"""How one picture's work is split over ranks: by guidance branch, and within a branch by token (Ulysses)."""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from stages.execution.sdpa import repeated_attention

KeysValues = tuple[Tensor, Tensor]  # each (tokens, heads, head_dim)


class Mesh:
    """This rank's place among `teams` x `degree` ranks. With one of each, nothing is exchanged."""

    def __init__(self, teams: int = 1, degree: int = 1) -> None:
        self.teams, self.degree = teams, degree
        self.team, self.part = divmod(dist.get_rank() if teams * degree > 1 else 0, degree)
        self.group: Any = dist.new_subgroups(degree)[0] if degree > 1 else None

    def branches(self, count: int) -> range:
        """The branches that this rank works on."""
        return range(self.team, count, self.teams)

    def share(self, length: int, part: int | None = None) -> range:
        """A rank's tokens or heads, of `length`. Shares differ by at most one."""
        part = self.part if part is None else part
        return range(length * part // self.degree, length * (part + 1) // self.degree)

    def sum_over_team(self, values: Tensor) -> Tensor:
        if self.degree > 1:
            dist.all_reduce(values, group=self.group)
        return values

    def sum_over_all(self, values: Tensor) -> Tensor:
        if self.teams * self.degree > 1:
            dist.all_reduce(values)
        return values

    def attend(self, q: Tensor, k: Tensor, v: Tensor, length: int, context: KeysValues | None = None) -> Tensor:
        """Attention over a branch of `length` tokens and its whole `context`, for this rank's tokens.

        Ranks trade their tokens of all heads for all tokens of some heads, and trade back.
        """
        if self.degree == 1:
            return _attend(q, k, v, context)
        tokens, heads = ([len(self.share(n, part)) for part in range(self.degree)] for n in (length, q.shape[1]))
        mine, dim = self.share(q.shape[1]), q.shape[2]
        parts = self._all_to_all(torch.stack([q, k, v], 1).split(heads, 2), [(n, 3, len(mine), dim) for n in tokens])
        if context:
            context = context[0][:, mine.start : mine.stop], context[1][:, mine.start : mine.stop]
        all_q, all_k, all_v = torch.cat(parts).unbind(1)
        attn_out = _attend(all_q, all_k, all_v, context) if mine else all_q
        return torch.cat(self._all_to_all(attn_out.split(tokens), [(len(q), n, dim) for n in heads]), 1)

    def _all_to_all(self, parts: tuple[Tensor, ...], shapes: list[tuple[int, ...]]) -> list[Tensor]:
        """Sends a part to each rank of the team, and gets one of the given shape from each."""
        sent, sizes = torch.cat([part.flatten() for part in parts]), [math.prod(shape) for shape in shapes]
        received = sent.new_empty(sum(sizes))
        dist.all_to_all_single(received, sent, sizes, [part.numel() for part in parts], group=self.group)
        return [flat.view(shape) for flat, shape in zip(received.split(sizes), shapes, strict=True)]


def _attend(q: Tensor, k: Tensor, v: Tensor, context: KeysValues | None) -> Tensor:
    if context:
        k, v = torch.cat([context[0], k]), torch.cat([context[1], v])
    with repeated_attention(q):
        q, k, v = (each[None].transpose(1, 2) for each in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1)
