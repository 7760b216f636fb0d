"""The MoT forward pass, batched over several sequences.

The text expert's tokens from all sequences are packed in one matrix, and the latent expert's in another. So each matmul
runs once for the batch, and the two experts meet only in attention.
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
from stages.mot.graphs import ArenaGraphs
from stages.mot.network import Network

LARGE_TOKENS = 4096  # from this many latent tokens on, CUDA graphs gain nothing and cuDNN attention pays off
WORK_PER_YIELD = 150_000  # tokens times blocks between two yields on a GPU; a CPU yields after each block
BLOCKS_PER_GRAPH = 6  # each graph runs while the next is captured

T = TypeVar("T")
Resumable = Generator[None, None, T]  # a computation that yields wherever the stage may switch to another request


@dataclass(frozen=True, kw_only=True)
class Span(Lane):
    """Tokens that attend to each other and to a context: `texts` for the text expert, then `patches` latent ones."""

    rotary: Tensor  # (tokens, 2, head_dim)
    context: Tensor  # (blocks, earlier tokens, keys and values, KV heads, head_dim)
    causal: bool = False

    @functools.cached_property
    def context_location(self) -> Tensor:
        """The context's address and its number of tokens, on its device."""
        assert self.context.is_contiguous()
        return torch.tensor([self.context.data_ptr(), self.context.shape[1]], device=self.context.device)


def before_attention(x: Tensor, rotary: Tensor, layer: Any) -> tuple[Tensor, Tensor]:
    """Returns the queries, and the keys stacked with the values."""
    attention = layer.self_attn
    qkv = attention.qkv_proj(norm(x, layer.input_layernorm))
    widths = [each.out_features for each in (attention.q_proj, attention.k_proj, attention.v_proj)]
    q, k, v = (each.unflatten(1, (-1, attention.head_dim)) for each in qkv.split(widths, 1))
    cos, sin = rotary.split(1, dim=1)

    def apply_rope(y: Tensor) -> Tensor:
        first, second = y.chunk(2, -1)
        return (y * cos + torch.cat([-second, first], -1) * sin).to(y.dtype)

    return apply_rope(norm(q, attention.q_norm)), torch.stack([apply_rope(norm(k, attention.k_norm)), v], 1)


def after_attention(x: Tensor, attn_out: Tensor, layer: Any) -> Tensor:
    x = x + layer.self_attn.o_proj(attn_out)
    gate, up = layer.mlp.gate_up_proj(norm(x, layer.post_attention_layernorm)).chunk(2, -1)
    result: Tensor = x + layer.mlp.down_proj(F.silu(gate) * up)
    return result


def attend(q: Tensor, kv: Tensor, *, causal: bool, repeated: bool) -> Tensor:
    """Causal queries are the last tokens of `kv`. `repeated` means that these shapes recur at each step."""
    mask = None
    if causal and len(kv) > len(q):  # is_causal would align to the top left
        mask = q.new_ones(len(q), len(kv), dtype=torch.bool).tril(len(kv) - len(q))
        kv = kv.repeat_interleave(q.shape[1] // kv.shape[2], 2)  # the kernels that take a mask do not support GQA
    with repeated_attention(q) if repeated and len(q) >= LARGE_TOKENS else one_off_attention(q):
        q, k, v = (each[None].transpose(1, 2) for each in (q, *kv.unbind(1)))
        attn_out = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal and mask is None, enable_gqa=mask is None
        )
    return attn_out[0].transpose(0, 1).flatten(1)


class ExpertTokens:
    """The packed tokens that one expert processes."""

    queries: Tensor

    def __init__(self, layers: Any, states: Sequence[Tensor], rotaries: Sequence[Tensor]) -> None:
        self.layers, self.sizes = layers, [len(state) for state in states]
        self.x, self.rotary = torch.cat(list(states)), torch.cat(list(rotaries))
        self._entered = self.x  # made on one CUDA stream and read on another, so it must not be freed early


