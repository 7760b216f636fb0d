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
from stages.flow.blocks import Lane, linear_gelu
from stages.flow.mesh import KeysValues, Mesh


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
    is_text: Tensor  # (tokens, 1)
    rotary: Tensor  # (tokens, 2, head_dim): cos and signed sin; the identity for text tokens


def modulate(x: Tensor, norm: Any, shift: Tensor, scale: Tensor) -> Tensor:
    modulated: Tensor = norm(x) * (1 + scale) + shift
    return modulated


def select_by_modality(is_text: Tensor, pairs: Tensor) -> list[Tensor]:
    """From each (image, text) pair of modulation vectors, selects the one that applies to each token."""
    return [torch.where(is_text, text, image) for image, text in pairs]


def before_attention(x: Tensor, is_text: Tensor, rotary: Tensor, modulation: Tensor, block: Any) -> tuple[Tensor, ...]:
    attention = block.attn1
    qkv = attention.to_qkv(modulate(x, block.norm1.norm, *select_by_modality(is_text, modulation[:2])))
    q, k, v = qkv.unflatten(1, (3, attention.heads, -1)).unbind(1)
    cos, sin = rotary.split(1, dim=1)

    def apply_rope(y: Tensor) -> Tensor:
        return (y * cos + y.unflatten(2, (2, -1)).flip(2).flatten(2) * sin).to(y.dtype)

    return apply_rope(attention.norm_q(q)), apply_rope(attention.norm_k(k)), v


def after_attention(x: Tensor, is_text: Tensor, attn_out: Tensor, modulation: Tensor, block: Any) -> Tensor:
    gate, shift, scale, feed_gate = select_by_modality(is_text, modulation[2:])
    x = x + block.attn1.to_out[0](attn_out) * gate
    hidden = linear_gelu(modulate(x, block.norm2, shift, scale), block.ff.net[0].proj)
    result: Tensor = x + block.ff.net[2](hidden) * feed_gate
    return result


class Transformer:
    def __init__(self, model: Any, runtime: Runtime) -> None:
        self.model, self.runtime, self.blocks = model, runtime, model.transformer_blocks
        for block in self.blocks:
            block.attn1.to_qkv = fuse(block.attn1.to_q, block.attn1.to_k, block.attn1.to_v)
            runtime.quantize(block, "attn1.to_qkv", "attn1.to_out.0", "ff.net.0.proj", "ff.net.2", quantize_inputs=True)
        runtime.weights.move_to_device(self.blocks)
        self._before = runtime.compile(before_attention, rows=3)
        self._after = runtime.compile(after_attention, rows=3)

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
        is_text = torch.arange(len(rotary), device=cos.device)[:, None] < lane.texts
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
        for index in blocks:
            self.runtime.weights.load_block(index)
            block = self.blocks[index]
            modulation = block.norm1.linear(time).view(6, 2, -1)
            q, k, v = self._before(x, is_text, rotary, modulation, block)
            if kv_out is not None:
                kv_out.append((k, v.contiguous()))
            attn_out = []
            for lane, own_q, own_k, own_v in zip(lanes, q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
                context = lane.condition.context[index] if lane.condition.context else None
                attn_out.append(lane.mesh.attend(own_q, own_k, own_v, lane.texts + lane.patches, context).flatten(1))
            x = self._after(x, is_text, torch.cat(attn_out), modulation, block)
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
