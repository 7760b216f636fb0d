"""What differs between Qwen-Image's variants and checkpoints, read without loading them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from stages.checkpoint import Checkpoint
from stages.sizes import Size, Sizes

PIPELINES = {"QwenImagePipeline": "base", "QwenImageEditPipeline": "edit", "QwenImageEditPlusPipeline": "plus"}
PATCH = 16  # pixels a side
SOURCE_AREA, PLUS_VISION_AREA = 1024 * 1024, 384 * 384


def with_area(size: Size, area: int) -> Size:
    ratio = size.width / size.height
    width = math.sqrt(area * ratio)
    return Size(round(width / 32) * 32, round(width / ratio / 32) * 32)


class QwenSizes(Sizes):
    def for_edit(self, sources: Sequence[Size]) -> Size:
        return self.like(with_area(sources[-1], SOURCE_AREA))


# Sources keep their size, since the text encoder and the VAE may each want another.
SIZES = QwenSizes(Size(1024, 1024), PATCH, (PATCH, 2048), None, source_aspect=16, source_pixels=2 * 8192 * 8192)


@dataclass(frozen=True)
class ModelInfo:
    variant: str
    vocabulary: int
    text_width: int
    channels: int  # of a patch

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "ModelInfo":
        text, dit = checkpoint.read("text_encoder/config.json"), checkpoint.read("transformer/config.json")
        return cls(
            PIPELINES[checkpoint.read("model_index.json")["_class_name"]],
            (text.get("text_config") or text).get("vocab_size", 152064),
            dit.get("joint_attention_dim", 3584),
            dit.get("in_channels", 64),
        )

    @property
    def edits(self) -> bool:
        return self.variant != "base"

    @property
    def tokenizer(self) -> str:
        return "processor" if self.edits else "tokenizer"

    @property
    def preamble(self) -> int:
        """The length of the template's prefix in tokens. Its hidden states are dropped."""
        return 64 if self.edits else 34
