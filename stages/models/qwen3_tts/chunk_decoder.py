"""Decodes the last frames of each stream in a batch, with the weights of a `CodecDecoder` and the same result.

On a GPU, a row's samples do not depend on the other rows or their number.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stages.execution.fusion import fuse
from stages.execution.sdpa import one_off_attention
from stages.models.qwen3_tts.conv import Conv, zero_before_start


def _norm(x: Tensor, layer: Any) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], layer.weight, layer.variance_epsilon)


class TransformerLayer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.layer, self.width = layer, attention.head_dim
        self.heads = attention.config.num_attention_heads, attention.config.num_key_value_heads
        self.qkv = Conv.of(fuse(attention.q_proj, attention.k_proj, attention.v_proj))
        self.out = Conv.of(attention.o_proj, scale=layer.self_attn_layer_scale.scale)
        self.gate_up = Conv.of(fuse(mlp.gate_proj, mlp.up_proj))
        self.down = Conv.of(mlp.down_proj, scale=layer.mlp_layer_scale.scale)

    def __call__(self, x: Tensor, frames: Tensor, cos: Tensor, signed_sin: Tensor, mask: Tensor) -> Tensor:
        heads, kv_heads = self.heads
        qkv = self.qkv(_norm(x, self.layer.input_layernorm), frames).unflatten(2, (-1, self.width))
        qk, v = qkv.split([heads + kv_heads, kv_heads], 2)
        q, k = torch.addcmul(qk * cos, qk.roll(self.width // 2, -1), signed_sin).split([heads, kv_heads], 2)
        if heads > kv_heads:
            k, v = (each.repeat_interleave(heads // kv_heads, 2) for each in (k, v))
        attended = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
        x = self.out(attended.transpose(1, 2).flatten(2), frames, x)
        gate, up = self.gate_up(_norm(x, self.layer.post_attention_layernorm), frames).chunk(2, -1)
        return self.down(self.layer.mlp.act_fn(gate) * up, frames, x)


class Upsampler:
    """A transposed convolution and a ConvNeXt block."""

    def __init__(self, stretch: Any, block: Any, rate: int) -> None:
        self.block, self.stretch = block, Conv.of(stretch.conv, rate)
        self.rate = rate * self.stretch.stride
        self.taps = block.dwconv.conv.weight[:, 0].T.float().contiguous()
        self.widen, self.narrow = (
            Conv.of(block.pwconv1, self.rate),
            Conv.of(block.pwconv2, self.rate, scale=block.gamma),
        )

    def __call__(self, x: Tensor, frames: Tensor) -> Tensor:
        x = zero_before_start(self.stretch(x, frames), frames, self.rate)
        depthwise, steps = self.block.dwconv.conv.bias, x.shape[1] - len(self.taps) + 1
        for offset, tap in enumerate(self.taps):
            depthwise = torch.addcmul(depthwise, x[:, offset : offset + steps], tap)
        return self.narrow(F.gelu(self.widen(self.block.norm(depthwise.to(x.dtype)), frames)), frames, x)


class DecoderBlock:
    """A transposed convolution and residual units. Each Snake is applied by the convolution before it."""

    def __init__(self, block: Any, rate: int, next_snake: Any) -> None:
        _, stretch, *units = block.block
        snakes = [*(unit.act1 for unit in units), next_snake]
        self.stretch = Conv.of(stretch.conv, rate, snake=snakes[0])
        self.rate = rate * self.stretch.stride
        self.units = [
            (Conv.of(unit.conv1.conv, self.rate, snake=unit.act2), Conv.of(unit.conv2.conv, self.rate, snake=snake))
            for unit, snake in zip(units, snakes[1:], strict=True)
        ]

    def __call__(self, x: Tensor, frames: Tensor) -> Tensor:
        residual, x = self.stretch.before_and_after(x, frames)
        for dilated, pointwise in self.units:
            residual, x = pointwise.before_and_after(dilated(x, frames), frames, residual)
        return x


class ChunkDecoder:
    def __init__(self, codec: Any) -> None:
        self.transformer, self.window = codec.pre_transformer, codec.window
        self.pre_conv = Conv.of(codec.pre_conv.conv)
        self.into, self.out_of = Conv.of(self.transformer.input_proj), Conv.of(self.transformer.output_proj)
        self.layers = [TransformerLayer(layer) for layer in self.transformer.layers]
        self.convolutions: list[Upsampler | DecoderBlock | Conv] = []
        first, *blocks, last_snake, last = codec.decoder
        snakes, rate = [*(block.block[0] for block in blocks), last_snake], 1
        for stretch, block in codec.upsample:
            self.convolutions.append(Upsampler(stretch, block, rate))
            rate = self.convolutions[-1].rate
        self.convolutions.append(Conv.of(first.conv, rate, snake=snakes[0]))
        for block, snake in zip(blocks, snakes[1:], strict=True):
            self.convolutions.append(DecoderBlock(block, rate, snake))
            rate = self.convolutions[-1].rate
        self.convolutions.append(Conv.of(last.conv, rate))

    def latents(self, embedded: Tensor, frames: Tensor) -> Tensor:
        """Runs the transformer on (rows, length, channels), of which each row's last `frames` are real."""
        length = embedded.shape[1]
        x = self.into(self.pre_conv(F.pad(embedded, (0, 0, self.pre_conv.weight.shape[1] - 1, 0)), frames), frames)
        places = torch.arange(length, device=x.device)
        age, real = places[:, None] - places, places >= length - frames[:, None, None, None]
        seen = (age == 0) | (age > 0) & (age < self.window) & real
        mask = torch.zeros_like(seen, dtype=x.dtype).masked_fill(~seen, -torch.inf)
        cos, sin = (table[:, :, None] for table in self.transformer.rotary_emb(x, places[None]))
        sin[..., : sin.shape[-1] // 2].neg_()
        with one_off_attention(x):
            for layer in self.layers:
                x = layer(x, frames, cos, sin, mask)
        return self.out_of(_norm(x, self.transformer.norm), frames)

    def samples(self, latents: Tensor, frames: Tensor) -> Tensor:
        """Returns (rows, samples) for all of the latents but the first, which are the convolutions' context."""
        for convolution in self.convolutions:
            latents = convolution(latents, frames)
        return latents[..., 0].clamp(-1, 1)
