"""BAGEL's blocks: each text between a start and an end token, and each picture at a single position."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.checkpoint import ROOT
from stages.contract import StageOptions
from stages.models.bagel import WEIGHTS
from stages.models.bagel.options import PATCH
from stages.models.bagel.vision import BagelVisionEncoder
from stages.mot.context import Block, Context
from stages.mot.denoising import Branch, Canvas
from stages.mot.messages import Draw, Part, Write
from stages.mot.network import Network
from stages.mot.stage import MotStage, sampled

TOKEN_VALUES = 64  # 2 x 2 latents of 16 channels


def packed(latents: Tensor) -> Tensor:
    """(channels, 1, height, width) as (1, rows, columns, values of a token)."""
    return latents.unflatten(2, (-1, 2)).unflatten(4, (-1, 2)).permute(1, 2, 4, 3, 5, 0).flatten(3)


def following(context: Sequence[Block]) -> int:
    return int(context[-1].positions.max()) + 1 if context else 0


class BagelStage(MotStage):
    usual_tokens = 512

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options, ROOT)
        self.ends.add(self.opening)  # the authors cut their text there too
        network = Network(self.runtime, WEIGHTS, self.config, TOKEN_VALUES, None)
        self.equip(network, BagelVisionEncoder(self.runtime, self.config["hidden_size"]))

    def lay_out_answer(self, message: Write) -> tuple[Context, Block]:
        context = self._extended((), message.parts, torch.Generator().manual_seed(message.seed))
        return context, Block([self.opening], np.array([[following(context)]]))

    def lay_out_picture(self, message: Draw) -> Canvas:
        generator, (_, rows, columns) = torch.Generator().manual_seed(message.seed), message.grid
        no_text = self._extended((), message.before, generator)
        no_pictures = asked = self._extended(no_text, [message.prompt], generator)
        if len(texts := [part for part in message.before if isinstance(part, str)]) < len(message.before):
            no_pictures = self._extended(no_text[: len(texts)], [message.prompt], generator)
        full = asked if message.after is None else self._extended(asked, [message.after], generator)
        contexts = full, no_text, no_pictures
        branches = {each: Branch(each, self._picture(each, rows * columns)) for each in contexts}
        noise = torch.randn(*message.grid, TOKEN_VALUES, generator=generator)
        return Canvas([branches[each] for each in contexts], noise)

    def _extended(self, context: Context, parts: Sequence[Part], generator: torch.Generator) -> Context:
        blocks = list(context)
        for part in parts:
            if isinstance(part, str):
                ids = [self.opening, *self.tokenise(part), self.closing]
                blocks.append(Block(ids, following(blocks) + np.arange(len(ids))[None]))
                continue
            if part.posterior:
                latents = packed(sampled(part.posterior, torch.randn(part.posterior.mean.shape, generator=generator)))
                blocks.append(self._picture(blocks, latents.numel() // TOKEN_VALUES, latents=latents))
            blocks.append(self._picture(blocks, part.frames[0, ::PATCH, ::PATCH, 0].size, frames=part.frames))
        return tuple(blocks)

    def _picture(self, context: Sequence[Block], tokens: int, **content: Any) -> Block:
        return Block(self.markers, np.full((1, tokens + 2), following(context)), **content)
