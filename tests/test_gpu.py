"""The GPU path against the plain one. Skipped where there is no GPU."""

import dataclasses

import numpy as np
import pytest
import torch

from benchmarks.accuracy import worst_ratio
from stages.ar.cache import KVCache, Shape
from stages.batching import load_stage
from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.families import open_model
from stages.glm_image.flow import ar2diffusion
from stages.messages import ImageRequest, Sampling
from stages.runtime import Runtime
from stages.sizes import Size
from tests.tiny import photo

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("shape", [Shape(1, 32, 2, 128, 64), Shape(1, 6, 2, 24, 12), Shape(1, 4, 4, 32, 32)])
def test_decode_attention(shape):
    torch.manual_seed(0)
    plain, fast = (KVCache(shape, 5000, Runtime(StageOptions(Checkpoint(""), gpu=gpu))) for gpu in (False, True))
    plain.entries.copy_(fast.entries.normal_())
    plain.rotary.copy_(fast.rotary.uniform_(-1, 1))
    qkv = torch.randn(4, (shape.heads + 2 * shape.kv_heads) * shape.head_dim).bfloat16()
    starts, slots = torch.tensor([[2, 10, 100, 2000], [2, 74, 1125, 4999]])
    ours = fast.decode(0, qkv.cuda(), starts.cuda(), slots.cuda())
    torch.testing.assert_close(ours.cpu().float(), plain.decode(0, qkv.float(), starts, slots), atol=0.02, rtol=0.01)
    torch.testing.assert_close(fast.entries.cpu().float(), plain.entries, atol=0.01, rtol=0.01)


@pytest.mark.parametrize(("n", "k"), [(4608, 4096), (4096, 13696), (97, 80)])
def test_matvec(n, k):
    from stages.ar.kernels import matvec

    x, weight, bias = (torch.randn(size, device="cuda").bfloat16() for size in ((1, k), (n, k), (n,)))
    exact = x.double() @ weight.double().T
    torch.testing.assert_close(matvec(x, weight, None).double(), exact, atol=0.01, rtol=0.005)
    torch.testing.assert_close(matvec(x, weight, bias).double(), exact + bias, atol=0.01, rtol=0.005)


def test_tuned_path_is_as_accurate_as_eager(checkpoint):
    assert worst_ratio(open_model(str(checkpoint)), 256, 4) <= 3  # a tiny model's errors scatter more


def test_edits_at_new_sizes_need_no_recompile_and_match_the_cpu(checkpoint):
    model = open_model(str(checkpoint))
    torch.compiler.reset()
    ar, dit = (load_stage(spec, StageOptions(model.checkpoint, gpu=True)) for spec in model.stages[:2])
    plain = load_stage(model.stages[1], StageOptions(model.checkpoint))
    plain.noise = lambda seed, shape: dit.noise(seed, shape).cpu()
    base = ImageRequest("", model.images.sizes.frame(Size(32, 32)), 3, 1.5, 0, Sampling(0.9, 0.75))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size, prompt, sources in [((32, 32), "a", 0), ((416, 96), '"ab" "c"', 2), ((640, 704), '"abcdefg"', 1)]:
            pixels = tuple(np.asarray(photo(96, 64 + 32 * i)) for i in range(sources))
            request = dataclasses.replace(
                base, prompt=prompt, frame=model.images.sizes.frame(Size(*size)), sources=pixels
            )
            message = ar2diffusion(ar.run_alone(request)[0], request)
            ours, exact = (stage.run_alone(message)[0].values for stage in (dit, plain))
            assert np.linalg.norm(ours - exact) < 0.05 * np.linalg.norm(exact)
