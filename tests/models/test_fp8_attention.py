"""`attention_quantization` on the CPU, which imitates the kernel's rounding, and on GPUs that cannot run it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.errors import BadSetup
from stages.flow import attention
from stages.flow.attention import choose_backend, imitate_fp8
from tests.support.models.glm_stages import GlmStages, request


def test_the_error_is_that_of_8_bits_at_any_scale_and_offset():
    q, k, v = torch.randn(3, 300, 2, 64, generator=torch.Generator().manual_seed(0))
    sizes = torch.tensor([1e-4, 1e4])[:, None]  # by head
    q, k, v = 3 * q * sizes, (k + 50 * torch.eye(64)[5]) / sizes, v * sizes
    exact = F.scaled_dot_product_attention(*(each.transpose(0, 1) for each in (q, k, v))).transpose(0, 1)
    errors = (imitate_fp8(q, k, v) - exact).norm(dim=(0, 2)) / exact.norm(dim=(0, 2))
    assert 0.02 < errors.min() <= errors.max() < 0.05


def test_an_image_changes_slightly_under_fp8_and_auto_is_exact():
    message = request("a red star in the centre", 256, 256, steps=4)
    exact, ours = (GlmStages(None, attention_quantization=kind).generate(message) for kind in ("auto", "fp8"))
    assert 0 < np.abs(np.asarray(exact, int) - np.asarray(ours)).mean() < 1


@pytest.mark.parametrize(
    ("capability", "head_dim", "refusal"),
    [((9, 0), 128, None), ((8, 9), 128, "Hopper GPU.*L40S"), ((10, 0), 128, "Hopper"), ((9, 0), 80, "have 80")],
)
def test_fp8_is_refused_where_auto_turns_it_off(monkeypatch, capability, head_dim, refusal):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA L40S")

    monkeypatch.setattr(attention, "kernel_fault", lambda *_: None)

    def choose(kind, **more):
        return choose_backend(StageOptions(Checkpoint(""), gpu=True, attention_quantization=kind, **more), head_dim)

    assert choose("none", enforce_eager=True) == "sdpa"
    if refusal is None:
        assert [choose(kind) for kind in ("none", "auto", "fp8")] == ["bf16", "fp8", "fp8"]
    else:
        assert choose("none") == choose("auto") == "sdpa"
        with pytest.raises(BadSetup, match=f"attention_quantization: .*{refusal}"):
            choose("fp8")


@pytest.mark.parametrize(
    ("kernel", "words"),
    [(imitate_fp8, None), (lambda q, k, v: q * torch.nan, "gives wrong results"), (None, "does not run")],
)
def test_a_kernel_that_fails_its_check_is_not_used(monkeypatch, caplog, kernel, words):
    check = attention.kernel_fault
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(attention, "kernel_fault", lambda backend, head_dim, _: check(backend, head_dim, "cpu"))
    monkeypatch.setattr(attention, "imitate_fp8", kernel)
    options = StageOptions(Checkpoint(""), gpu=True, attention_quantization="auto")
    assert choose_backend(options, 32) == ("sdpa" if words else "fp8")
    assert words in caplog.text if words else not caplog.text
