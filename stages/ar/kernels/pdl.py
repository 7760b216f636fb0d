"""Programmatic dependent launch (PDL), with which a kernel starts before the one ahead of it has finished.

Each kernel calls `wait` before it writes anything, or reads what another kernel of the forward pass wrote. Until then
it may read weights, slots, RoPE tables and earlier passes' keys and values. All of those are written before the pass
begins, with a plain PyTorch operation that waits for them. GPUs older than Hopper run the kernels one by one.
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
def wait_for(value: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    """Waits, and returns this int32. The compiler cannot move a load that depends on the result ahead of the wait."""
    if PDL:
        value = tl.inline_asm_elementwise(
            "griddepcontrol.wait; mov.b32 $0, $1;", "=r,r", [value], tl.int32, is_pure=False, pack=1
        )
    return value


@triton.jit
def prefetch_lines(pointers: tl.tensor) -> None:
    """Starts to read the cache line at each pointer into the L2 cache."""
    tl.inline_asm_elementwise(
        "{ prefetch.global.L2 [$1]; mov.b32 $0, 0; }", "=r,l", [pointers.to(tl.int64)], tl.int32, is_pure=False, pack=1
    )
