"""Registers GLM-Image's AR with vLLM, and encodes a job's grid sizes in its prompt.

vLLM gives a model only token ids, and no id says how large a grid is. So each start marker is replaced by an id above
the vocabulary that encodes the next grid's size, and the model embeds that id as the marker. Text-to-image generates
two grids after its last marker; the token before the marker encodes the second. This also keeps prompts with different
grids apart in vLLM's prefix cache.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from stages.models.glm_image.grids import Grid, Ids

ARCHITECTURE = "StagegraphGlmImagePrior"
SIDES = 129  # a grid's side is at most 128, which is the preview of a 2048x32 picture
GRIDS = SIDES**2


def register() -> None:
    """The entry point. Every vLLM process calls it, so it imports no model code."""
    from vllm import ModelRegistry

    if ARCHITECTURE not in ModelRegistry.get_supported_archs():
        ModelRegistry.register_model(ARCHITECTURE, "stages.models.glm_image.vllm_model:PriorModel")


@dataclass(frozen=True)
class GridMarkers:
    """The token ids that the stage and the vLLM model agree on. The model gets them through its config."""

    words: int  # the checkpoint's vocabulary; then GRIDS ids for `start`, then GRIDS for `size_end`
    start: int
    size_end: int  # closes the size that a prompt states before its last start marker
    codes: int  # the ids that may be sampled

    def overrides(self) -> dict[str, Any]:
        text = {"vocab_size": self.words + 2 * GRIDS}
        return {"architectures": [ARCHITECTURE], "text_config": text, "marks": asdict(self)}

    def write(self, prompt: Ids, sources: Sequence[Grid], generated: Sequence[Grid]) -> Ids:
        starts = np.flatnonzero(prompt == self.start)
        if len(starts) != len(sources) + 1 or prompt[-2:].tolist() != [self.size_end, self.start]:
            raise ValueError("the processor did not put one start marker before each source, and one after the size")
        marked = prompt.copy()
        marked[starts] = [self.words + rows * SIDES + columns for rows, columns in (*sources, generated[0])]
        for rows, columns in generated[1:]:
            marked[-2] = self.words + GRIDS + rows * SIDES + columns
        return marked

    def read(self, tokens: Sequence[int]) -> tuple[list[int | Grid], list[Grid]]:
        """Returns the prompt's text lengths and input grids, and the grids to generate. Output tokens may follow."""
        starts = [at for at, token in enumerate(tokens) if 0 <= token - self.words < GRIDS]
        if not starts:  # vLLM's own warm-up
            return [len(tokens)], []
        items: list[int | Grid] = []
        end = 0
        for at in starts:
            rows, columns = divmod(tokens[at] - self.words, SIDES)
            items += [at + 1 - end, (rows, columns)]
            end = at + 1 + rows * columns
        second = tokens[starts[-1] - 1] - self.words - GRIDS
        return items[:-1], [(rows, columns), *([divmod(second, SIDES)] if second >= 0 else [])]
