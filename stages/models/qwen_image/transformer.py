"""The DiT's forward pass on diffusers' modules, which can run any range of blocks for a batch of CFG branches.

Each block is dual-stream, with one set of weights for text and one for image patches. Each stream's tokens are packed
in one matrix, so each matmul runs once. Attention runs for each branch separately, so it needs no padding or mask.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stages.execution.fusion import fuse
from stages.execution.runtime import Runtime
from stages.execution.sdpa import repeated_attention
from stages.flow.adaln import AdaLnBlocks
from stages.flow.blocks import Lane
from stages.flow.fused_ops import QkNorm
from stages.flow.mesh import Mesh
from stages.weights.updater import WeightUpdater, weight_names

# For the image stream and the text stream: the QKV layers, attention output, MLP, QK-norms and modulation.
STREAMS = (
    (("to_q", "to_k", "to_v"), "to_out.0", "img_mlp", ("norm_q", "norm_k"), "img_mod"),
    (("add_q_proj", "add_k_proj", "add_v_proj"), "to_add_out", "txt_mlp", ("norm_added_q", "norm_added_k"), "txt_mod"),
)
EPS = 1e-6


@dataclass(frozen=True, kw_only=True, eq=False)
class DitLane(Lane):
    """One CFG branch. Its patches are the target image's, then those of the input images."""

    embedding: Tensor
    rotary: Tensor  # (this rank's tokens, 2, head_dim)
    is_noisy: Tensor  # for this rank's tokens: False for those modulated with timestep 0


class StreamLayers:
    """One stream's layers of a block, under the same names for both streams."""

    def __init__(self, model: nn.Module, layers: Sequence[str], others: Sequence[str]) -> None:
        self.layers, self.linears = layers, [model.get_submodule(name) for name in layers]
        norm_q, norm_k, self.modulation = map(model.get_submodule, others)
        self.qk_norm = QkNorm(EPS, q_weight=norm_q.get_parameter("weight"), k_weight=norm_k.get_parameter("weight"))


def _attentions(
    lanes: Sequence[DitLane], qkv: Sequence[Tensor], attn_out: Sequence[Tensor]
) -> list[Callable[[], None]]:
    """Returns calls that fill each stream's `attn_out`, one for each run of lanes with equal lengths."""

    def attend(lane: DitLane, q: Tensor, k: Tensor, v: Tensor, patches: Tensor, text: Tensor) -> None:
        if len(q) == 1 or lane.mesh.attention_backend == "fp8":
            for own_q, own_k, own_v, own_patches, own_text in zip(q, k, v, patches, text, strict=True):
                lane.mesh.attend(own_q, own_k, own_v, lane.texts + lane.patches, into=[own_text, own_patches])
            return
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        with repeated_attention(q):
            out = F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
        patches.copy_(out[:, lane.text :])
        text.copy_(out[:, : lane.text])

    alike = itertools.groupby(lanes, lambda lane: (lane.texts, lane.patches, lane.mesh.degree > 1 and id(lane)))
    runs = [list(run) for _, run in alike]

    def cut(values: Tensor, length: Callable[[DitLane], int]) -> list[Tensor]:
        pieces = values.split([len(run) * length(run[0]) for run in runs])
        return [x.view(len(run), length(run[0]), *qkv[0].shape[1:]) for x, run in zip(pieces, runs, strict=True)]

    inputs = [cut(each, lambda lane: len(lane.rotary)) for each in qkv]
    outputs = cut(attn_out[0], lambda lane: len(lane.rotary) - lane.text), cut(attn_out[1], lambda lane: lane.text)
    return [functools.partial(attend, run[0], *rest) for run, *rest in zip(runs, *inputs, *outputs, strict=True)]


