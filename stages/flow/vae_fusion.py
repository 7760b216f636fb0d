"""Speeds up a diffusers VAE decoder on a GPU, with channels-last convolutions and fused kernels between them.

cuDNN convolves in channels-last order, and transposes any other input and output. torch's own norms are slow in that
order, so the layout pays only with the kernels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from stages.execution.runtime import Runtime

# The names of a module's norms, by the name of the activation that follows each of them.
NORMS_BEFORE = {"nonlinearity": ("norm1", "norm2", "norm_out"), "conv_act": ("conv_norm_out",)}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Which of a kernel's three taps fall on each of two input pixels after upsampling, for even and for odd output pixels.
TAPS = (((1, 0, 0), (0, 1, 1)), ((1, 1, 0), (0, 0, 1)))


class NormSilu(nn.Module):
    """A GroupNorm, or the RMSNorm of Wan's and Qwen-Image's VAEs, and the SiLU after it."""

    def __init__(self, norm: Any) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        from stages.flow import vae_kernels

        if isinstance(self.norm, nn.GroupNorm):
            return vae_kernels.group_norm_silu(x, self.norm)
        return vae_kernels.rms_norm_silu(x, self.norm.gamma)


class Resnet(nn.Module):
    """An AutoencoderKL's ResnetBlock2D. Each convolution's bias is added in the next kernel, to save a pass."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor, temb: None = None) -> Tensor:
        from stages.flow.vae_kernels import add_residual, group_norm_silu

        block = self.block
        hidden = F.conv2d(group_norm_silu(x, block.norm1), block.conv1.weight, padding=1)
        hidden = F.conv2d(group_norm_silu(hidden, block.norm2, block.conv1.bias), block.conv2.weight, padding=1)
        return add_residual(hidden, block.conv_shortcut(x) if block.conv_shortcut else x, block.conv2.bias)


class UpsampleConv(nn.Module):
    """Nearest-neighbour upsampling by 2 and a 3x3 convolution, as a sub-pixel convolution with 4/9 of the FLOPs.

    Each output pixel sees only 2x2 input pixels, so the taps that fall on the same one are summed in advance.
    """

    def __init__(self, conv: Any) -> None:
        super().__init__()
        taps = torch.tensor(TAPS, dtype=torch.float64, device=conv.weight.device)  # so that the sums are exact
        weight = torch.einsum("ayk,bxl,oikl->aboiyx", taps, taps, conv.weight.double())
        self.weight = nn.Parameter(weight.flatten(0, 2).to(conv.weight.dtype), requires_grad=False)
        self.bias = conv.bias

    def forward(self, x: Tensor) -> Tensor:
        from stages.flow.vae_kernels import interleave

        return interleave(F.conv2d(x, self.weight, padding=1), self.bias)


def fuse_decoder(decoder: nn.Module, runtime: Runtime) -> None:
    """Changes the decoder of an AutoencoderKL, AutoencoderKLQwenImage or AutoencoderKLWan in place.

    It does nothing on a CPU, or with `enforce_eager`.
    """
    if not runtime.optimized:
        return
    module: Any
    for name, module in list(decoder.named_modules()):
        if isinstance(module, Upsample2D):
            module.interpolate, module.conv = False, UpsampleConv(module.conv)
        elif isinstance(module, nn.Sequential) and isinstance(module[0], nn.Upsample):
            decoder.set_submodule(name, UpsampleConv(module[1]))
        elif isinstance(module, ResnetBlock2D):
            if isinstance(module.nonlinearity, nn.SiLU):
                decoder.set_submodule(name, Resnet(module))
        else:
            _fuse_norms(module)
    for name, weight in decoder.named_parameters():
        if name.endswith("weight") and weight.ndim in CHANNELS_LAST:
            weight.data = weight.data.contiguous(memory_format=CHANNELS_LAST[weight.ndim])


def _fuse_norms(module: nn.Module) -> None:
    for activation, norms in NORMS_BEFORE.items():
        if isinstance(getattr(module, activation, None), nn.SiLU):
            setattr(module, activation, nn.Identity())
            for norm in filter(module._modules.__contains__, norms):
                setattr(module, norm, NormSilu(getattr(module, norm)))
