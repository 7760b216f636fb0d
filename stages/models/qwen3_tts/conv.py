"""The codec's causal convolutions, on the last steps of each stream in a batch.

Tensors are (rows, steps, channels), and all rows end at the last step. A convolution adds no padding, so each layer's
output is shorter than its input, and context is computed only as deep into the network as it is needed.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor


def zero_before_start(x: Tensor, frames: Tensor, rate: int) -> Tensor:
    """Zeroes the steps that precede each row's `frames`, as causal padding does. `rate` is in steps a frame."""
    age = torch.arange(x.shape[1], 0, -1, device=x.device)
    return x.masked_fill((age > frames[:, None] * rate)[..., None], 0)


@dataclass(frozen=True)
class Conv:
    """A convolution, a transposed convolution or a linear layer, with the Snake activation that follows it."""

    weight: Tensor  # (stride * outputs, taps, inputs)
    bias: Tensor
    snake: Tensor | None  # (2, stride * outputs) in float32: each channel's frequency and amplitude
    rate: int  # of the input, in steps a frame
    dilation: int
    stride: int  # output steps for each input step

    @classmethod
    def of(cls, layer: Any, rate: int = 1, *, snake: Any = None, scale: Tensor | None = None) -> Self:
        """Repacks a torch layer's weights. `scale` multiplies each output channel."""
        weight, stride, dilation = layer.weight, 1, 1
        if isinstance(layer, torch.nn.ConvTranspose1d):  # each of its phases is an ordinary convolution
            stride = layer.stride[0]
            weight = weight.unflatten(2, (-1, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
        elif isinstance(layer, torch.nn.Conv1d):
            weight, dilation = weight.mT, layer.dilation[0]
        else:
            weight = weight[:, None]
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.repeat(stride)
        if scale is not None:
            weight, bias = weight * scale[:, None, None], bias * scale
        if snake is not None:
            amplitude = 1 / (snake.beta.float().exp() + snake.no_div_by_zero)
            snake = torch.stack([snake.alpha.float().exp(), amplitude]).repeat(1, stride)
        return cls(weight.contiguous(), bias, snake, rate, dilation, stride)

    def __call__(self, x: Tensor, frames: Tensor, residual: Tensor | None = None) -> Tensor:
        """Returns the output, after any activation. `frames` is each row's length; earlier steps count as zero."""
        out, activated = self._run(x, frames, residual, keep=self.snake is None)
        return self._interleave(out if activated is None else activated)

    def before_and_after(self, x: Tensor, frames: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the output both before its activation, for a residual connection, and after it."""
        out, activated = self._run(x, frames, residual, keep=True)
        return self._interleave(out), self._interleave(activated)

    def _interleave(self, phases: Tensor) -> Tensor:
        return phases.reshape(len(phases), phases.shape[1] * self.stride, -1)

    def _run(self, x: Tensor, frames: Tensor, residual: Tensor | None, *, keep: bool) -> tuple[Any, Any]:
        if x.is_cuda:
            from stages.models.qwen3_tts.conv_kernel import conv

            return conv(x, self.weight, self.bias, residual, self.snake, frames, self.rate, self.dilation, keep)
        # As a 2-D convolution, these strides are the channels-last format, so nothing is transposed.
        image, kernel = zero_before_start(x, frames, self.rate)[:, None], self.weight[:, None]
        out = F.conv2d(image.permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2), self.bias, dilation=(1, self.dilation))
        out = out[:, :, 0].mT
        if residual is not None:
            out = out + residual[:, -out.shape[1] :]
        return out, None if self.snake is None else out + self.snake[1] * (out * self.snake[0]).sin().square()
