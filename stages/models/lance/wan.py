"""Loads Wan 2.2's VAE from its authors' file into diffusers' module."""

from typing import Any

import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d
from torch import Tensor

from stages.execution.runtime import Renames, Runtime, read_weights
from stages.models.lance import VAE

# The latents' per-channel mean and standard deviation, which the weights file does not hold.
MEAN = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
    0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
    -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
    -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
)  # fmt: skip
DEVIATION = (
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
    0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
    0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
    0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
)  # fmt: skip
RESIDUAL = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}
RENAMES: Renames = (
    (r"(resnets\.\d)\.(norm\d|conv\d)", lambda found: f"{found[1]}.residual.{RESIDUAL[found[2]]}"),
    (r"mid_block\.resnets\.(\d)", lambda found: f"middle.{2 * int(found[1])}"),
    (r"mid_block\.attentions\.0", "middle.1"),
    ("downsampler", "resnets.2"),
    ("upsampler", "resnets.3"),
    (r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
    ("conv_shortcut", "shortcut"),
    ("conv_in|^quant_conv", "conv1"),
    ("post_quant_conv", "conv2"),
    ("norm_out", "head.0"),
    ("conv_out", "head.2"),
)


class SingleFrameAwareConv(WanCausalConv3d):
    """Runs a 2-D convolution for a single image, since the kernel's other two time slices would see only padding."""

    def forward(self, x: Tensor, cache_x: Tensor | None = None) -> Tensor:
        if cache_x is None and x.shape[2] == 1:
            return F.conv2d(x[:, :, 0], self.weight[:, :, -1], self.bias, padding=1)[:, :, None]
        convolved: Tensor = super().forward(x, cache_x)
        return convolved


def load_vae(runtime: Runtime) -> Any:
    """No config states the VAE's widths, so they are read from the weights if those are present."""
    checkpoint, widths = runtime.checkpoint, {"base_dim": 160, "decoder_base_dim": 256}
    if (file := checkpoint.path(VAE) if checkpoint.dummy else checkpoint.file(VAE)).is_file():
        stored = read_weights(file)
        names = {"base_dim": "encoder.conv1.weight", "decoder_base_dim": "decoder.head.0.gamma"}
        widths |= {key: len(stored[name]) for key, name in names.items() if name in stored}
    fixed = {"z_dim": len(MEAN), "is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
    model = runtime.load_single_file(lambda: AutoencoderKLWan(**widths, **fixed, scale_factor_spatial=16), VAE, RENAMES)
    for module in model.modules():
        if isinstance(module, WanCausalConv3d) and module.kernel_size == (3, 3, 3):
            module.__class__ = SingleFrameAwareConv
    return model
