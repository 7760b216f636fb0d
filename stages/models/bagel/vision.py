"""BAGEL's SigLIP ViT, which takes any resolution, and the position embedding tables stored with it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import SiglipVisionConfig
from transformers.models.siglip.modeling_siglip import SiglipEncoder

from stages.execution.runtime import Runtime
from stages.execution.sdpa import one_off_attention
from stages.models.bagel import WEIGHTS
from stages.models.bagel.options import PATCH, PATCHES_A_SIDE
from stages.mot import TABLE_SIDE
from stages.mot.block_runner import Resumable
from stages.mot.context import VisionEncoder
from stages.mot.messages import Frames, Grid

RENAMES = (
    (r"^(\w+_embedding)\.", r"vit_model.vision_model.embeddings.\1."),
    (r"^(encoder|post_layernorm)\.", r"vit_model.vision_model.\1."),
    (r"^fc", "connector.fc"),
    (r"_pos_embed\.weight", "_pos_embed.pos_embed"),
)


class Tower(nn.Module):
    def __init__(self, stated: dict[str, Any], width: int) -> None:
        super().__init__()
        config = SiglipVisionConfig.from_dict(stated, attn_implementation="sdpa")
        config.num_hidden_layers -= 1  # the last is not stored
        self.patch_embedding = nn.Linear(3 * PATCH**2, config.hidden_size)
        self.position_embedding = nn.Embedding(PATCHES_A_SIDE**2, config.hidden_size)
        self.encoder = SiglipEncoder(config)
        self.post_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.fc1, self.fc2 = nn.Linear(config.hidden_size, width), nn.Linear(width, width)
        self.vit_pos_embed = nn.Embedding(PATCHES_A_SIDE**2, width)
        self.latent_pos_embed = nn.Embedding(TABLE_SIDE**2, width)


def crop_table(table: nn.Embedding, side: int, rows: int, columns: int) -> Tensor:
    return table.weight.view(side, side, -1)[:rows, :columns].flatten(0, 1)


class BagelVisionEncoder(VisionEncoder):
    def __init__(self, runtime: Runtime, width: int) -> None:
        self.runtime, config = runtime, runtime.checkpoint.read("vit_config.json")
        self.tower = runtime.load_single_file(lambda: Tower(config, width), WEIGHTS, RENAMES)

    def encode(self, frames: Frames) -> Resumable[Tensor]:
        tower, pixels = self.tower, self.runtime.tensor(frames[0], torch.float32) / 255 * 2 - 1
        patches = pixels.unflatten(1, (-1, PATCH)).unflatten(0, (-1, PATCH)).transpose(1, 2).flatten(2)
        grid = PATCHES_A_SIDE, patches.shape[0], patches.shape[1]
        x = tower.patch_embedding(patches.flatten(0, 1).to(self.runtime.dtype))
        x = x + crop_table(tower.position_embedding, *grid)
        with one_off_attention(x):
            x = tower.post_layernorm(tower.encoder(x[None]).last_hidden_state[0])
        tokens: Tensor = tower.fc2(F.gelu(tower.fc1(x), approximate="tanh")) + crop_table(tower.vit_pos_embed, *grid)
        yield
        return tokens

    def position_embeddings(self, grid: Grid) -> Tensor:
        return crop_table(self.tower.latent_pos_embed, TABLE_SIDE, *grid[1:])
