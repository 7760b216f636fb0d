"""Linear layers with 8-bit weights, and one scale for each output row."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FORMATS = {"fp8": (torch.float8_e4m3fn, 448.0), "int8": (torch.int8, 127.0)}  # type, largest value


def quantize_rowwise(rows: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Returns the rows in 8 bits, and the float32 scales, (rows, 1), that dequantise them."""
    dtype, largest = FORMATS[kind]
    scale = rows.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / largest
    scaled = (rows * scale.reciprocal()).clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scale


class QuantizedLinear(nn.Module):
    """Weight-only by default. With `quantize_inputs`, fp8 also quantises activations (W8A8), for faster matmuls."""

    def __init__(self, layer: nn.Linear, kind: str, device: torch.device, *, quantize_inputs: bool) -> None:
        super().__init__()
        self.out_features, self.in_features = layer.weight.shape
        weight, scale = quantize_rowwise(layer.weight.to(device), kind)
        self.weight, self.scale = (nn.Buffer(each.to(layer.weight.device)) for each in (weight, scale[:, 0].clone()))
        self.bias, self.one = layer.bias, nn.Buffer(self.scale.new_ones(()))
        self.quantize_inputs = (
            quantize_inputs and kind == "fp8" and self.in_features % 16 == self.out_features % 16 == 0
        )

    def forward(self, x: Tensor) -> Tensor:
        if not self.quantize_inputs:
            y = F.linear(x, self.weight.to(x.dtype)) * self.scale
        else:
            # The scales are applied after the matmul, where the compiler fuses them into the neighbouring kernels.
            # Each token has its own scale, so no token's rounding depends on another.
            quantized, scale = quantize_rowwise(x, "fp8")
            if x.is_cuda:
                y = torch._scaled_mm(quantized, self.weight.T, self.one, self.one, None, None, x.dtype, True)
            else:
                y = F.linear(quantized.float(), self.weight.float())
            y = y * scale * self.scale
        return (y if self.bias is None else y + self.bias).to(x.dtype)
