"""Programmatic dependent launch (PDL), with which a kernel starts before the one ahead of it has finished.

Each kernel calls `wait` before it writes anything, or reads what another kernel of the forward pass wrote. Until then
it may read weights, and the slots and RoPE tables, which are written before the forward pass begins. Its first
operation is a plain PyTorch one, which waits for those writes. GPUs older than Hopper run the kernels one by one.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def options(device: torch.device) -> dict[str, bool]:
    """Returns the keyword arguments for launching a kernel that has a `PDL` parameter."""
    supported = torch.cuda.get_device_capability(device) >= (9, 0)
    return {"PDL": supported, "launch_pdl": supported}


@triton.jit
def launch_next(PDL: tl.constexpr) -> None:
    """Lets the next kernel start, once every program of this one has got here."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    """Waits until the previous kernel has finished, and its writes are visible."""
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(pointers: tl.tensor, size: tl.tensor) -> None:
    """Starts to read `size` bytes at each pointer into the L2 cache. Both must be multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r", [pointers.to(tl.int64), size], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def prefetch_lines(pointers: tl.tensor) -> None:
    """Starts to read the cache line at each pointer into the L2 cache."""
    tl.inline_asm_elementwise(
        "{ prefetch.global.L2 [$1]; mov.b32 $0, 0; }", "=r,l", [pointers.to(tl.int64)], tl.int32, is_pure=False, pack=1
    )
