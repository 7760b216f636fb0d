"""A denoiser's attention, by one of three backends.

`sdpa` is torch's. `bf16` and `fp8` are the two modes of `attention_kernel.py`, for Hopper. `fp8` runs both matmuls in
8 bits, as SageAttention2 does, and a CPU imitates its rounding.
"""

import importlib
import logging
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from stages.contract import StageOptions
from stages.errors import BadSetup
from stages.execution.quantize import quantize_rowwise
from stages.execution.sdpa import repeated_attention

Backend = Literal["sdpa", "bf16", "fp8"]

TILE = 128  # keys
SAMPLE = 32  # keys, evenly spaced
HEAD_DIMS = (32, 64, 128)
MAX_ERROR = {"bf16": 0.01, "fp8": 0.1}  # in the check at start; the usual errors are 0.002 and 0.04
log = logging.getLogger(__name__)


def choose_backend(options: StageOptions, head_dim: int) -> Backend:
    """Raises if `attention_quantization` is `fp8`, and this stage cannot run that."""
    wanted = options.attention_quantization
    if not options.gpu:
        return "fp8" if wanted == "fp8" else "sdpa"  # the imitation is slow, so `auto` leaves it off
    if torch.cuda.get_device_capability() != (9, 0):
        obstacle = f"needs a Hopper GPU (H100, H200), and this one is {torch.cuda.get_device_name()}"
    elif head_dim not in HEAD_DIMS:
        obstacle = f"needs attention heads of 32, 64 or 128 channels, and this model's have {head_dim}"
    elif wanted == "none" and options.enforce_eager:
        return "sdpa"
    else:
        backend: Backend = "bf16" if wanted == "none" else "fp8"
        if not (fault := kernel_fault(backend, head_dim, "cuda")):
            return backend
        log.warning("The attention kernel %s, so torch's attention is used", fault)
        obstacle = f"needs a kernel that {fault}"
    if wanted == "fp8":
        raise BadSetup(f"attention_quantization: fp8 {obstacle}; use auto or none")
    return "sdpa"


def kernel_fault(backend: Backend, head_dim: int, device: str) -> str | None:
    """Checks the kernel against float32. It uses Triton's experimental Gluon dialect, which changes with torch."""
    q, k, v = torch.randn(3, 3 * TILE + 5, 16, head_dim, generator=torch.Generator().manual_seed(0)).bfloat16()
    attend("sdpa", q.float(), k.float(), v.float(), [exact := torch.empty(q.shape)])
    try:
        attend(backend, q.to(device), k.to(device), v.to(device), [found := torch.empty_like(q, device=device)])
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"does not run with torch {torch.__version__} ({type(error).__name__})"
    right = (found.cpu() - exact).norm() <= MAX_ERROR[backend] * exact.norm()
    return None if right else f"gives wrong results with torch {torch.__version__}"


def attend(backend: Backend, q: Tensor, k: Tensor, v: Tensor, into: Sequence[Tensor]) -> None:
    """All are (tokens, heads, head_dim). `into` is one tensor, or two that take the first tokens and the rest."""
    if backend == "sdpa":
        q, k, v = (each[None].transpose(1, 2) for each in (q, k, v))
        with repeated_attention(q):
            attn_out = F.scaled_dot_product_attention(q, k, v)
        split_into(attn_out[0].transpose(0, 1), into)
    elif q.is_cuda:
        importlib.import_module("stages.flow.attention_kernel").attend(q, k, v, into, fp8=backend == "fp8")
    else:
        split_into(imitate_fp8(q, k, v), into)


def split_into(values: Tensor, into: Sequence[Tensor]) -> None:
    for part, target in zip(values.split([len(each) for each in into]), into, strict=True):
        target.copy_(part)


def imitate_fp8(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Q and K are in int8, which is as fast as fp8 and rounds the scores less. The softmax's weights and V are in fp8.

    Each query has its own scale, and so has each tile of keys and of values, in each head. Trained keys share large
    offsets in a few channels, which would use up the range of int8. The softmax ignores a vector that is subtracted
    from all keys, so the mean of a sample of them is subtracted first.
    """
    heads = []
    k = k - k[torch.arange(SAMPLE) * len(k) // SAMPLE].float().mean(0)
    for own_q, own_k, own_v in zip(q.unbind(1), k.unbind(1), v.unbind(1), strict=True):
        scores = _rounded(own_q, "int8", 1) @ _rounded(own_k, "int8", TILE).T * q.shape[2] ** -0.5
        weights = 256 * (scores - scores.amax(1, keepdim=True)).exp()
        summed = weights.to(torch.float8_e4m3fn).float() @ _rounded(own_v, "fp8", TILE)
        heads.append(summed / weights.sum(1, keepdim=True))
    return torch.stack(heads, 1).to(q.dtype)


def _rounded(x: Tensor, kind: str, tile: int) -> Tensor:
    values, scale = quantize_rowwise(F.pad(x.float(), (0, 0, 0, -len(x) % tile)).reshape(-1, tile * x.shape[1]), kind)
    return (values.float() * scale).view(-1, x.shape[1])[: len(x)]
