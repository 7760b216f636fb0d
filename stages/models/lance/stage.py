"""Lance's sequence layout, with M-RoPE positions in time, height and width."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.contract import StageOptions
from stages.models.lance import IMAGE, VIDEO
from stages.models.lance.vision import LanceVisionEncoder, tower_grid
from stages.mot.context import Context, Segment
from stages.mot.denoising import Branch, DenoiseInputs
from stages.mot.messages import Denoise, GenerateText, Grid, Part, Posterior, Visual
from stages.mot.network import Network
from stages.mot.stage import MotStage, sample_posterior

CHANNELS = 48
SEEN_SOURCE_TIME = 1000  # the temporal position of the ViT tokens of an edit's input


def text_segment(ids: Sequence[int], start: int) -> Segment:
    return Segment(ids, np.tile(start + np.arange(len(ids)), (3, 1)))


def joined(*texts: Segment) -> Segment:
    """Concatenates text segments, so that one forward pass prefills them."""
    return Segment([token for text in texts for token in text.ids], np.hstack([text.positions for text in texts]))


class ImageStage(MotStage):
    folder = IMAGE
    default_max_tokens = 256

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options, self.folder)
        self.frame_time = self.config.get("vision_config", {}).get("tokens_per_second", 2)
        file = f"{self.folder}/model.safetensors"
        # The dummy checkpoint's tokenizer is incomplete.
        words = None if options.checkpoint.dummy else len(self.tokenizer)
        network = Network(self.runtime, file, self.config, CHANNELS, words)
        self.set_modules(network, LanceVisionEncoder(self.runtime, file, self.config["hidden_size"]))

    def build_text_context(self, message: GenerateText) -> tuple[Context, Segment]:
        (*context, last), at = self._placed(message.parts)
        return (*context, Segment(last.ids[:-1], last.positions[:, :-1])), text_segment(last.ids[-1:], at - 1)

    def build_denoise_inputs(self, message: Denoise) -> DenoiseInputs:
        source = next((part.posterior for part in message.before if isinstance(part, Visual)), None)
        noise, source_noise = self.noise(message, source or message.first_frame)
        before, at = self._placed(message.before)
        if source:
            before[-1].positions[0] += SEEN_SOURCE_TIME - before[-1].positions[0, 0]
            before.append(
                self._image_segment(
                    message.grid, at, latents=sample_posterior(source, source_noise).permute(1, 2, 3, 0)
                )
            )
            at = int(before[-1].positions.max()) + 1
        if message.first_frame:
            noise[:1] = sample_posterior(message.first_frame, source_noise).permute(1, 2, 3, 0)
        prompt = text_segment(self.tokenise(message.prompt), at)
        # In the unconditional branch, the text after the prompt keeps its positions, and only the target's shift.
        after = text_segment(self.tokenise(message.after or ""), at + prompt.tokens)
        branches = []
        for texts in ([prompt, after], [after]):
            if source:
                branches.append(Branch((*before, joined(*texts)), Segment(self.markers, before[-1].positions)))
            else:
                target = self._image_segment(message.grid, at + sum(text.tokens for text in texts))
                branches.append(Branch((joined(*before, *texts),), target))
        return DenoiseInputs(branches, noise)

    def noise(self, message: Denoise, source: Posterior | None) -> tuple[Tensor, Tensor]:
        """Returns noise for the target, and for the input's posterior, which the reference code does not seed."""
        generator, segments = (
            torch.Generator().manual_seed(message.seed),
            2 if source and not message.first_frame else 1,
        )
        # The reference code also samples noise for an edit's input.
        rows = torch.randn(segments * math.prod(message.grid), CHANNELS, generator=generator)
        target = rows.view(segments, *message.grid, CHANNELS)[-1]
        return target, torch.randn(source.mean.shape if source else (), generator=generator)

    def _placed(self, parts: Sequence[Part]) -> tuple[list[Segment], int]:
        """Returns the parts' segments, starting at position 0, and the next free position."""
        segments, at = [], 0
        # Adjacent texts are tokenised together, as a rendered template would be.
        for visual, run in itertools.groupby(filter(None, parts), lambda part: None if isinstance(part, str) else part):
            if isinstance(visual, Visual):
                segments.append(self._image_segment(tower_grid(visual.frames), at, frames=visual.frames))
            else:
                segments.append(text_segment(self.tokenise(*(part for part in run if isinstance(part, str))), at))
            at = int(segments[-1].positions.max()) + 1
        return segments, at

    def _image_segment(self, grid: Grid, start: int, **content: Any) -> Segment:
        cells = start + 1 + np.indices(grid).reshape(3, -1) * [[self.frame_time], [1], [1]]
        return Segment(self.markers, np.hstack([[[start, cells.max() + 1]] * 3, cells]), **content)


class VideoStage(ImageStage):
    folder = VIDEO
