"""Finds a denoiser's transformer blocks."""

import inspect

from torch import nn

from stages.models.generic import facts
from stages.models.generic.loading import source


def block_lists(denoiser: nn.Module) -> list[nn.ModuleList]:
    """Those that the image tokens go through, in order. A UNet has none."""
    lists = (each for name, each in denoiser.named_children() if facts.BLOCK_LISTS.fullmatch(name))
    return [each for each in lists if isinstance(each, nn.ModuleList) and len(each)]


def skippable_blocks(denoiser: nn.Module) -> int:
    """How many blocks it has, or 0 unless each returns new values of its own arguments, as a step cache needs."""
    blocks = [block for each in block_lists(denoiser) for block in each]
    for forward in {type(block).forward for block in blocks}:
        returns, parameters = source.returned_names(forward), inspect.signature(forward).parameters
        if not returns or not all(name in parameters for names in returns.values() for name in names):
            return 0
    return len(blocks)
