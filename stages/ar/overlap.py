"""Lets a Triton kernel start while the one before it still runs, on Hopper and later cards.

A decoding pass is some 400 short kernels. Overlapped, a product is already reading its weights while
the small kernel before it works, so the memory bus never idles.
"""

import functools

import torch
import triton
import triton.language as tl


@functools.cache
def launch() -> dict[str, bool]:
    """Keyword arguments for a kernel that calls `take_over`."""
    able = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0) and not torch.version.hip
    return {"OVERLAP": able, "launch_pdl": True} if able else {"OVERLAP": False}


@triton.jit
def take_over(OVERLAP: tl.constexpr) -> None:
    """Waits for all earlier kernels. Before this, a program may read weights and nothing else."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
