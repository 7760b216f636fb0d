"""The built-in engine's forward pass for GLM-Image's AR model, on transformers' modules with fused QKV."""

from typing import Any

import torch
from torch import Tensor, nn

from stages.ar.cache import AttentionShape
from stages.ar.engine import Attend, Project
from stages.ar.layers import add_and_norm, norm
from stages.execution.fusion import fuse
from stages.execution.runtime import Runtime


class LanguageModel:
    def __init__(self, model: Any, codes: int, runtime: Runtime) -> None:
        self.text = model.model.language_model
        layers, config = self.text.layers, self.text.config
        self.shape = AttentionShape(
            layers=len(layers),
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=layers[0].self_attn.head_dim,
            rotary_dim=2 * len(self.text.rotary_emb.inv_freq),
        )
        # The ids past the denoiser's table, the end marker among them, are never valid inside a grid.
        weight = model.lm_head.weight[:codes]
        self.head = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        self.head.weight = nn.Parameter(weight, requires_grad=False)
        model.codes_head = self.head  # a submodule, so that offloading moves it with the model
        for layer in layers:
            attention = layer.self_attn
            attention.qkv_proj = fuse(attention.q_proj, attention.k_proj, attention.v_proj)
            runtime.quantize(layer, "self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")
        self.norms = [*(layer.input_layernorm for layer in layers), self.text.norm]

    def rotary(self, positions: Tensor) -> Tensor:
        cos, sin = self.text.rotary_emb(positions.new_empty(0, dtype=torch.float32), positions[:, None])
        return torch.stack([cos[0], sin[0]], dim=1)

    def hidden(self, tokens: Tensor, attend: Attend, project: Project) -> Tensor:
        residual = self.text.embed_tokens(tokens)
        x = norm(residual, self.norms[0])
        for index, layer in enumerate(self.text.layers):
            attention, mlp = layer.self_attn, layer.mlp
            x = project(attend(index, project(x, attention.qkv_proj, partial=True)), attention.o_proj, partial=True)
            residual, x = add_and_norm(residual, x, layer.post_attention_layernorm, layer.post_self_attn_layernorm)
            x = project(project(x, mlp.gate_up_proj, gate=self.text.config.hidden_act), mlp.down_proj, partial=True)
            residual, x = add_and_norm(residual, x, self.norms[index + 1], layer.post_mlp_layernorm)
        return x
