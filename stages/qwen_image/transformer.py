"""The DiT's forward pass over diffusers' weights, as ranges of blocks over any requests' branches.

A block has one set of weights for text and one for patches. All lanes' text lies in one matrix and all their patches
in another, so each product runs once. Attention runs within each lane: no padding, and so no mask.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stages.flow.blocks import Lane, linear_gelu
from stages.flow.mesh import Mesh
from stages.runtime import Runtime, fuse
from stages.weights.lora import Pair, adapted
from stages.weights.names import Names
from stages.weights.tuner import Tuner

# For patches and for text: the layers to fuse, the attention's output, the feed-forward, the norms and the modulation.
SIDES = (
    (("to_q", "to_k", "to_v"), "to_out.0", "img_mlp", ("norm_q", "norm_k"), "img_mod"),
    (("add_q_proj", "add_k_proj", "add_v_proj"), "to_add_out", "txt_mlp", ("norm_added_q", "norm_added_k"), "txt_mod"),
)
EPS = 1e-6


@dataclass(frozen=True, kw_only=True, eq=False)
class Rows(Lane):
    """Its patches are the picture's, then those of the sources."""

    embedding: Tensor
    rotary: Tensor  # (this rank's tokens, 2, head_dim)
    clean: Tensor  # for this rank's patches: whether they are modulated as at time 0


class Side(nn.Module):
    """One stream's layers of a block, under the same names for both, so that both run the same compiled code."""

    def __init__(self, model: nn.Module, layers: Sequence[str], others: Sequence[str]) -> None:
        super().__init__()
        self.layers = layers
        self.qkv, self.out, self.wide, self.narrow = map(model.get_submodule, layers)
        self.norm_q, self.norm_k, self.modulation = map(model.get_submodule, others)


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def before_attention(
    x: Tensor, times: Tensor, places: Tensor, rotary: Tensor, modulation: Tensor, q: Tensor, k: Tensor, v: Tensor,
    side: Any, pair: Pair | None,
) -> None:  # fmt: skip
    """Writes these tokens' queries, keys and values into their `places`. `times` picks each one's modulation."""
    qkv = adapted(modulate(x, modulation[times, 0], modulation[times, 1]), side.qkv, pair)
    own_q, own_k, own_v = qkv.unflatten(1, (3, *q.shape[1:])).unbind(1)
    cos, sin = rotary.split(1, dim=1)

    def turn(y: Tensor, norm: Any) -> Tensor:
        y = y.float()
        scale, weight = torch.rsqrt(y.square().mean(-1, keepdim=True) + EPS), norm.weight
        return (((y * weight) * cos + _swap(y * weight) * sin) * scale).to(x.dtype)

    q[places], k[places], v[places] = turn(own_q, side.norm_q), turn(own_k, side.norm_k), own_v


def _swap(y: Tensor) -> Tensor:
    return y.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)


def after_attention(
    x: Tensor, times: Tensor, mixed: Tensor, modulation: Tensor, side: Any, pairs: Sequence[Pair | None]
) -> Tensor:
    gate, shift, scale, feed_gate = (modulation[times, index] for index in range(2, 6))
    x = x + adapted(mixed, side.out, pairs[0]) * gate
    y = modulate(x, shift, scale)
    y = linear_gelu(y, side.wide) if pairs[1] is None else F.gelu(adapted(y, side.wide, pairs[1]), approximate="tanh")
    return x + adapted(y, side.narrow, pairs[2]) * feed_gate


