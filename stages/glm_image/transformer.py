"""The DiT's forward pass over diffusers' weights, as ranges of blocks over chosen branches.

The branches' tokens lie end to end in one (tokens, width) matrix, so each product runs once for all of
them. Attention alone looks across tokens, and it runs within each branch: no padding, and so no mask.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from stages.runtime import Runtime, fuse

FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]
KeysValues = tuple[Tensor, Tensor]  # each (tokens, heads, head_dim)


@dataclass(frozen=True)
class Branch:
    """What one guidance branch is conditioned on, already projected to the model's width."""

    glyphs: Tensor  # (text tokens, width)
    prior: Tensor  # (patches, width), or one row for all
    context: Sequence[KeysValues] = ()  # by block: the sources' keys and values


@dataclass(frozen=True)
class Rows:
    """Some branches of one picture, each as its text tokens and then its patches."""

    branches: Sequence[Branch]
    spans: Sequence[slice]
    grid: tuple[int, int]
    is_text: Tensor  # (tokens, 1)
    rotary: Tensor  # (tokens, 2, head_dim): cos and signed sin, which leave text as it is


def modulate(x: Tensor, norm: Any, shift: Tensor, scale: Tensor) -> Tensor:
    modulated: Tensor = norm(x) * (1 + scale) + shift
    return modulated


def pick(is_text: Tensor, pairs: Tensor) -> list[Tensor]:
    """Each token's own half of each (image, text) pair."""
    return [torch.where(is_text, text, image) for image, text in pairs]


def before_attention(x: Tensor, is_text: Tensor, rotary: Tensor, modulation: Tensor, block: Any) -> tuple[Tensor, ...]:
    attention = block.attn1
    qkv = attention.to_qkv(modulate(x, block.norm1.norm, *pick(is_text, modulation[:2])))
    q, k, v = qkv.unflatten(1, (3, attention.heads, -1)).unbind(1)
    cos, sin = rotary.split(1, dim=1)

    def turn(y: Tensor) -> Tensor:
        return (y * cos + y.unflatten(2, (2, -1)).flip(2).flatten(2) * sin).to(y.dtype)

    return turn(attention.norm_q(q)), turn(attention.norm_k(k)), v


def after_attention(x: Tensor, is_text: Tensor, mixed: Tensor, modulation: Tensor, block: Any) -> Tensor:
    gate, shift, scale, feed_gate = pick(is_text, modulation[2:])
    x = x + block.attn1.to_out[0](mixed) * gate
    result: Tensor = x + block.ff(modulate(x, block.norm2, shift, scale)) * feed_gate
    return result


class Transformer:
    def __init__(self, model: Any, runtime: Runtime) -> None:
        self.model, self.runtime = model, runtime
        self.blocks = range(len(model.transformer_blocks))
        for block in model.transformer_blocks:
            block.attn1.to_qkv = fuse(block.attn1.to_q, block.attn1.to_k, block.attn1.to_v)
        self._before = runtime.compile(before_attention, rows=3)
        self._after = runtime.compile(after_attention, rows=3)

    def branch(self, glyphs: Tensor, prior: Tensor | None, context: Sequence[KeysValues] = ()) -> Branch:
        """With no prior ids, the dropped prior: zeros, which the projector's biases still act on."""
        table = self.model.prior_token_embedding
        embedded = table.weight.new_zeros(1, table.embedding_dim) if prior is None else table(prior)
        return Branch(self.model.glyph_projector(glyphs), self.model.prior_projector(embedded), context)

    def rows(self, branches: Sequence[Branch], latents: Tensor) -> Rows:
        """The tables for a pass over these branches. They stay on the device from step to step."""
        height, width = (side // self.model.config.patch_size for side in latents.shape[2:])
        with torch.device(self.runtime.device):
            cos, sin = self.model.rope(latents)
        first, second = sin.chunk(2, -1)
        turned = torch.stack([cos, torch.cat([-first, second], -1)], 1)
        still = torch.stack([torch.ones_like(cos[0]), torch.zeros_like(cos[0])])
        texts = [len(branch.glyphs) for branch in branches]
        rotary = torch.cat([part for text in texts for part in (still.expand(text, -1, -1), turned)])
        is_text = torch.cat([torch.arange(text + len(cos), device=cos.device) < text for text in texts])
        ends = itertools.accumulate((text + len(cos) for text in texts), initial=0)
        spans = [slice(*pair) for pair in itertools.pairwise(ends)]
        return Rows(branches, spans, (height, width), is_text[:, None].clone(), rotary)

    def times(self, timesteps: Tensor, size: Sequence[int], crop: Sequence[int] = (0, 0)) -> Tensor:
        """The conditioning of each timestep, (steps, time width). `size` is height, width."""
        target, corner = (self.runtime.tensor([pair] * len(timesteps)) for pair in (size, crop))
        times: Tensor = self.model.time_condition_embed(timesteps.to(target.device), target, corner, self.runtime.dtype)
        return times

    def enter(self, latents: Tensor, rows: Rows) -> Tensor:
        patches = self.model.image_projector(latents.to(self.runtime.dtype))[0]
        return torch.cat([part for branch in rows.branches for part in (branch.glyphs, patches + branch.prior)])

    def run(self, x: Tensor, rows: Rows, time: Tensor, blocks: range, kept: list[KeysValues] | None = None) -> Tensor:
        """Runs these blocks. Each block's keys and values are appended to `kept`, if it is given."""
        with sdpa_kernel(FASTEST_FIRST, set_priority=True) if x.is_cuda else contextlib.nullcontext():
            for index in blocks:
                block = self.model.transformer_blocks[index]
                modulation = block.norm1.linear(time).view(6, 2, -1)
                q, k, v = self._before(x, rows.is_text, rows.rotary, modulation, block)
                if kept is not None:
                    kept.append((k, v.contiguous()))
                x = self._after(x, rows.is_text, self._attend(q, k, v, rows, index), modulation, block)
        return x

    def leave(self, x: Tensor, rows: Rows, time: Tensor) -> Tensor:
        """Each branch's velocity, (branches, channels, height, width) in float32."""
        (height, width), patch = rows.grid, self.model.config.patch_size
        patches = torch.stack([x[span][-height * width :] for span in rows.spans])
        out: Tensor = self.model.proj_out(self.model.norm_out(patches, time[None]))
        out = out.view(len(patches), height, width, -1, patch, patch).permute(0, 3, 1, 4, 2, 5)
        return out.flatten(4, 5).flatten(2, 3).float()

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, rows: Rows, block: int) -> Tensor:
        mixed = []
        for branch, span in zip(rows.branches, rows.spans, strict=True):
            seen = [k[span], v[span]]
            if branch.context:
                seen = [torch.cat(pair) for pair in zip(branch.context[block], seen, strict=True)]
            heads = F.scaled_dot_product_attention(*(each[None].transpose(1, 2) for each in (q[span], *seen)))
            mixed.append(heads[0].transpose(0, 1).flatten(1))
        return torch.cat(mixed)
