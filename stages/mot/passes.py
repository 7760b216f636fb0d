"""A pass through the decoder's blocks, for several lanes at once.

All lanes' plain tokens lie in one matrix and all their latent tokens in another, from the first block to the last.
So each product runs once, on a whole matrix, and the two copies of the weights meet only in the keys and values.
"""

import dataclasses
import functools
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from stages.ar.layers import norm
from stages.execution.sdpa import one_off_attention, repeated_attention
from stages.flow.blocks import Lane
from stages.mot.graphs import Replays
from stages.mot.network import Network

LARGE = 4096  # latent tokens from which a lane keeps a GPU busy without a graph, and repays cuDNN's planning
PIECE = 150_000  # tokens times blocks between two pauses on a GPU; a CPU pauses after each block
GRAPH_PIECE = 6  # blocks in one graph; the first runs while the next is recorded

T = TypeVar("T")
Work = Generator[None, None, T]  # it pauses wherever another request may have the device


@dataclass(frozen=True, kw_only=True)
class Span(Lane):
    """Tokens that attend to each other and to one context: `texts` plain ones, then `patches` latent ones."""

    rotary: Tensor  # (tokens, 2, head_dim)
    context: Tensor  # (blocks, earlier tokens, keys and values, KV heads, head_dim)
    causal: bool = False


def before_attention(x: Tensor, rotary: Tensor, layer: Any) -> tuple[Tensor, Tensor]:
    """Queries, and keys stacked with values."""
    attention = layer.self_attn
    qkv = attention.qkv_proj(norm(x, layer.input_layernorm))
    widths = [each.out_features for each in (attention.q_proj, attention.k_proj, attention.v_proj)]
    q, k, v = (each.unflatten(1, (-1, attention.head_dim)) for each in qkv.split(widths, 1))
    cos, sin = rotary.split(1, dim=1)

    def turn(y: Tensor) -> Tensor:
        first, second = y.chunk(2, -1)
        return (y * cos + torch.cat([-second, first], -1) * sin).to(y.dtype)

    return turn(norm(q, attention.q_norm)), torch.stack([turn(norm(k, attention.k_norm)), v], 1)


def after_attention(x: Tensor, mixed: Tensor, layer: Any) -> Tensor:
    x = x + layer.self_attn.o_proj(mixed)
    gate, up = layer.mlp.gate_up_proj(norm(x, layer.post_attention_layernorm)).chunk(2, -1)
    result: Tensor = x + layer.mlp.down_proj(F.silu(gate) * up)
    return result


def attend(q: Tensor, memory: Tensor, *, causal: bool, repeated: bool) -> Tensor:
    """Causal queries are the last tokens of the memory. `repeated` says that these sizes will come again."""
    mask = None
    if causal and len(memory) > len(q):  # is_causal would align to the top left
        mask = q.new_ones(len(q), len(memory), dtype=torch.bool).tril(len(memory) - len(q))
        memory = memory.repeat_interleave(q.shape[1] // memory.shape[2], 2)  # or the kernels that take a mask refuse
    with repeated_attention(q) if repeated and len(q) >= LARGE else one_off_attention(q):
        q, k, v = (each[None].transpose(1, 2) for each in (q, *memory.unbind(1)))
        mixed = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal and mask is None, enable_gqa=mask is None
        )
    return mixed[0].transpose(0, 1).flatten(1)


class Stream:
    """The tokens that one copy of the weights works on."""

    queries: Tensor

    def __init__(self, layers: Any, states: Sequence[Tensor], rotaries: Sequence[Tensor]) -> None:
        self.layers, self.sizes = layers, [len(state) for state in states]
        self.x, self.rotary = torch.cat(list(states)), torch.cat(list(rotaries))
        self._entered = self.x  # made on one CUDA stream and read on another, so it must not be freed early


class Passes:
    def __init__(self, network: Network) -> None:
        self.copies = network.body.layers, network.stacks.latent.layers
        self.blocks, runtime = range(network.shape.layers), network.runtime
        self.replays = Replays(runtime)
        self._before = runtime.compile(before_attention, rows=2)
        self._after = runtime.compile(after_attention, rows=2)

    def prefill(self, states: Sequence[Tensor], spans: Sequence[Span]) -> Work[list[Tensor]]:
        """Each span's context with its own keys and values added."""
        grown = [
            span.context.new_empty(len(self.blocks), span.context.shape[1] + len(state), *span.context.shape[2:])
            for state, span in zip(states, spans, strict=True)
        ]
        yield from self._run(states, spans, self.blocks, keep=grown)
        return grown

    def denoise(self, states: Sequence[Tensor], spans: Sequence[Span], blocks: range) -> Work[list[Tensor]]:
        """The states after these blocks."""
        if not spans or not blocks:
            return list(states)
        inputs = [*states, *(span.rotary for span in spans), *(span.context for span in spans)]
        if spans[0].patches >= LARGE or not self.replays.can_take(inputs):
            return (yield from self._run(states, spans, blocks))
        count = len(spans)

        def in_place(fixed: Sequence[Tensor]) -> Work[None]:
            tables = zip(spans, fixed[count : 2 * count], fixed[2 * count :], strict=True)
            moved = [dataclasses.replace(span, rotary=rotary, context=context) for span, rotary, context in tables]
            results = yield from self._run(fixed[:count], moved, blocks, piece=GRAPH_PIECE)
            for state, result in zip(fixed, results, strict=False):
                state.copy_(result)

        return [state.clone() for state in self.replays.run(blocks, in_place, inputs)[:count]]

    def _run(
        self,
        states: Sequence[Tensor],
        spans: Sequence[Span],
        blocks: range,
        piece: int = 0,
        keep: Sequence[Tensor] = (),
    ) -> Work[list[Tensor]]:
        halves = [state.split([span.texts, span.patches]) for state, span in zip(states, spans, strict=True)]
        tables = [span.rotary.split([span.texts, span.patches]) for span in spans]
        streams = [
            Stream(layers, [each[copy] for each in halves], [each[copy] for each in tables])
            for copy, layers in enumerate(self.copies)
            if any(len(each[copy]) for each in halves)
        ]
        piece = piece or max(1, PIECE * states[0].is_cuda // sum(map(len, states)))
        for count, block in enumerate(blocks):
            if count and count % piece == 0:
                yield
            own = self.replays.side_by_side(functools.partial(self._project, block), streams)
            memories = [
                torch.cat([span.context[block], *(each[lane] for each in own)], out=keep[lane][block] if keep else None)
                for lane, span in enumerate(spans)
            ]
            self.replays.side_by_side(functools.partial(self._mix, block, spans, memories, not keep), streams)
        return [torch.cat(parts) for parts in zip(*(each.x.split(each.sizes) for each in streams), strict=True)]

    def _project(self, block: int, stream: Stream) -> Sequence[Tensor]:
        """Each lane's keys and values."""
        stream.queries, keys_values = self._before(stream.x, stream.rotary, stream.layers[block])
        return list(keys_values.split(stream.sizes))

    def _mix(self, block: int, spans: Sequence[Span], memories: list[Tensor], repeated: bool, stream: Stream) -> None:
        lanes = zip(stream.queries.split(stream.sizes), memories, spans, strict=True)
        mixed = [attend(q, memory, causal=span.causal, repeated=repeated) for q, memory, span in lanes if len(q)]
        stream.x = self._after(stream.x, torch.cat(mixed), stream.layers[block])
