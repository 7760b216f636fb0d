"""Linear layers with 8-bit weights, and one scale for each output row."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stages.execution.upload import move_tensor

FORMATS = {"fp8": (torch.float8_e4m3fn, 448.0), "int8": (torch.int8, 127.0)}  # type, largest value


def quantize_rowwise(rows: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """Returns the rows in 8 bits, and the float32 scales, (rows, 1), that dequantise them."""
    dtype, largest = FORMATS[kind]
    scale = rows.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / largest
    scaled = (rows * scale.reciprocal()).clamp(-largest, largest)
    return (scaled if dtype.is_floating_point else scaled.round()).to(dtype), scale


class Scaled(NamedTuple):
    """Activations that stand for `values * token_scale * column_scale + bias`. The next kernel applies those."""

    values: Tensor  # (tokens, width)
    token_scale: Tensor | None = None  # (tokens, 1)
    column_scale: Tensor | None = None
    bias: Tensor | None = None

    def dense(self) -> Tensor:
        y = self.values if self.token_scale is None else self.values * self.token_scale
        y = y if self.column_scale is None else y * self.column_scale
        return (y if self.bias is None else y + self.bias).to(self.values.dtype)


class QuantizedLinear(nn.Module):
    """Weight-only by default. With `quantize_inputs`, fp8 also quantises activations (W8A8), for faster matmuls."""

    def __init__(
        self, layer: nn.Linear, kind: str, device: torch.device, *, quantize_inputs: bool, resident: bool = False
    ) -> None:
        """The weight is quantised on `device`. It stays there if `resident`, and otherwise goes back."""
        super().__init__()
        self.out_features, self.in_features = layer.weight.shape
        weight, scale = quantize_rowwise(move_tensor(layer.weight, device), kind)
        home = device if resident else layer.weight.device
        self.weight, self.scale = (nn.Buffer(each.to(home)) for each in (weight, scale[:, 0].clone()))
        self.bias, self.one = layer.bias, nn.Buffer(self.scale.new_ones(()))
        self.quantize_inputs = (
            quantize_inputs and kind == "fp8" and self.in_features % 16 == self.out_features % 16 == 0
        )

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        scaled = Scaled(*quantize_rowwise(rows, "fp8")) if self.quantize_inputs else Scaled(rows)
        return self.matmul(scaled, x.dtype).dense().view(*x.shape[:-1], self.out_features)

    def matmul(self, x: Scaled, dtype: torch.dtype) -> Scaled:
        """With `quantize_inputs`, `x` is in fp8. Each token has its own scale, so its rounding depends on no other."""
        if not self.quantize_inputs:
            y = F.linear(x.values, self.weight.to(dtype))
        elif x.values.is_cuda:
            y = torch._scaled_mm(x.values, self.weight.T, self.one, self.one, None, None, dtype, True)
        else:
            y = F.linear(x.values.float(), self.weight.float()).to(dtype)
        return Scaled(y, x.token_scale, self.scale, self.bias)
