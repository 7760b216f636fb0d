"""The built-in engine's forward pass for Llama-style models, on transformers' modules with fused projections."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from stages.ar.cache import AttentionShape
from stages.ar.engine import Attend, Project
from stages.ar.kernels.cpu_gemm import packed
from stages.ar.layers import add_and_norm, norm
from stages.execution.fusion import fuse, replace_layer
from stages.execution.runtime import Runtime

DECODE_LAYERS = "self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"


def fuse_layers(layers: Iterable[Any], runtime: Runtime, *, quantize_inputs: bool = False) -> None:
    """Fuses QKV and gate/up, and quantises if asked. The fused layers are submodules, so offloading moves them."""
    for layer in layers:
        attention, mlp = layer.self_attn, layer.mlp
        attention.qkv_proj = fuse(attention.q_proj, attention.k_proj, attention.v_proj)
        mlp.gate_up_proj = fuse(mlp.gate_proj, mlp.up_proj)
        runtime.quantize(layer, *DECODE_LAYERS, quantize_inputs=quantize_inputs)


class LlamaDecoder:
    def __init__(self, model: Any, runtime: Runtime, *, quantize_inputs: bool = False) -> None:
        self.body, self.head = model.model, model.lm_head
        layers, config = self.body.layers, model.config
        width = layers[0].self_attn.head_dim
        self.shape = AttentionShape(len(layers), config.num_attention_heads, config.num_key_value_heads, width, width)
        fuse_layers(layers, runtime, quantize_inputs=quantize_inputs)
        self.norms = [*(layer.input_layernorm for layer in layers), self.body.norm]

    def pack_weights(self, device: torch.device) -> None:
        """On a CPU, lays plain weights out so that a batch reads them once."""
        self.head = packed(self.head, device)
        for layer, name in itertools.product(self.body.layers, DECODE_LAYERS):
            plain = layer.get_submodule(name)
            if type(plain) is nn.Linear and (fast := packed(plain, device)) is not plain:
                replace_layer(layer, name, fast)

    def rotary(self, positions: Tensor) -> Tensor:
        cos, sin = self.body.rotary_emb(positions.new_empty(0, dtype=torch.float32), positions)
        return torch.stack([cos[0], sin[0]], dim=1)

    def hidden(self, tokens: Tensor, attend: Attend, project: Project) -> Tensor:
        residual = self.body.embed_tokens(tokens)
        x = norm(residual, self.norms[0])
        for index, layer in enumerate(self.body.layers):
            attention, mlp = layer.self_attn, layer.mlp
            norms = (attention.q_norm, attention.k_norm) if hasattr(attention, "q_norm") else None
            x = attend(index, project(x, attention.qkv_proj, partial=True), norms=norms)
            x = project(x, attention.o_proj, partial=True)
            residual, x = add_and_norm(residual, x, layer.post_attention_layernorm)
            x = project(project(x, mlp.gate_up_proj, gate=self.body.config.hidden_act), mlp.down_proj, partial=True)
            residual, x = add_and_norm(residual, x, self.norms[index + 1])
        return x
