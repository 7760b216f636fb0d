"""The choice of an attention backend. Skipped where there is no GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from stages.execution.sdpa import one_off_attention, repeated_attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def inputs(kv_heads=4, width=64, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(2, 333, n, width, device="cuda", dtype=dtype).transpose(1, 2) for n in (4, kv_heads, kv_heads)]


@pytest.mark.parametrize("case", ["plain", "causal GQA", "boolean mask", "additive mask", "wide", "float32"])
def test_each_choice_gives_the_bits_of_its_backend(case):
    qkv = inputs(2 if "GQA" in case else 4, 512 if case == "wide" else 64, getattr(torch, case, torch.bfloat16))
    more = {
        "causal GQA": {"is_causal": True, "enable_gqa": True, "scale": 0.2},
        "boolean mask": {"attn_mask": torch.ones(333, 333, device="cuda", dtype=torch.bool).tril(5)},
        "additive mask": {"attn_mask": torch.randn(2, 1, 333, 333, device="cuda").bfloat16()},
    }.get(case, {})
    for choice, order in (one_off_attention, NOT_CUDNN), (repeated_attention, [SDPBackend.CUDNN_ATTENTION, *NOT_CUDNN]):
        with sdpa_kernel(order, set_priority=True):
            expected = F.scaled_dot_product_attention(*qkv, **more)
        with choice(qkv[0]):
            assert torch.equal(F.scaled_dot_product_attention(*qkv, **more), expected)


def test_a_choice_does_not_reach_other_threads():
    qkv = inputs()
    with repeated_attention(qkv[0]):
        cudnn = F.scaled_dot_product_attention(*qkv)
    default = F.scaled_dot_product_attention(*qkv)
    for choice in one_off_attention, repeated_attention:
        with choice(qkv[0]), ThreadPoolExecutor() as pool:
            assert torch.equal(pool.submit(F.scaled_dot_product_attention, *qkv).result(), default)
            assert torch.equal(F.scaled_dot_product_attention(*qkv), cudnn) == (choice is repeated_attention)


@pytest.mark.parametrize("width", [64, 512])
def test_a_compiled_function_runs_under_a_choice(width):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v) + 1

    qkv = inputs(width=width)
    with one_off_attention(qkv[0]):
        torch.testing.assert_close(torch.compile(attend, fullgraph=True, backend="aot_eager")(*qkv), attend(*qkv))
