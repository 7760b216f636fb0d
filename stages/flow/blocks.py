"""What a family says of its transformer blocks, so that the shared code can skip them or split their tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stages.flow.mesh import Mesh


@dataclass(frozen=True, kw_only=True)
class Lane:
    """One guidance branch's tokens, its text and then its patches, as far as this rank holds them."""

    branch: int
    texts: int
    patches: int
    mesh: Mesh

    @property
    def mine(self) -> slice:
        share = self.mesh.share(self.texts + self.patches)
        return slice(share.start, share.stop)

    @property
    def text(self) -> int:
        """How many of this rank's tokens are text. `texts` and `patches` count those of all ranks."""
        return min(max(self.texts - self.mine.start, 0), self.mine.stop - self.mine.start)


# Each lane's states (tokens, width), those lanes, and the blocks to run. Either list may be empty.
RunBlocks = Callable[[Sequence[Tensor], Sequence[Any], range], list[Tensor]]


@torch.library.custom_op("stagegraph::linear_gelu", mutates_args=())
def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)


@_linear_gelu.register_fake
def _shape_of_linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def linear_gelu(x: Tensor, layer: nn.Module) -> Tensor:
    """A layer and the tanh GELU. cuBLAS does both in one kernel, which the compiler would take apart."""
    if x.is_cuda and isinstance(layer, nn.Linear):
        return _linear_gelu(x, layer.weight, layer.bias)
    return nn.functional.gelu(layer(x), approximate="tanh")
