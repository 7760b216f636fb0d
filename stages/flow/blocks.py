"""How a family exposes its transformer blocks, so that step caching and sequence parallelism work on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stages.flow.mesh import Mesh


@dataclass(frozen=True, kw_only=True)
class Lane:
    """The token sequence of one CFG branch: `texts` text tokens, then `patches` image tokens.

    With sequence parallelism, each rank holds one contiguous shard of it.
    """

    branch: int
    texts: int
    patches: int
    mesh: Mesh

    @property
    def mine(self) -> slice:
        """This rank's shard of the sequence."""
        share = self.mesh.share(self.texts + self.patches)
        return slice(share.start, share.stop)

    @property
    def text(self) -> int:
        """How many of this rank's tokens are text. `texts` and `patches` count those of all ranks."""
        return min(max(self.texts - self.mine.start, 0), self.mine.stop - self.mine.start)


# Takes each lane's hidden states (tokens, width), the lanes, and a range of blocks, and returns the new states. The
# lists or the range may be empty.
RunBlocks = Callable[[Sequence[Tensor], Sequence[Any], range], list[Tensor]]


@torch.library.custom_op("stagegraph::linear_gelu", mutates_args=())
def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)


@_linear_gelu.register_fake
def _shape_of_linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def linear_gelu(x: Tensor, layer: nn.Module) -> Tensor:
    """A linear layer and tanh GELU. The custom op keeps cuBLAS's fused kernel, which the compiler would split."""
    if x.is_cuda and isinstance(layer, nn.Linear):
        return _linear_gelu(x, layer.weight, layer.bias)
    return nn.functional.gelu(layer(x), approximate="tanh")