class BlockRunner:
    """Runs the transformer blocks, for a prefill or for a denoising step."""

    def __init__(self, network: Network) -> None:
        self.expert_layers = network.body.layers, network.modules.latent.layers
        self.blocks, runtime = range(network.shape.layers), network.runtime
        self.graphs = ArenaGraphs(runtime)
        self._before = runtime.compile(before_attention, rows=2)
        self._after = runtime.compile(after_attention, rows=2)

    def prefill(self, states: Sequence[Tensor], spans: Sequence[Span]) -> Resumable[list[Tensor]]:
        """Returns each span's KV cache, extended by its own keys and values."""
        extended = [
            span.context.new_empty(len(self.blocks), span.context.shape[1] + len(state), *span.context.shape[2:])
            for state, span in zip(states, spans, strict=True)
        ]
        yield from self._run(states, spans, self.blocks, kv_out=extended)
        return extended

    def denoise(self, states: Sequence[Tensor], spans: Sequence[Span], blocks: range) -> Resumable[list[Tensor]]:
        """Returns the hidden states after these blocks. Small inputs run as CUDA graphs."""
        if not spans or not blocks:
            return list(states)
        if not self.graphs.enabled or spans[0].patches >= LARGE_TOKENS:
            return (yield from self._run(states, spans, blocks))
        # No input's shape depends on the prompt, so neither do the graphs.
        count, contexts = len(spans), torch.stack([span.context_location for span in spans])
        inputs = [*states, *(span.rotary for span in spans), contexts]
        if not self.graphs.fits(inputs):
            return (yield from self._run(states, spans, blocks, contexts=contexts))

        def in_place(static: Sequence[Tensor]) -> Resumable[None]:
            tables = zip(spans, static[count:-1], strict=True)
            static_spans = [dataclasses.replace(span, rotary=rotary) for span, rotary in tables]
            results = yield from self._run(static[:count], static_spans, blocks, BLOCKS_PER_GRAPH, contexts=static[-1])
            for state, result in zip(static, results, strict=False):
                state.copy_(result)

        return [state.clone() for state in self.graphs.run(blocks, in_place, inputs)[:count]]

    def _run(
        self,
        states: Sequence[Tensor],
        spans: Sequence[Span],
        blocks: range,
        blocks_per_yield: int = 0,
        kv_out: Sequence[Tensor] = (),
        contexts: Tensor | None = None,
    ) -> Resumable[list[Tensor]]:
        """With `contexts`, the spans' stacked `context_location`s, attention runs in the Triton kernel."""
        halves = [state.split([span.texts, span.patches]) for state, span in zip(states, spans, strict=True)]
        tables = [span.rotary.split([span.texts, span.patches]) for span in spans]
        experts = [
            ExpertTokens(layers, [each[index] for each in halves], [each[index] for each in tables])
            for index, layers in enumerate(self.expert_layers)
            if any(len(each[index]) for each in halves)
        ]
        blocks_per_yield = blocks_per_yield or max(1, WORK_PER_YIELD * states[0].is_cuda // sum(map(len, states)))
        for count, block in enumerate(blocks):
            if count and count % blocks_per_yield == 0:
                yield
            own = self.graphs.map_concurrently(functools.partial(self._project, block), experts)
            if contexts is not None:
                attend_all = functools.partial(self._attend_in_place, block, own, contexts)
            else:
                parts = zip(spans, *(kv.split(each.sizes) for kv, each in zip(own, experts, strict=True)), strict=True)
                kvs = [
                    torch.cat([span.context[block], *new], out=kv_out[lane][block] if kv_out else None)
                    for lane, (span, *new) in enumerate(parts)
                ]
                attend_all = functools.partial(self._attend, block, spans, kvs, not kv_out)
            self.graphs.map_concurrently(attend_all, experts)
        return [torch.cat(parts) for parts in zip(*(each.x.split(each.sizes) for each in experts), strict=True)]

    def _project(self, block: int, expert: ExpertTokens) -> Tensor:
        """Computes the expert's QKV. Keeps the queries, and returns the keys and values."""
        keys_values: Tensor
        expert.queries, keys_values = self._before(expert.x, expert.rotary, expert.layers[block])
        return keys_values

    def _attend_in_place(self, block: int, own: Sequence[Tensor], contexts: Tensor, expert: ExpertTokens) -> None:
        from stages.mot.attention import denoise_attention

        text_kv, latent_kv = own
        attn_out = denoise_attention(expert.queries, text_kv, latent_kv, contexts, block)
        expert.x = self._after(expert.x, attn_out, expert.layers[block])

    def _attend(
        self, block: int, spans: Sequence[Span], kvs: list[Tensor], repeated: bool, expert: ExpertTokens
    ) -> None:
        lanes = zip(expert.queries.split(expert.sizes), kvs, spans, strict=True)
        attn_out = [attend(q, kv, causal=span.causal, repeated=repeated) for q, kv, span in lanes if len(q)]
        expert.x = self._after(expert.x, torch.cat(attn_out), expert.layers[block])
