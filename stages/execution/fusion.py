"""Fuses linear layers that share an input into one matmul."""

import torch
from torch import nn


def fuse(*layers: nn.Linear) -> nn.Linear:
    """Returns one layer whose output concatenates theirs. They keep their names, and become views of its weights."""
    widths = [layer.out_features for layer in layers]
    fused = nn.Linear(layers[0].in_features, sum(widths), bias=layers[0].bias is not None, device="meta")
    for name, _ in fused.named_parameters():
        joined = torch.cat([getattr(layer, name) for layer in layers])
        setattr(fused, name, nn.Parameter(joined, requires_grad=False))
        for layer, view in zip(layers, joined.split(widths), strict=True):
            getattr(layer, name).data = view
    vars(fused)["parts"] = layers
    return fused


def replace_layer(parent: nn.Module, name: str, layer: nn.Module) -> None:
    """If the old layer was fused, this also drops the views of its weights, which would keep them alive."""
    for part in getattr(parent.get_submodule(name), "parts", ()):
        part.weight = None
    parent.set_submodule(name, layer)
