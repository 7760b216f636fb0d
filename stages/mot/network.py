"""The MoT decoder's weights: a text expert and a latent expert, each a transformers Qwen3 with Qwen2's biases."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3Config, Qwen3ForCausalLM, Qwen3Model

from stages.ar.layers import norm
from stages.ar.llama import LlamaDecoder, fuse_layers
from stages.execution.runtime import Runtime
from stages.mot import CONFIG_SIZES

TIME_WIDTH = 256
RENAMES = (
    (r"^(latent\.(norm|layers\.\d+\.(self_attn\.)?\w+))\.", r"\1_moe_gen."),
    (r"^latent\.", "language_model.model."),
    (r"^text\.", "language_model."),
    (r"^time\.", "time_embedder.mlp."),
)


class MotModules(nn.Module):
    def __init__(self, stated: dict[str, Any], channels: int) -> None:
        super().__init__()
        sizes, width = {name: stated[name] for name in CONFIG_SIZES}, stated["hidden_size"]
        head_dim = width // stated["num_attention_heads"]
        config = Qwen3Config(**sizes, head_dim=head_dim, attention_bias=True, tie_word_embeddings=False)
        self.text, self.latent = Qwen3ForCausalLM(config), Qwen3Model(config)
        self.latent.embed_tokens = None
        for layer in (*self.text.model.layers, *self.latent.layers):
            layer.self_attn.o_proj.bias = None
        self.vae2llm, self.llm2vae = nn.Linear(channels, width), nn.Linear(width, channels)
        self.time = nn.Sequential(nn.Linear(TIME_WIDTH, width), nn.SiLU(), nn.Linear(width, width))


class Network(LlamaDecoder):
    """The token engine sees only the text expert. VAE latent tokens go through the latent expert."""

    def __init__(self, runtime: Runtime, file: str, config: dict[str, Any], channels: int, words: int | None) -> None:
        """`channels` is the size of a latent token. Only the first `words` ids of the vocabulary can be sampled."""
        self.modules = runtime.load_single_file(lambda: MotModules(config, channels), file, RENAMES)
        super().__init__(self.modules.text, runtime, quantize_inputs=True)
        fuse_layers(self.modules.latent.layers, runtime, quantize_inputs=True)
        self.head.weight.data = self.head.weight[:words]
        self.head.out_features = len(self.head.weight)
        half = self.shape.head_dim // 2
        sections = (config.get("rope_scaling") or {}).get("mrope_section", [half])
        self.axes = runtime.tensor([axis for axis, count in enumerate(sections) for _ in range(count)])
        self.rates = (1 / config["rope_theta"] ** (torch.arange(half) / half)).to(runtime.device)
        self.runtime = runtime

    def rotary(self, positions: Tensor) -> Tensor:
        angles = (positions[self.axes].T * self.rates).repeat(1, 2)
        return torch.stack([angles.cos(), angles.sin()], 1)

    def embed(self, ids: Sequence[int]) -> Tensor:
        states: Tensor = self.body.embed_tokens(self.runtime.tensor(ids))
        return states

    def time_embeddings(self, times: Tensor) -> Tensor:
        """Returns the timestep embeddings to add to latent tokens. Time runs from 1 to 0."""
        half = TIME_WIDTH // 2
        angles = times[:, None] * torch.exp(-math.log(10_000) * torch.arange(half) / half)
        waves = torch.cat([angles.cos(), angles.sin()], 1)
        states: Tensor = self.modules.time(waves.to(self.runtime.device, self.runtime.dtype))
        return states

    def embed_latents(self, latents: Tensor) -> Tensor:
        states: Tensor = self.modules.vae2llm(latents.to(self.runtime.dtype))
        return states

    def project_out(self, states: Tensor) -> Tensor:
        """Projects latent tokens' hidden states to their velocity, in float32."""
        velocity: Tensor = self.modules.llm2vae(norm(states, self.modules.latent.norm))
        return velocity.float()
