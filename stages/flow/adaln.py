"""A diffusion transformer's block with adaptive layer norm (adaLN-Zero), before and after its attention.

Each matmul's input is quantised by the kernel that makes it, and its output is scaled by the kernel that reads it.
"""

import importlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from stages.execution.quantize import QuantizedLinear, Scaled
from stages.execution.runtime import Runtime
from stages.flow import fused_ops
from stages.flow.blocks import linear_gelu
from stages.flow.fused_ops import Modulation, Residual

Loras = Sequence[tuple[Tensor, Tensor] | None]  # for each layer: (rank, inputs) and (rank, outputs), if it has any
NO_LORAS = (None,) * 4


class AdaLnBlocks:
    """Runs blocks on tokens that are packed in one contiguous (tokens, width) matrix.

    A block is its four linear `layers`: the fused QKV, the attention's output, and the two of a tanh GELU MLP. Its
    `modulation` is (rows, 6, width): the shift, scale and gate for the attention, and then for the MLP. `rows` has
    each token's row in it.
    """

    def __init__(self, runtime: Runtime, eps: float) -> None:
        self.dtype, self.eps = runtime.dtype, eps
        self.ops: Any = importlib.import_module("stages.flow.fused_kernels") if runtime.optimized else fused_ops

    def before_attention(
        self, x: Tensor, rows: Tensor, modulation: Tensor, layers: Sequence[nn.Module], loras: Loras = NO_LORAS
    ) -> Scaled:
        """Returns the fused QKV, for `ops.norm_rope`."""
        by = Modulation(rows, modulation[:, 0], modulation[:, 1], self.eps)
        return self._linear(self.ops.modulate(x, by, fp8=_takes_fp8(layers[0], loras[0])), layers[0], loras[0])

    def after_attention(
        self,
        x: Tensor,
        rows: Tensor,
        attn_out: Tensor,
        modulation: Tensor,
        layers: Sequence[nn.Module],
        loras: Loras = NO_LORAS,
    ) -> Tensor:
        gate, shift, scale, mlp_gate = modulation.unbind(1)[2:]
        fp8 = list(map(_takes_fp8, layers, loras))
        y = self._linear(self.ops.activate(Scaled(attn_out), fp8=fp8[1]), layers[1], loras[1])
        x, y = self.ops.add_modulate(y, Residual(x, rows, gate), Modulation(rows, shift, scale, self.eps), fp8=fp8[2])
        if isinstance(layers[2], nn.Linear) and loras[2] is None:
            y = self.ops.activate(Scaled(linear_gelu(y.values, layers[2])), fp8=fp8[3])
        else:
            y = self.ops.activate(self._linear(y, layers[2], loras[2]), gelu=True, fp8=fp8[3])
        x = self.ops.add(self._linear(y, layers[3], loras[3]), Residual(x, rows, mlp_gate))
        return x

    def _linear(self, x: Scaled, layer: nn.Module, lora: tuple[Tensor, Tensor] | None) -> Scaled:
        if lora is None:
            return layer.matmul(x, self.dtype) if isinstance(layer, QuantizedLinear) else Scaled(layer(x.values))
        y = self.ops.activate(self._linear(self.ops.activate(x, fp8=_takes_fp8(layer, None)), layer, None))
        return Scaled(y.values.addmm_(x.values @ lora[0].T, lora[1]))


def _takes_fp8(layer: nn.Module, lora: tuple[Tensor, Tensor] | None) -> bool:
    """A LoRA reads the input before it is quantised."""
    return lora is None and isinstance(layer, QuantizedLinear) and layer.quantize_inputs
