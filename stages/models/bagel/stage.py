"""BAGEL's sequence layout: a text lies between a start and an end token, and an image's tokens share one position."""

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
from stages.mot.context import Context, Segment
from stages.mot.denoising import Branch, DenoiseInputs
from stages.mot.messages import Denoise, GenerateText, Part
from stages.mot.network import Network
from stages.mot.stage import MotStage, sample_posterior

TOKEN_VALUES = 64  # 2 x 2 latents of 16 channels


def packed(latents: Tensor) -> Tensor:
    """Patchifies (channels, 1, height, width) to (1, rows, columns, token channels)."""
    return latents.unflatten(2, (-1, 2)).unflatten(4, (-1, 2)).permute(1, 2, 4, 3, 5, 0).flatten(3)


def next_position(context: Sequence[Segment]) -> int:
    return int(context[-1].positions.max()) + 1 if context else 0


class BagelStage(MotStage):
    default_max_tokens = 512

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options, ROOT)
        self.ends.add(self.start_id)  # the reference code also ends its text at this token
        network = Network(self.runtime, WEIGHTS, self.config, TOKEN_VALUES, None)
        self.set_modules(network, BagelVisionEncoder(self.runtime, self.config["hidden_size"]))

    def build_text_context(self, message: GenerateText) -> tuple[Context, Segment]:
        context = self._extended((), message.parts, torch.Generator().manual_seed(message.seed))
        return context, Segment([self.start_id], np.array([[next_position(context)]]))

    def build_denoise_inputs(self, message: Denoise) -> DenoiseInputs:
        generator, (_, rows, columns) = torch.Generator().manual_seed(message.seed), message.grid
        no_text = self._extended((), message.before, generator)
        no_pictures = asked = self._extended(no_text, [message.prompt], generator)
        if len(texts := [part for part in message.before if isinstance(part, str)]) < len(message.before):
            no_pictures = self._extended(no_text[: len(texts)], [message.prompt], generator)
        full = asked if message.after is None else self._extended(asked, [message.after], generator)
        contexts = full, no_text, no_pictures
        branches = {each: Branch(each, self._image_segment(each, rows * columns)) for each in contexts}
        noise = torch.randn(*message.grid, TOKEN_VALUES, generator=generator)
        return DenoiseInputs([branches[each] for each in contexts], noise)

    def _extended(self, context: Context, parts: Sequence[Part], generator: torch.Generator) -> Context:
        segments = list(context)
        for part in parts:
            if isinstance(part, str):
                ids = [self.start_id, *self.tokenise(part), self.end_id]
                segments.append(Segment(ids, next_position(segments) + np.arange(len(ids))[None]))
                continue
            if part.posterior:
                latents = packed(
                    sample_posterior(part.posterior, torch.randn(part.posterior.mean.shape, generator=generator))
                )
                segments.append(self._image_segment(segments, latents.numel() // TOKEN_VALUES, latents=latents))
            segments.append(self._image_segment(segments, part.frames[0, ::PATCH, ::PATCH, 0].size, frames=part.frames))
        return tuple(segments)

    def _image_segment(self, context: Sequence[Segment], tokens: int, **content: Any) -> Segment:
        return Segment(self.markers, np.full((1, tokens + 2), next_position(context)), **content)
