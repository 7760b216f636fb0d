"""BAGEL's VAE, as diffusers' AutoencoderKL."""

from collections.abc import Iterator
from typing import Any

from diffusers import AutoencoderKL
from torch import Tensor

from stages.checkpoint import overlaid
from stages.contract import StageOptions
from stages.execution.runtime import Renames
from stages.execution.sdpa import one_off_attention
from stages.flow.vae_fusion import fuse_decoder
from stages.models.bagel import VAE
from stages.mot import CELL
from stages.mot.messages import Encode, Posterior
from stages.mot.vae import ChunkedJob, VaeBase, posterior

# The reference code hard-codes these. Some copies of config.json state them too.
RELEASED = {"ch": 128, "ch_mult": (1, 2, 4, 4), "num_res_blocks": 2, "scale_factor": 0.3611, "shift_factor": 0.1159}
CHANNELS, LEVELS, TILE = 16, 4, 512
RENAMES: Renames = (
    (r"up_blocks\.(\d)", lambda found: f"up.{LEVELS - 1 - int(found[1])}"),
    (r"mid_block\.resnets\.(\d)", lambda found: f"mid.block_{int(found[1]) + 1}"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"to_out\.0", "proj_out"),
    (r"samplers\.0", "sample"),
    (r"to_|_blocks|group_|conv_(?=norm_out)", ""),
    ("resnets", "block"),
    ("conv_shortcut", "nin_shortcut"),
)


def build(config: dict[str, Any]) -> Any:
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * LEVELS,
        up_block_types=("UpDecoderBlock2D",) * LEVELS,
        block_out_channels=[config["ch"] * times for times in config["ch_mult"]],
        layers_per_block=config["num_res_blocks"],
        latent_channels=CHANNELS,
        sample_size=TILE,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


class VaeStage(VaeBase):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        config = overlaid(RELEASED, options.checkpoint.read("config.json", required=False).get("vae_config") or {})
        self.scale, self.shift = config["scale_factor"], config["shift_factor"]
        self.model = self.runtime.load_single_file(lambda: build(config), VAE, RENAMES)
        fuse_decoder(self.model.decoder, self.runtime)
        if options.vae_use_tiling:
            self.model.enable_tiling()

    def open_chunked(self, message: Encode) -> ChunkedJob:
        return ChunkedJob(chunks=self._encode(message), step_cost=message.frames.size / 12)

    def decode(self, latents: Tensor) -> Tensor:
        spread = latents.unflatten(3, (2, 2, CHANNELS)).permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)
        with one_off_attention(latents):
            picture: Tensor = self.model.decode(spread / self.scale + self.shift).sample
        return picture.float() - 1 / 255  # half a grey level, since the reference code truncates where we round

    def rehearse(self) -> None:
        for side in (1024, 512) if self.runtime.gpu else (32,):
            self.rehearse_picture(side, (1, side // CELL, side // CELL, 4 * CHANNELS))

    def _encode(self, message: Encode) -> Iterator[Posterior]:
        with one_off_attention(pixels := self.normalize_frames(message.frames).transpose(0, 1)):
            mean, log_variance = self.model.encode(pixels).latent_dist.parameters.transpose(0, 1).float().chunk(2)
        yield posterior(self.scale * (mean - self.shift), self.scale * (log_variance / 2).exp())
