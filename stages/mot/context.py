"""Prefills a context: a sequence of text and image segments, each of which attends to all before it."""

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
from stages.mot.block_runner import BlockRunner, Resumable, Span
from stages.mot.messages import Frames, Grid
from stages.mot.network import Network

Positions = NDArray[np.int64]  # (rotary axes, tokens)


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of text tokens, or an image with its start and end markers.

    Attention within an image is bidirectional, so both markers can be stored before its tokens.
    """

    ids: Sequence[int]
    positions: Positions  # the positions of `ids`, then those of the image's tokens
    frames: Frames | None = None  # pixels for the ViT
    latents: Tensor | None = None  # or else clean VAE latents, (frames, rows, columns, channels)

    @property
    def tokens(self) -> int:
        return self.positions.shape[1]


Context = tuple[Segment, ...]


def usage_of(context: Context) -> Usage:
    text = sum(len(segment.ids) for segment in context)
    return Usage(text, sum(segment.tokens for segment in context) - text)


class VisionEncoder(ABC):
    """A family's ViT, and its position embeddings for latent tokens."""

    @abstractmethod
    def encode(self, frames: Frames) -> Resumable[Tensor]:
        """Returns the ViT's tokens, projected to the decoder's hidden size."""

    @abstractmethod
    def position_embeddings(self, grid: Grid) -> Tensor:
        """Returns the position embedding of each latent token in the grid."""


class ContextEncoder:
    def __init__(self, network: Network, vision: VisionEncoder) -> None:
        self.network, self.vision, self.runner = network, vision, BlockRunner(network)
        shape, runtime = network.shape, network.runtime
        size = shape.layers, 0, 2, shape.kv_heads, shape.head_dim
        self.empty = torch.empty(size, dtype=runtime.dtype, device=runtime.device)

    def prefill(self, contexts: Sequence[Context]) -> Resumable[list[Tensor]]:
        """Returns each context's KV cache. The contexts are batched by segment, and a shared prefix runs once."""
        known: dict[Context, Tensor] = {(): self.empty}
        for depth in range(1, max(map(len, contexts)) + 1):
            wanted = list(dict.fromkeys(context[:depth] for context in contexts if len(context) >= depth))
            states, spans = [], []
            for *earlier, segment in wanted:
                states.append((yield from self._embed(segment)))
                patches = 0 if segment.latents is None else math.prod(segment.latents.shape[:3])
                spans.append(self.span(segment, known[tuple(earlier)], patches))
            grown = yield from self.runner.prefill(states, spans)
            known = {key: known[key] for key in known if key in contexts} | dict(zip(wanted, grown, strict=True))
        return [known[context] for context in contexts]

    def span(self, segment: Segment, context: Tensor, patches: int, branch: int = 0) -> Span:
        return Span(
            branch=branch,
            texts=segment.tokens - patches,
            patches=patches,
            mesh=Mesh(),
            rotary=self.network.rotary(self.network.runtime.tensor(segment.positions)),
            context=context,
            causal=segment.tokens == len(segment.ids),
        )

    def _embed(self, segment: Segment) -> Resumable[Tensor]:
        network = self.network
        states = [network.embed(segment.ids)]
        if segment.frames is not None:
            states.append((yield from self.vision.encode(segment.frames)))
        if segment.latents is not None:
            frames, rows, columns, _ = segment.latents.shape
            clean = network.embed_latents(segment.latents.flatten(0, 2).to(network.runtime.device))
            states.append(
                clean
                + network.time_embeddings(torch.zeros(1))
                + self.vision.position_embeddings((frames, rows, columns))
            )
        return torch.cat(states)
