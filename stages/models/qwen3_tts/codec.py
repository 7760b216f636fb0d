"""The codec's causal decoder, built from Qwen3-Omni's modules under the released checkpoint's weight names."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as omni
from transformers.models.qwen3_omni_moe.configuration_qwen3_omni_moe import Qwen3OmniMoeCode2WavConfig

from stages.execution.sdpa import one_off_attention

SHARED_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "hidden_act", "rms_norm_eps", "attention_bias", "sliding_window", "decoder_dim", "upsample_rates"),
)


class Codebook(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.embedding_sum = nn.Parameter(torch.empty(size, width))
        self.cluster_usage = nn.Buffer(torch.ones(size))


class Codebooks(nn.Module):
    def __init__(self, count: int, size: int, width: int) -> None:
        super().__init__()
        layers = nn.ModuleList(nn.ModuleDict({"_codebook": Codebook(size, width // 2)}) for _ in range(count))
        self.vq = nn.ModuleDict({"layers": layers})
        self.output_proj = nn.Conv1d(width // 2, width, 1, bias=False)

    def vectors(self) -> Tensor:
        """Returns the projected embedding of every code in every codebook, (codes, width)."""
        books = [book for book in self.modules() if isinstance(book, Codebook)]
        means = [book.embedding_sum.float() / book.cluster_usage.float().clamp(min=1e-5)[:, None] for book in books]
        return (torch.cat(means) @ self.output_proj.weight[..., 0].float().T).to(self.output_proj.weight.dtype)


class CodecDecoder(nn.Module):
    def __init__(self, sizes: dict[str, Any]) -> None:
        super().__init__()
        rotary = {"rope_type": "default", "rope_theta": float(sizes["rope_theta"])}
        shared = {key: sizes[key] for key in SHARED_KEYS}
        config = Qwen3OmniMoeCode2WavConfig(**shared, rope_parameters=rotary, attn_implementation="sdpa")
        self.window, width, latent = config.sliding_window, sizes["codebook_dim"], sizes["latent_dim"]
        counts = {"rvq_first": 1, "rvq_rest": sizes["num_quantizers"] - 1}
        self.quantizer = nn.ModuleDict(
            {name: Codebooks(n, sizes["codebook_size"], width) for name, n in counts.items()}
        )
        self.pre_conv = omni.Qwen3OmniMoeCausalConvNet(width, latent, 3)
        self.pre_transformer = omni.Qwen3OmniMoeCode2WavTransformerModel(config)
        self.pre_transformer.input_proj = nn.Linear(latent, config.hidden_size)
        self.pre_transformer.output_proj = nn.Linear(config.hidden_size, latent)
        self.upsample = nn.Sequential()
        for ratio in sizes["upsampling_ratios"]:
            stretch = omni.Qwen3OmniMoeCausalTransConvNet(latent, latent, ratio, ratio)
            self.upsample.append(nn.Sequential(stretch, omni.Qwen3OmniMoeConvNeXtBlock(latent)))
        blocks = [omni.Qwen3OmniMoeCode2WavDecoderBlock(config, index) for index in range(len(config.upsample_rates))]
        for block in blocks:
            block.block[1].left_pad = 0  # Qwen3-Omni trims both ends after upsampling; this codec trims only the right
        channels = config.decoder_dim >> len(blocks)
        self.decoder = nn.Sequential(
            omni.Qwen3OmniMoeCausalConvNet(latent, config.decoder_dim, 7),
            *blocks,
            type(blocks[0].block[0])(channels),  # the snake activation, whose class name differs between releases
            omni.Qwen3OmniMoeCausalConvNet(channels, 1, 7),
        )

    def vectors(self) -> Tensor:
        """Returns all codebooks' embeddings as one table."""
        return torch.cat([books.vectors() for books in self.modules() if isinstance(books, Codebooks)])

    def latents(self, frames: Tensor) -> Tensor:
        """Runs the transformer on the frames' summed embeddings. Input and output are (rows, frames, channels)."""
        transformer, places = self.pre_transformer, torch.arange(frames.shape[1], device=frames.device)
        age = places[:, None] - places
        mask = ((age >= 0) & (age < self.window))[None, None]
        x = transformer.input_proj(self.pre_conv(frames.mT).mT)
        rotary = transformer.rotary_emb(x, places[None])
        with one_off_attention(x):
            for layer in transformer.layers:
                x = layer(x, attention_mask=mask, position_embeddings=rotary)
        return transformer.output_proj(transformer.norm(x))

    def samples(self, latents: Tensor) -> Tensor:
        return self.decoder(self.upsample(latents.mT))[:, 0].clamp(-1, 1)