class Transformer:
    def __init__(self, model: Any, runtime: Runtime) -> None:
        self.model, self.runtime = model, runtime
        names = Names({name: tuple(weight.shape) for name, weight in model.named_parameters()})
        compiled: dict[str, list[str]] = {}
        self.blocks: list[list[Side]] = [[] for _ in model.transformer_blocks]
        for index, sides in enumerate(self.blocks):
            block = f"transformer_blocks.{index}"
            for fused, out, feed, norms, modulation in SIDES:
                parts = [f"{block}.attn.{name}" for name in fused]
                layers = [f"{parts[0]}kv", f"{block}.attn.{out}", f"{block}.{feed}.net.0.proj", f"{block}.{feed}.net.2"]
                model.set_submodule(layers[0], fuse(*map(model.get_submodule, parts)))
                runtime.quantize(model, *layers, products=True)
                compiled |= {layer: [layer] for layer in layers} | {layers[0]: parts}
                sides.append(Side(model, layers, [*(f"{block}.attn.{n}" for n in norms), f"{block}.{modulation}"]))
        runtime.weights.settle(model.transformer_blocks)
        self.tuner = Tuner(model, names, compiled, "transformer", runtime)
        self._before = runtime.compile(before_attention, rows=8)
        self._after = runtime.compile(after_attention, rows=4)

    def rows(self, branch: int, embedding: Tensor, grids: Sequence[Sequence[int]], mesh: Mesh) -> Rows:
        """`grids` has the rows and columns of the picture, then of each source."""
        shapes, device = [[(1, *grid) for grid in grids]], embedding.device
        patches, texts = self.model.pos_embed(shapes, max_txt_seq_len=len(embedding), device=device)
        lane = Lane(branch=branch, texts=len(texts), patches=len(patches), mesh=mesh)
        turns = torch.cat([texts, patches])[lane.mine]
        cos, sin = turns.real.repeat_interleave(2, 1), torch.stack([-turns.imag, turns.imag], 2).flatten(1)
        noisy = grids[0][0] * grids[0][1] if self.model.config.zero_cond_t else lane.patches
        clean = torch.arange(-lane.texts, lane.patches, device=device)[lane.mine][lane.text :] >= noisy
        return Rows(**vars(lane), embedding=embedding, rotary=torch.stack([cos, sin], 1), clean=clean)

    def times(self, fractions: Sequence[Tensor]) -> Tensor:
        """The conditioning for time 0, then for each of these."""
        given = torch.stack([torch.zeros(()), *fractions]).to(self.runtime.device, self.runtime.dtype)
        times: Tensor = self.model.time_text_embed(given, given)
        return times

    def enter(self, patches: Tensor, lanes: Sequence[Rows]) -> list[Tensor]:
        model = self.model
        patches = model.img_in(patches.to(self.runtime.dtype))
        return [torch.cat([model.txt_in(model.txt_norm(lane.embedding)), patches])[lane.mine] for lane in lanes]

    def run(
        self, states: Sequence[Tensor], lanes: Sequence[Rows], blocks: range, times: Tensor, owners: dict[int, int]
    ) -> list[Tensor]:
        """Runs these blocks. `owners` has each lane's row of `times`, by its id."""
        if not lanes or not blocks:
            return list(states)

        def by_side(values: Sequence[Tensor]) -> list[Tensor]:
            pieces = [(each[lane.text :], each[: lane.text]) for each, lane in zip(values, lanes, strict=True)]
            return [torch.cat(side) for side in zip(*pieces, strict=True)]

        sizes, config = [len(state) for state in states], self.model.config
        xs, rotaries = by_side(states), by_side([lane.rotary for lane in lanes])
        places = by_side(torch.arange(sum(sizes), device=times.device).split(sizes))
        rows = by_side([F.pad(~lane.clean, (lane.text, 0), value=True) * owners[id(lane)] for lane in lanes])
        q, k, v = (times.new_empty(sum(sizes), config.num_attention_heads, config.attention_head_dim) for _ in range(3))
        attends = [functools.partial(lane.mesh.attend, length=lane.texts + lane.patches) for lane in lanes]
        pieces = list(zip(q.split(sizes), k.split(sizes), v.split(sizes), strict=True))
        for index in blocks:
            self.runtime.weights.bring(index)
            sides = self.blocks[index]
            modulations = [side.modulation(times).view(len(times), 6, -1) for side in sides]
            pairs = [[self.tuner.pairs.get(layer) for layer in side.layers] for side in sides]
            for i, side in enumerate(sides):
                self._before(xs[i], rows[i], places[i], rotaries[i], modulations[i], q, k, v, side, pairs[i][0])
            mixed = by_side([attend(*piece).flatten(1) for attend, piece in zip(attends, pieces, strict=True)])
            for i, side in enumerate(sides):
                xs[i] = self._after(xs[i], rows[i], mixed[i], modulations[i], side, pairs[i][1:])
        joined = xs[0].new_empty(sum(sizes), xs[0].shape[1])
        joined[places[0]], joined[places[1]] = xs
        return list(joined.split(sizes))

    def leave(self, state: Tensor, lane: Rows, time: Tensor, into: Tensor) -> None:
        """Writes this rank's share of the picture's velocities, (patches, channels)."""
        mine = into[max(lane.mine.start - lane.texts, 0) :][: len(state) - lane.text]
        mine.copy_(self.model.proj_out(self.model.norm_out(state[None, lane.text :][:, : len(mine)], time[None]))[0])
