"""A context is a row of blocks, each of which sees all before it. Here they become keys and values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.flow.mesh import Mesh
from stages.messages import Usage
from stages.mot.messages import Frames, Grid
from stages.mot.network import Network
from stages.mot.passes import Passes, Span, Work

Positions = NDArray[np.int64]  # (rotary axes, tokens)


@dataclass(frozen=True, eq=False)
class Block:
    """Text, or a picture between two markers. A picture's tokens all see each other, so its markers can go first."""

    ids: Sequence[int]
    positions: Positions  # of the ids, then of the picture's tokens
    frames: Frames | None = None  # for the vision tower
    latents: Tensor | None = None  # or clean latents, (frames, rows, columns, values)

    @property
    def tokens(self) -> int:
        return self.positions.shape[1]


Context = tuple[Block, ...]


def usage_of(context: Context) -> Usage:
    text = sum(len(block.ids) for block in context)
    return Usage(text, sum(block.tokens for block in context) - text)


class VisionEncoder(ABC):
    """How a family's pictures enter the decoder."""

    @abstractmethod
    def see(self, frames: Frames) -> Work[Tensor]:
        """The vision tower's tokens, at the decoder's width."""

    @abstractmethod
    def places(self, grid: Grid) -> Tensor:
        """What is added to each latent token to say where it is."""


class Reader:
    def __init__(self, network: Network, eyes: VisionEncoder) -> None:
        self.network, self.eyes, self.passes = network, eyes, Passes(network)
        shape, runtime = network.shape, network.runtime
        size = shape.layers, 0, 2, shape.kv_heads, shape.head_dim
        self.empty = torch.empty(size, dtype=runtime.dtype, device=runtime.device)

    def read(self, contexts: Sequence[Context]) -> Work[list[Tensor]]:
        """Each context's keys and values. They advance together, and blocks that they begin with in common run once."""
        known: dict[Context, Tensor] = {(): self.empty}
        for depth in range(1, max(map(len, contexts)) + 1):
            wanted = list(dict.fromkeys(context[:depth] for context in contexts if len(context) >= depth))
            states, spans = [], []
            for *earlier, block in wanted:
                states.append((yield from self._embed(block)))
                patches = 0 if block.latents is None else math.prod(block.latents.shape[:3])
                spans.append(self.span(block, known[tuple(earlier)], patches))
            grown = yield from self.passes.prefill(states, spans)
            known = {key: known[key] for key in known if key in contexts} | dict(zip(wanted, grown, strict=True))
        return [known[context] for context in contexts]

    def span(self, block: Block, context: Tensor, patches: int, branch: int = 0) -> Span:
        return Span(
            branch=branch,
            texts=block.tokens - patches,
            patches=patches,
            mesh=Mesh(),
            rotary=self.network.rotary(self.network.runtime.tensor(block.positions)),
            context=context,
            causal=block.tokens == len(block.ids),
        )

    def _embed(self, block: Block) -> Work[Tensor]:
        network = self.network
        states = [network.embed(block.ids)]
        if block.frames is not None:
            states.append((yield from self.eyes.see(block.frames)))
        if block.latents is not None:
            frames, rows, columns, _ = block.latents.shape
            clean = network.enter(block.latents.flatten(0, 2).to(network.runtime.device))
            states.append(clean + network.times(torch.zeros(1)) + self.eyes.places((frames, rows, columns)))
        return torch.cat(states)
