"""Lance's Qwen2.5-VL ViT, and its sinusoidal position embeddings for latent tokens."""

import numpy as np
import torch
from torch import Tensor
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

from stages.execution.runtime import Runtime
from stages.execution.sdpa import one_off_attention
from stages.models.lance import TOWER
from stages.models.lance.sizes import TOWER_CELL
from stages.mot import TABLE_SIDE
from stages.mot.block_runner import Resumable
from stages.mot.context import VisionEncoder
from stages.mot.messages import Frames, Grid

MEAN, DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
PATCH = TOWER_CELL // 2
BUNDLED = "vit_model."


def tower_grid(frames: Frames) -> Grid:
    """Returns the ViT's token grid. It takes frames in pairs, and an odd last frame is repeated."""
    return (len(frames) + 1) // 2, frames.shape[1] // TOWER_CELL, frames.shape[2] // TOWER_CELL


def sincos_table(width: int) -> Tensor:
    angles = torch.arange(TABLE_SIDE)[:, None] / 10_000 ** (torch.arange(width // 2, dtype=torch.float64) * 2 / width)
    return torch.cat([angles.sin(), angles.cos()], 1)


class LanceVisionEncoder(VisionEncoder):
    def __init__(self, runtime: Runtime, file: str, width: int) -> None:
        self.runtime, checkpoint = runtime, runtime.checkpoint
        stated = checkpoint.read(f"{TOWER}/config.json")
        config = Qwen2_5_VLVisionConfig.from_dict(stated.get("vision_config", stated), attn_implementation="sdpa")
        # The reference code loads the decoder's file last, so a ViT bundled in that file takes precedence.
        bundled = not checkpoint.dummy and any(name.startswith(BUNDLED) for name in checkpoint.shapes(file))
        file, prefix = (file, BUNDLED) if bundled else (f"{TOWER}/vit.safetensors", "")
        self.tower = runtime.load_single_file(
            lambda: Qwen2_5_VisionTransformerPretrainedModel(config), file, [("^", prefix)]
        )
        self.mean, self.deviation = runtime.tensor([MEAN, DEVIATION])
        third = width // 6 * 2
        self.tables = [
            sincos_table(part).to(runtime.device, runtime.dtype) for part in (third, third, width - 2 * third)
        ]

    def encode(self, frames: Frames) -> Resumable[Tensor]:
        """The ViT never attends across pairs of frames, so this encodes one pair at a time and yields between them."""
        (pairs, rows, columns), tokens = tower_grid(frames), []
        grid = self.runtime.tensor([[1, 2 * rows, 2 * columns]])
        for first in range(0, 2 * pairs, 2):
            pixels = self.runtime.tensor(frames[[first, min(first + 1, len(frames) - 1)]]) / 255
            cells = ((pixels - self.mean) / self.deviation).view(2, rows, 2, PATCH, columns, 2, PATCH, 3)
            patches = cells.permute(1, 4, 2, 5, 7, 0, 3, 6).reshape(4 * rows * columns, -1)
            with one_off_attention(patches):
                tokens.append(self.tower(patches.to(self.runtime.dtype), grid).pooler_output)
            yield
        return torch.cat(tokens)

    def position_embeddings(self, grid: Grid) -> Tensor:
        """The reference code uses a flat index, so in its widest bucket a row wraps into the next one."""
        frame, row, column = self.runtime.tensor(np.indices(grid).reshape(3, -1))
        indices = frame, row + column // TABLE_SIDE, column % TABLE_SIDE
        return torch.cat([table[index] for table, index in zip(self.tables, indices, strict=True)], 1)
