"""The DiT's forward pass on diffusers' modules, which can run any range of blocks for any CFG branches.

The branches' tokens are packed in one (tokens, width) matrix, so each matmul runs once for all of them. Attention runs
for each branch separately, so it needs no padding or mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stages.execution.fusion import fuse
from stages.execution.runtime import Runtime
from stages.flow.adaln import AdaLnBlocks
from stages.flow.blocks import Lane
from stages.flow.fused_ops import QkNorm
from stages.flow.mesh import KeysValues, Mesh

LAYERS = ("attn1.to_qkv", "attn1.to_out.0", "ff.net.0.proj", "ff.net.2")
EPS = 1e-5


@dataclass(frozen=True)
class Condition:
    """The conditioning of one CFG branch, already projected to the model's hidden size."""

    glyphs: Tensor  # (text tokens, width)
    prior: Tensor  # (patches, width), or one row for all
    context: Sequence[KeysValues] = ()  # the input images' keys and values, for each block


@dataclass(frozen=True, kw_only=True)
class DitLane(Lane):
    """A CFG branch with its conditioning and RoPE table, which stay on the device between steps."""

    condition: Condition
    is_text: Tensor  # (tokens,) of 0 and 1, which is each token's row in a block's modulation
    rotary: Tensor  # (tokens, 2, head_dim): cos and signed sin; the identity for text tokens


class Transformer:
    def __init__(self, model: Any, runtime: Runtime) -> None:
        self.model, self.runtime, self.blocks = model, runtime, model.transformer_blocks
        for block in self.blocks:
            block.attn1.to_qkv = fuse(block.attn1.to_q, block.attn1.to_k, block.attn1.to_v)
            runtime.quantize(block, *LAYERS, quantize_inputs=True)
        runtime.weights.move_to_device(self.blocks)
        self._layers = [[block.get_submodule(name) for name in LAYERS] for block in self.blocks]
        self._adaln = AdaLnBlocks(runtime, EPS)

    def condition(self, glyphs: Tensor, prior: Tensor | None, context: Sequence[KeysValues] = ()) -> Condition:
        """`prior=None` gives the unconditional branch: zero embeddings, which still go through the projector."""
        table = self.model.prior_token_embedding
        embedded = table.weight.new_zeros(1, table.embedding_dim) if prior is None else table(prior)
        return Condition(self.model.glyph_projector(glyphs), self.model.prior_projector(embedded), context)

    def lane(self, branch: int, condition: Condition, latents: Tensor, mesh: Mesh) -> DitLane:
        with torch.device(self.runtime.device):
            cos, sin = self.model.rope(latents)
        lane = Lane(branch=branch, texts=len(condition.glyphs), patches=len(cos), mesh=mesh)
        first, second = sin.chunk(2, -1)
        patch_rotary = torch.stack([cos, torch.cat([-first, second], -1)], 1)
        text_rotary = torch.stack([torch.ones_like(cos[0]), torch.zeros_like(cos[0])])
        rotary = torch.cat([text_rotary.expand(lane.texts, -1, -1), patch_rotary])
        is_text = (torch.arange(len(rotary), device=cos.device) < lane.texts).long()
        return DitLane(**vars(lane), condition=condition, is_text=is_text[lane.mine], rotary=rotary[lane.mine])

    def time_embeddings(self, timesteps: Tensor, size: Sequence[int], crop: Sequence[int] = (0, 0)) -> Tensor:
        """Returns each timestep's embedding, (steps, width). `size` is (height, width)."""
        target, corner = (self.runtime.tensor([pair] * len(timesteps)) for pair in (size, crop))
        times: Tensor = self.model.time_condition_embed(timesteps.to(target.device), target, corner, self.runtime.dtype)
        return times

    def embed_inputs(self, latents: Tensor, lanes: Sequence[DitLane]) -> list[Tensor]:
        patches = self.model.image_projector(latents.to(self.runtime.dtype))[0]
        return [torch.cat([lane.condition.glyphs, patches + lane.condition.prior])[lane.mine] for lane in lanes]

    def run(
        self,
        states: Sequence[Tensor],
        lanes: Sequence[DitLane],
        blocks: range,
        time: Tensor,
        kv_out: list[KeysValues] | None = None,
    ) -> list[Tensor]:
        """Runs these blocks. Each block's keys and values are appended to `kv_out`, if it is given."""
        if not lanes or not blocks:
            return list(states)
        x, sizes = torch.cat(list(states)), [len(state) for state in states]
        is_text, rotary = torch.cat([lane.is_text for lane in lanes]), torch.cat([lane.rotary for lane in lanes])
        attn_out = torch.empty_like(x)
        for index in blocks:
            self.runtime.weights.load_block(index)
            layers = self._layers[index]
            modulation = self.blocks[index].norm1.linear(time).view(6, 2, -1).transpose(0, 1)
            projected = self._adaln.before_attention(x, is_text, modulation, layers)
            q, k, v = self._adaln.ops.norm_rope(projected, rotary, QkNorm(EPS, centred=True), interleaved=False)
            if kv_out is not None:
                kv_out.append((k, v.contiguous()))
            for lane, *own, out in zip(lanes, *(each.split(sizes) for each in (q, k, v, attn_out)), strict=True):
                context = lane.condition.context[index] if lane.condition.context else None
                lane.mesh.attend(*own, lane.texts + lane.patches, context, into=[out.view_as(own[0])])
            x = self._adaln.after_attention(x, is_text, attn_out, modulation, layers)
        return list(x.split(sizes))

    def project_out(self, states: Sequence[Tensor], lanes: Sequence[DitLane], time: Tensor, into: Tensor) -> None:
        """Writes this rank's shard of the velocities to `into`, which is (branches, patches, patch channels)."""
        for state, lane in zip(states, lanes, strict=True):
            out = self.model.proj_out(self.model.norm_out(state[None, lane.text :], time[None]))[0]
            into[lane.branch, max(lane.mine.start - lane.texts, 0) :][: len(out)] = out

    def unpatch(self, patches: Tensor, latents: Tensor) -> Tensor:
        """Rearranges patches into the latents' layout."""
        side = self.model.config.patch_size
        grid = patches.view(len(patches), latents.shape[2] // side, latents.shape[3] // side, -1, side, side)
        return grid.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)
