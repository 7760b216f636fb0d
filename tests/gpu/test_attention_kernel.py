"""The attention kernel against float32, and in 8 bits against the CPU's imitation. Skipped with no Hopper GPU."""

import pytest
import torch
import torch.nn.functional as F

from stages.flow import attention

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


@pytest.mark.parametrize("backend", ["bf16", "fp8"])
def test_the_kernel_passes_the_check_at_start(backend):
    assert attention.kernel_fault(backend, 128, "cuda") is None


@pytest.mark.parametrize("backend", ["bf16", "fp8"])
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "width"),
    [(4117, 4117, 24, 128), (1, 1, 1, 128), (900, 128, 40, 128), (130, 700, 3, 64), (259, 259, 4, 32)],
)
def test_attention(queries, keys, heads, width, backend):
    torch.manual_seed(0)
    q = 2 * torch.randn(queries, heads, width, device="cuda").bfloat16()
    k, v = torch.randn(keys, 2, heads, width, device="cuda").bfloat16().unbind(1)
    v *= torch.linspace(1, 8, keys, device="cuda")[:, None, None]  # so that the tiles' scales differ
    k *= torch.linspace(1.5, 0.5, keys, device="cuda")[:, None, None]
    k[..., 5] += 60
    whole, split = torch.full_like(q, torch.nan), q.new_full((queries + 1, heads, width), torch.nan)
    parts = split[: queries // 3], split[queries // 3 + 1 :]
    attention.attend(backend, q, k, v, [whole])
    attention.attend(backend, q, k, v, parts)
    assert torch.equal(torch.cat(parts), whole)
    assert split[queries // 3].isnan().all()

    [exact] = F.scaled_dot_product_attention(*(each.float().transpose(0, 1)[None] for each in (q, k, v)))
    exact, rival = exact.transpose(0, 1), attention.imitate_fp8(q, k, v)
    if backend == "bf16":
        attention.attend("sdpa", q, k, v, [rival])
    error, rivals_error = ((each - exact).norm() / exact.norm() for each in (whole, rival))
    limit = 0.06 if backend == "fp8" else 0.003
    assert error <= min(limit, 1.2 * rivals_error)
    assert ((whole - exact).norm(dim=2) < 4 * limit * exact.norm(dim=2)).all()