class Transformer:
    def __init__(self, model: Any, runtime: Runtime) -> None:
        self.model, self.runtime = model, runtime
        names = weight_names(model)
        compiled: dict[str, list[str]] = {}
        self.blocks: list[list[StreamLayers]] = [[] for _ in model.transformer_blocks]
        for index, streams in enumerate(self.blocks):
            block = f"transformer_blocks.{index}"
            for fused, out, feed, norms, modulation in STREAMS:
                parts = [f"{block}.attn.{name}" for name in fused]
                layers = [f"{parts[0]}kv", f"{block}.attn.{out}", f"{block}.{feed}.net.0.proj", f"{block}.{feed}.net.2"]
                model.set_submodule(layers[0], fuse(*map(model.get_submodule, parts)))
                runtime.quantize(model, *layers, quantize_inputs=True)
                compiled |= {layer: [layer] for layer in layers} | {layers[0]: parts}
                streams.append(
                    StreamLayers(model, layers, [*(f"{block}.attn.{n}" for n in norms), f"{block}.{modulation}"])
                )
        runtime.weights.move_to_device(model.transformer_blocks)
        self.updater = WeightUpdater(model, "transformer", runtime, names=names, compiled=compiled)
        self._adaln = AdaLnBlocks(runtime, EPS)

    def lane(self, branch: int, embedding: Tensor, grids: Sequence[Sequence[int]], mesh: Mesh) -> DitLane:
        """`grids` has the rows and columns of the target image, then of each input image."""
        shapes, device = [[(1, *grid) for grid in grids]], embedding.device
        patches, texts = self.model.pos_embed(shapes, max_txt_seq_len=len(embedding), device=device)
        lane = Lane(branch=branch, texts=len(texts), patches=len(patches), mesh=mesh)
        freqs = torch.cat([texts, patches])[lane.mine]
        cos, sin = freqs.real.repeat_interleave(2, 1), torch.stack([-freqs.imag, freqs.imag], 2).flatten(1)
        noisy = grids[0][0] * grids[0][1] if self.model.config.zero_cond_t else lane.patches
        is_noisy = torch.arange(-lane.texts, lane.patches, device=device)[lane.mine] < noisy
        embedding = self.model.txt_in(self.model.txt_norm(embedding))
        return DitLane(**vars(lane), embedding=embedding, rotary=torch.stack([cos, sin], 1), is_noisy=is_noisy)

    def time_embeddings(self, fractions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the embedding and the modulations (blocks, streams, 6, width) of each step, then of timestep 0.

        The modulation layers hold a third of the weights, so they are run once for all steps.
        """
        given = F.pad(fractions, (0, 1)).to(self.runtime.device, self.runtime.dtype)
        times = self.model.time_text_embed(given, given)
        modulations = times.new_empty(len(times), len(self.blocks), len(STREAMS), 6, times.shape[1])
        for index, streams in enumerate(self.blocks):
            self.runtime.weights.load_block(index)
            for number, stream in enumerate(streams):
                modulations[:, index, number] = stream.modulation(times).unflatten(1, (6, -1))
        return times, modulations

    def embed_inputs(self, patches: Tensor, lanes: Sequence[DitLane]) -> list[Tensor]:
        patches = self.model.img_in(patches.to(self.runtime.dtype))
        return [torch.cat([lane.embedding, patches])[lane.mine] for lane in lanes]

    def run(
        self,
        states: Sequence[Tensor],
        lanes: Sequence[DitLane],
        blocks: range,
        modulations: Tensor,
        job_rows: dict[int, int],
    ) -> list[Tensor]:
        """Runs these blocks. `job_rows` has each lane's row of `modulations`, by its id. Row 0 is for time 0."""
        if not lanes or not blocks:
            return list(states)

        def by_stream(values: Sequence[Tensor]) -> list[Tensor]:
            pieces = [(each[lane.text :], each[: lane.text]) for each, lane in zip(values, lanes, strict=True)]
            return [torch.cat(stream) for stream in zip(*pieces, strict=True)]

        sizes, config = [len(state) for state in states], self.model.config
        xs, rotaries = by_stream(states), by_stream([lane.rotary for lane in lanes])
        indices = by_stream(torch.arange(sum(sizes), device=modulations.device).split(sizes))
        times = by_stream([lane.is_noisy * job_rows[id(lane)] for lane in lanes])
        qkv = [xs[0].new_empty(sum(sizes), config.num_attention_heads, config.attention_head_dim) for _ in range(3)]
        attn_out = [torch.empty_like(x) for x in xs]
        attentions = _attentions(lanes, qkv, attn_out)
        for index in blocks:
            self.runtime.weights.load_block(index)
            streams, own = self.blocks[index], modulations[:, index].unbind(1)
            pairs = [[self.updater.pairs.get(layer) for layer in stream.layers] for stream in streams]
            for i, stream in enumerate(streams):
                projected = self._adaln.before_attention(xs[i], times[i], own[i], stream.linears, pairs[i])
                self._adaln.ops.norm_rope(
                    projected, rotaries[i], stream.qk_norm, interleaved=True, into=(qkv, indices[i])
                )
            for attend in attentions:
                attend()
            for i, stream in enumerate(streams):
                xs[i] = self._adaln.after_attention(xs[i], times[i], attn_out[i], own[i], stream.linears, pairs[i])
        joined = xs[0].new_empty(sum(sizes), xs[0].shape[1])
        joined[indices[0]], joined[indices[1]] = xs
        return list(joined.split(sizes))

    def project_out(self, state: Tensor, lane: DitLane, time: Tensor, into: Tensor) -> None:
        """Writes this rank's shard of the target image's velocities to `into`, which is (patches, channels)."""
        mine = into[max(lane.mine.start - lane.texts, 0) :][: len(state) - lane.text]
        mine.copy_(self.model.proj_out(self.model.norm_out(state[None, lane.text :][:, : len(mine)], time[None]))[0])
