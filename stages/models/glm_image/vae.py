"""GLM-Image's autoencoder, and the stage that decodes with it."""

from typing import Literal

from diffusers import AutoencoderKL
from torch import Tensor

from stages.contract import StageOptions
from stages.execution.runtime import Runtime
from stages.flow.decoder import PictureDecoder
from stages.flow.vae_fusion import fuse_decoder
from stages.messages import Pixels

TILE = 512  # pixels a side


class Autoencoder:
    """The VAE's encoder or its decoder, with the per-channel normalisation of the latents."""

    def __init__(self, runtime: Runtime, *, keep: Literal["encoder", "decoder"]) -> None:
        self.runtime = runtime
        self.model = runtime.load(AutoencoderKL, "vae")
        setattr(self.model, "decoder" if keep == "encoder" else "encoder", None)
        config = self.model.config
        self.scale: int = 2 ** (len(config.block_out_channels) - 1)
        if runtime.options.vae_use_tiling:
            self.model.enable_tiling()
            self.model.tile_sample_min_size, self.model.tile_latent_min_size = TILE, TILE // self.scale
        moments = [config.latents_mean, config.latents_std]
        self.mean, self.deviation = runtime.tensor(moments, runtime.dtype)[..., None, None]

    def encode(self, pixels: Pixels) -> Tensor:
        image = self.runtime.tensor(pixels).permute(2, 0, 1)[None].contiguous() / 255 * 2 - 1
        latents: Tensor = self.model.encode(image.to(self.runtime.dtype)).latent_dist.mode()
        return (latents - self.mean) / self.deviation

    def decode(self, latents: Tensor) -> Tensor:
        picture: Tensor = self.model.decode(latents * self.deviation + self.mean).sample
        return picture


class VaeStage(PictureDecoder):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.vae = Autoencoder(self.runtime, keep="decoder")
        fuse_decoder(self.vae.model.decoder, self.runtime)

    def decode(self, latents: Tensor) -> Tensor:
        return self.vae.decode(latents)

    def rehearse(self) -> None:
        side = 1024 if self.runtime.gpu else 64
        self.rehearse_picture(side, (1, len(self.vae.mean), side // self.vae.scale, side // self.vae.scale))
