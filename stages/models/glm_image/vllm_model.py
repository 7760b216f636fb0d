"""GLM-Image's AR as a vLLM model, built from vLLM's layers. It takes token ids only; the stage encodes input images.

vLLM asks a model for its prompt's M-RoPE positions, but after the prompt it only counts upward from an offset that the
model chooses. A generated token needs its cell in a grid. So the offset is FLAG + row * STEPS, where that row of
`layouts` holds the request's grids, and `_cells` turns the count back into a position.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.glm_image.modeling_glm_image import GlmImageTextRotaryEmbedding
from vllm.compilation.decorators import support_torch_compile
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import get_act_and_mul_fn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import MergedColumnParallelLinear, QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.interfaces import SupportsMRoPE
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from stages.models.glm_image import grids
from stages.models.glm_image.vllm_plugin import GRIDS, GridMarkers

FLAG, ROWS, STEPS = 2**30, 2**16, 2**13  # together they fit the int32 in which vLLM keeps the offset
NAMES = WeightsMapper(
    orig_to_new_prefix={"model.language_model.": "", "model.visual.": None, "model.vqmodel.": None},
    orig_to_new_substr={".self_attn.": ".", ".mlp.": "."},
    orig_to_new_stacked={f".{part}_proj": (".qkv_proj", part) for part in "qkv"},
)


class Layer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, name: str) -> None:
        super().__init__()
        text = vllm_config.model_config.hf_text_config
        width, inner, heads = text.hidden_size, text.intermediate_size, text.num_attention_heads
        self.head_dim, kv_heads = width // heads, text.num_key_value_heads
        self.head_counts = [heads, kv_heads, kv_heads]
        self.qkv_proj = QKVParallelLinear(
            width, self.head_dim, heads, kv_heads, bias=text.attention_bias, return_bias=False
        )
        self.attention = Attention(
            heads, self.head_dim, self.head_dim**-0.5, kv_heads, cache_config=vllm_config.cache_config, prefix=name
        )
        self.o_proj = RowParallelLinear(width, width, bias=False, return_bias=False)
        self.gate_up_proj = MergedColumnParallelLinear(width, [inner, inner], bias=False, return_bias=False)
        self.gated = get_act_and_mul_fn(text.hidden_act)
        self.down_proj = RowParallelLinear(inner, width, bias=False, return_bias=False)
        self.input_layernorm, self.post_self_attn_layernorm, self.post_attention_layernorm, self.post_mlp_layernorm = (
            RMSNorm(width, text.rms_norm_eps) for _ in range(4)
        )

    def forward(self, residual: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv_proj(self.input_layernorm(residual)).unflatten(1, (-1, self.head_dim))
        q, k, v = qkv.split(self.head_counts, 1)
        attn_out = self.attention(rotate(q, cos, sin).flatten(1), rotate(k, cos, sin).flatten(1), v.flatten(1))
        residual = residual + self.post_self_attn_layernorm(self.o_proj(attn_out))
        x = self.gated(self.gate_up_proj(self.post_attention_layernorm(residual)))
        return residual + self.post_mlp_layernorm(self.down_proj(x))


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """vLLM's own rotary layer takes only three sections, and checkpoints may have more."""
    rotary_part, rest = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
    first, second = rotary_part.chunk(2, -1)
    return torch.cat([(rotary_part * cos + torch.cat([-second, first], -1) * sin).to(heads.dtype), rest], -1)


@support_torch_compile(dynamic_arg_dims={"input_ids": 0, "positions": -1, "inputs_embeds": 0})
class PriorModel(nn.Module, SupportsMRoPE):
    layouts: Tensor  # by row: the first grid's position, size and columns; the second's position and columns

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config, text = vllm_config.model_config, vllm_config.model_config.hf_text_config
        self.marks, self.vocabulary, self.axes = (
            GridMarkers(**config.hf_config.marks),
            text.vocab_size,
            config.mrope_num_dims,
        )
        self.embed_tokens = VocabParallelEmbedding(self.marks.words, text.hidden_size)
        self.rotary = GlmImageTextRotaryEmbedding(text)
        self.layers = nn.ModuleList(Layer(vllm_config, f"layers.{index}") for index in range(text.num_hidden_layers))
        self.norm = RMSNorm(text.hidden_size, text.rms_norm_eps)
        self.lm_head = ParallelLMHead(text.vision_vocab_size, text.hidden_size)
        self.scores = LogitsProcessor(text.vision_vocab_size)
        self.register_buffer("layouts", torch.ones(ROWS, 5, dtype=torch.int64), persistent=False)
        self._rows = itertools.cycle(range(ROWS))  # a ring, since vLLM does not say when a request ends

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        """vLLM calls this when a request begins, and after a preemption with the generated tokens appended."""
        items, generated = self.marks.read(input_tokens)
        positions = grids.positions([*items, *generated])
        offset = 0
        if generated:
            row, prompt = next(self._rows), positions.shape[1] - sum(map(math.prod, generated))
            base, first = int(positions[0, prompt]), generated[0]
            self.layouts[row] = torch.tensor([base, math.prod(first), first[1], base + max(first), generated[-1][1]])
            offset = FLAG + row * STEPS - prompt
        return torch.from_numpy(positions[np.arange(self.axes) % 3, : len(input_tokens)]), offset

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        beyond = input_ids - self.marks.words
        markers = torch.where(beyond < GRIDS, self.marks.start, self.marks.size_end)
        return self.embed_tokens(torch.where(beyond < 0, input_ids, markers))

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        residual = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        cos, sin = self.rotary(self.rotary.inv_freq, self._cells(positions[:3])[:, None])
        for layer in self.layers:
            residual = layer(residual, cos[0, :, None], sin[0, :, None])
        return self.norm(residual)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Only image codes may be sampled, but vLLM's sampler needs logits as wide as the vocabulary."""
        codes = self.scores(self.lm_head, hidden_states)[:, : self.marks.codes]
        return F.pad(codes, (0, self.vocabulary - codes.shape[1]), value=-torch.inf)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        return set(AutoWeightsLoader(self).load_weights(weights, mapper=NAMES))

    def _cells(self, positions: Tensor) -> Tensor:
        """Replaces each flagged count in (3, tokens) by its grid position. It has no branches, for CUDA graphs."""
        count = (positions[0] - FLAG).clamp(min=0)
        base, size, columns, second_base, second_columns = self.layouts[count // STEPS].unbind(1)
        step = count % STEPS
        second = step >= size
        base, columns = torch.where(second, second_base, base), torch.where(second, second_columns, columns)
        step = torch.where(second, step - size, step)
        cells = torch.stack([base, base + step // columns, base + step % columns])
        return torch.where(positions >= FLAG, cells, positions)
