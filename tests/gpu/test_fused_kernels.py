"""The denoisers' Triton kernels against plain torch in float32. Skipped where there is no GPU."""

import importlib

import pytest
import torch

from stages.execution.quantize import Scaled
from stages.flow import fused_ops
from stages.flow.fused_ops import Modulation, QkNorm, Residual

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

TOKENS = 37


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    return importlib.import_module("stages.flow.fused_kernels")


def normal(*shape):
    return torch.randn(shape, device="cuda").bfloat16()


def projection(width, *, pending):
    scales = normal(TOKENS, 1).float().exp(), normal(width).float().exp(), normal(width)
    return Scaled(normal(TOKENS, width) + 0.5, *(scales if pending else ()))


def widened(fields):
    return type(fields)(*(each.float() if getattr(each, "dtype", None) == torch.bfloat16 else each for each in fields))


def assert_near(ours, exact):
    """Each token is within the rounding of its type."""
    limit = 0.005
    if isinstance(ours, Scaled):
        limit = limit if ours.token_scale is None else 0.04
        ours, exact = ours._replace(values=ours.values.float()).dense(), exact.values
    assert ((ours - exact).flatten(1).norm(dim=1) < limit * exact.flatten(1).norm(dim=1)).all()


@pytest.mark.parametrize(("width", "fp8"), [(48, False), (3072, True), (4096, False), (12288, True)])
def test_norms_and_activations(kernels, width, fp8):
    y, x, table = projection(width, pending=fp8), normal(TOKENS, width) + 2, normal(3, 2, width)
    rows = torch.randint(2, (TOKENS,), device="cuda")
    residual, by = Residual(x, rows, table[0]), Modulation(rows, table[1], table[2], 0.1)
    for gelu in False, True:
        assert_near(kernels.activate(y, gelu=gelu, fp8=fp8), fused_ops.activate(widened(y), gelu=gelu))
    assert_near(kernels.modulate(x, by, fp8=fp8), fused_ops.modulate(x.float(), widened(by), fp8=False))
    exact = fused_ops.add_modulate(widened(y), widened(residual), widened(by), fp8=False)
    assert_near(kernels.add(y, residual), exact[0])
    for pair in zip(kernels.add_modulate(y, residual, by, fp8=fp8), exact, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("pending", [False, True])
@pytest.mark.parametrize(("heads", "width", "interleaved"), [(32, 128, False), (24, 128, True), (3, 16, False)])
def test_norm_rope(kernels, heads, width, interleaved, pending):
    qkv, rotary = projection(3 * heads * width, pending=pending), normal(TOKENS, 2, width).float()
    norm = QkNorm(0.1, False, normal(width), normal(width)) if interleaved else QkNorm(0.1, centred=True)
    order = torch.randperm(TOKENS, device="cuda") if interleaved else slice(None)
    into = ([normal(TOKENS, heads, width) for _ in range(3)], order) if interleaved else None
    ours = kernels.norm_rope(qkv, rotary, norm, interleaved=interleaved, into=into)
    exact = fused_ops.norm_rope(widened(qkv), rotary, widened(norm), interleaved=interleaved)
    for mine, theirs in zip(ours, exact, strict=True):
        assert_near(mine[order], theirs)
