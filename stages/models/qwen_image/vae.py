"""The VAE stage: encodes an edit's input images, and decodes latents."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F
from diffusers import AutoencoderKLQwenImage
from torch import Tensor, nn

from stages.contract import Job, StageOptions
from stages.flow.decoder import PictureDecoder
from stages.flow.vae_fusion import fuse_decoder
from stages.messages import DecodeRequest, Pixels
from stages.models.qwen_image.model_info import ModelInfo

TILE, TILE_STRIDE = 512, 384  # pixels


class SingleFrameConv(nn.Module):
    """A causal 3-D convolution on one frame.

    The earlier frames are padding, so one time slice of the kernel is enough.
    """

    def __init__(self, conv: nn.Conv3d) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(conv.weight[:, :, -1].clone(), requires_grad=False), conv.bias

    def forward(self, x: Tensor, _: Any = None) -> Tensor:
        return F.conv2d(x[:, :, 0], self.weight, self.bias, padding=self.weight.shape[-1] // 2)[:, :, None]


@dataclass(kw_only=True, eq=False)
class EncodeJob(Job):
    pixels: Pixels


class VaeStage(PictureDecoder):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.edits, self.tiled = ModelInfo.read(options.checkpoint).edits, options.vae_use_tiling
        self.model = model = self.runtime.load(AutoencoderKLQwenImage, "vae")
        if self.tiled:  # diffusers' tiling needs its own convolution layers
            model.enable_tiling(TILE, TILE, TILE_STRIDE, TILE_STRIDE)
        else:
            for name, conv in [(name, each) for name, each in model.named_modules() if isinstance(each, nn.Conv3d)]:
                model.set_submodule(name, SingleFrameConv(conv))
        fuse_decoder(model.decoder, self.runtime)
        moments = [model.config.latents_mean, model.config.latents_std]
        self.mean, self.deviation = self.runtime.tensor(moments, self.runtime.dtype)[..., None, None]

    def open(self, message: Any) -> Any:
        if isinstance(message, DecodeRequest):
            return super().open(message)
        return EncodeJob(pixels=message, step_cost=message.size / 12)

    def step(self, jobs: Sequence[Any]) -> None:
        for job in jobs:
            if isinstance(job, EncodeJob):
                job.outputs.append(self.encode(job.pixels).float().cpu().numpy())
                job.done = 1
            else:
                super().step([job])

    def encode(self, pixels: Pixels) -> Tensor:
        """Normalised latents, as (rows, columns, channels of a patch)."""
        model, image = self.model, self.runtime.tensor(pixels).permute(2, 0, 1)[None, :, None].contiguous()
        image = (image / 255 * 2 - 1).to(self.runtime.dtype)
        moments = model.encode(image).latent_dist.parameters if self.tiled else model.quant_conv(model.encoder(image))
        return F.pixel_unshuffle((moments[0, : len(self.mean), 0] - self.mean) / self.deviation, 2).permute(1, 2, 0)

    def decode(self, latents: Tensor) -> Tensor:
        model, latents = self.model, (latents * self.deviation + self.mean)[:, :, None]
        picture: Tensor = model.decode(latents).sample if self.tiled else model.decoder(model.post_quant_conv(latents))
        return picture[:, :, 0]

    def rehearse(self) -> None:
        side = 1024 if self.runtime.gpu else 64
        self.rehearse_picture(side, (1, len(self.mean), side // 8, side // 8))
        if self.edits:
            self.run_alone(np.zeros((side, side, 3), np.uint8))
