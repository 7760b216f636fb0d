"""Copies weights from host memory to a GPU on several threads."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

THREADS = 8
CHUNK_BYTES = 8 * 2**20


def move_module(module: nn.Module, device: torch.device) -> None:
    """As `module.to(device)`."""
    if device.type == "cuda":
        tensors = [each for each in itertools.chain(module.parameters(), module.buffers()) if each.is_cpu]
        tensors = [each for each in tensors if each.is_contiguous()]
        moved = [torch.empty_like(each, device=device) for each in tensors]
        copy_to_gpu(zip(tensors, moved, strict=True))
        for tensor, values in zip(tensors, moved, strict=True):
            tensor.data = values
    module.to(device)


def move_to_host(module: nn.Module) -> None:
    """The libraries load a checkpoint that bitsandbytes has quantised straight to the GPU. Its scales stay there."""
    for tensor in itertools.chain(module.parameters(), module.buffers()):
        if tensor.is_cuda:
            tensor.data = tensor.data.cpu()
        if getattr(tensor, "CB", None) is not None:  # an 8-bit layer computes with this second reference
            vars(tensor)["CB"] = tensor


def move_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """As `tensor.to(device)`."""
    if not (device.type == "cuda" and tensor.is_cpu and tensor.is_contiguous()):
        return tensor.to(device)
    copy_to_gpu([(tensor, moved := torch.empty_like(tensor, device=device))])
    return moved


def copy_to_gpu(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Copies each contiguous host tensor to the GPU tensor beside it, of the same shape and dtype.

    Weights are memory-mapped, so this is where their files are read. A plain copy would do that on one thread, and
    could not overlap it with the transfer.
    """
    chunks = [chunk for pair in pairs if pair[0].numel() for chunk in zip(*map(_chunks, pair), strict=True)]
    left = iter(chunks)
    with ThreadPoolExecutor(THREADS, "upload", torch.cuda.set_stream, (torch.cuda.current_stream(),)) as pool:
        for copying in [pool.submit(_copy_chunks, left) for _ in range(min(THREADS, len(chunks)))]:
            copying.result()


def _chunks(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.detach().view(-1).view(torch.uint8).split(CHUNK_BYTES)


def _copy_chunks(chunks: Iterator[Sequence[Tensor]]) -> None:
    """The threads share `chunks`. NumPy fills the pinned buffer, since torch would start more threads for that."""
    staging = torch.empty(CHUNK_BYTES, dtype=torch.uint8, pin_memory=True)
    for source, target in chunks:
        filled = staging[: len(source)]
        np.copyto(filled.numpy(), source.numpy())
        target.copy_(filled)
