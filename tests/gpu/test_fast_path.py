"""The GPU path against the plain one. Skipped where there is no GPU."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from stages.ar.cache import AttentionShape, KVCache
from stages.ar.engine import project_decode
from stages.ar.layers import add_and_norm
from stages.ar.sampling import gumbel, random_keys, sample
from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.core.commands import Sleep, Wake
from stages.core.step_loop import load_stage
from stages.execution.quantize import QuantizedLinear
from stages.execution.runtime import Runtime
from stages.families import open_model
from stages.messages import Weights
from stages.models.glm_image.flow import ar2diffusion
from stages.weights.store import Manifest, WeightStore
from tests.support.api_client import pixel_distance
from tests.support.models import tiny_lm
from tests.support.models.glm_accuracy import worst_ratio
from tests.support.models.glm_stages import GlmStages, request, run_together
from tests.support.models.qwen_reference import lora, perturbed_weights, seeded
from tests.support.models.qwen_stages import denoiser, message
from tests.support.models.tiny_glm import photo

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    "shape", [AttentionShape(1, 32, 2, 128, 64), AttentionShape(1, 6, 2, 24, 12), AttentionShape(1, 4, 4, 32, 32)]
)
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


def test_chained_rows_see_each_other():
    shape = AttentionShape(1, 32, 2, 128, 64)
    plain, fast = (KVCache(shape, 200, Runtime(StageOptions(Checkpoint(""), gpu=gpu))) for gpu in (False, True))
    plain.entries.copy_(fast.entries.normal_())
    plain.rotary.copy_(fast.rotary.uniform_(-1, 1))
    qkv, starts, slots = torch.randn(8, 36 * 128).bfloat16(), torch.full((8,), 2), torch.arange(5, 13)
    ours = fast.decode(0, qkv.cuda(), starts.cuda(), slots.cuda(), multi_token=True)
    torch.testing.assert_close(ours.cpu().float(), plain.decode(0, qkv.float(), starts, slots), atol=0.04, rtol=0.02)


def norm_layers(width):
    """Returns two RMSNorm layers on the CPU, and the same on the GPU."""
    weights = torch.rand(2, width).add(0.5).bfloat16()
    return (
        tuple(SimpleNamespace(weight=weight, variance_epsilon=1e-6) for weight in both)
        for both in (weights.float(), weights.cuda())
    )


@pytest.mark.parametrize("multi_token", [False, True])
@pytest.mark.parametrize("longest", [16, None])
def test_attention_adds_partial_sums_and_applies_qk_norm(longest, multi_token):
    torch.manual_seed(0)
    shape, runtimes = (
        AttentionShape(1, 16, 8, 128, 128),
        (Runtime(StageOptions(Checkpoint(""), gpu=gpu)) for gpu in (False, True)),
    )
    plain, fast = (KVCache(shape, 300, runtime, longest=longest) for runtime in runtimes)
    plain.entries.copy_(fast.entries.normal_())
    plain.rotary.copy_(fast.rotary.uniform_(-1, 1))
    parts, (plain_norms, norms) = torch.randn(3, 16, 32 * 128), norm_layers(128)
    starts = torch.full((16,), 2) if multi_token else 2 + 16 * torch.arange(16)
    slots = starts + torch.arange(16)
    ours = fast.decode(0, parts.cuda(), starts.cuda(), slots.cuda(), multi_token, norms)
    exact = plain.decode(0, parts.sum(0), starts, slots, multi_token, plain_norms)
    torch.testing.assert_close(ours.cpu().float(), exact, atol=0.04, rtol=0.02)
    torch.testing.assert_close(fast.entries.cpu().float(), plain.entries, atol=0.01, rtol=0.01)


def test_the_residual_norm_adds_partial_sums():
    residual, parts, (plain_norms, norms) = torch.randn(5, 1000).bfloat16(), torch.randn(3, 5, 1000), norm_layers(1000)
    ours = torch.stack(add_and_norm(residual.cuda(), parts.cuda(), *norms))
    exact = torch.stack(add_and_norm(residual.float(), parts.sum(0), *plain_norms))
    torch.testing.assert_close(ours.cpu().float(), exact, atol=0.005, rtol=0.005)


@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [
        (152064, torch.bfloat16),
        (49152, torch.float32),
        (16384, torch.bfloat16),
        (3072, torch.float32),
        (30, torch.bfloat16),
    ],
)
def test_sampling_picks_the_tokens_that_the_cpu_does(vocabulary, dtype):
    torch.manual_seed(0)
    settings = torch.cartesian_prod(*map(torch.tensor, ([0, 0.5, 1.5], [0, 0.3, 0.75, 1], [1.0, 5, 25, vocabulary])))
    keys, salts = (torch.tensor(random_keys(1, count)) for count in (len(settings), vocabulary))
    noise, logits = gumbel(keys, salts + 1), (2 * torch.randn(len(settings), vocabulary) - 3).to(dtype)
    torch.testing.assert_close(gumbel(keys.cuda(), salts.cuda() + 1).cpu(), noise)
    logits[::3, 5:20] = -torch.inf
    inputs = logits, 10 * noise, *settings.split(1, dim=1)  # strong noise, so that the cutoffs decide
    assert torch.equal(sample(*(each.cuda() for each in inputs)).cpu(), sample(*inputs))


@pytest.mark.parametrize("kind", [None, "fp8", "int8"])
@pytest.mark.parametrize(("n", "k"), [(27392, 4096), (6144, 1024), (194, 72)])
def test_a_gated_matmul(n, k, kind):
    layer = torch.nn.Linear(k, n, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    layer = QuantizedLinear(layer, kind, torch.device("cuda"), quantize_inputs=False) if kind else layer
    weight = layer.weight.double() * (layer.scale[:, None] if kind else 1)
    for rows in (1, 40):
        x = torch.randn(rows, k, device="cuda").bfloat16()
        gate, up = (x.double() @ weight.T + layer.bias).chunk(2, 1)
        ours = project_decode(x, layer, gate="silu").double()
        torch.testing.assert_close(ours, gate * gate.sigmoid() * up, atol=0.005, rtol=0.005)


@pytest.mark.parametrize("rows", [1, 32])
def test_a_matmul_that_starts_early_waits_for_its_input(rows):
    """In a CUDA graph, the second matmul starts while the first still runs, and the last replay's values are stale."""
    first, second = (
        torch.nn.Linear(*size, device="cuda", dtype=torch.bfloat16) for size in ((32768, 2048), (2048, 64))
    )
    x, graph = torch.zeros(rows, 32768, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    project_decode(project_decode(x, first), second)
    with torch.cuda.graph(graph):
        between = project_decode(x, first)
        result = project_decode(between, second)
    for _ in range(10):
        x.normal_()
        graph.replay()
        assert torch.equal(result, project_decode(between, second))


def test_every_fp8_value_is_read_exactly():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num().cuda()
    weight = values.expand(64, -1).contiguous().to(torch.float8_e4m3fn)
    layer = SimpleNamespace(weight=weight, scale=values.new_ones(64), bias=None)
    for size in (2.0**-16, 1, 2.0**60):
        ours = project_decode(torch.eye(256, device="cuda").bfloat16() * size, layer)
        assert torch.equal(ours[:, 0].float(), values * size), size


@pytest.mark.parametrize("kind", [None, "fp8", "int8"])
@pytest.mark.parametrize(("n", "k"), [(4608, 4096), (4096, 13696), (97, 80)])
def test_products(n, k, kind):
    layer = torch.nn.Linear(k, n).cuda().bfloat16().requires_grad_(False)
    weight = layer.weight.double()
    if kind:
        layer = QuantizedLinear(layer, kind, torch.device("cuda"), quantize_inputs=False)
        weight = layer.weight.double() * layer.scale[:, None]
    for rows in (1, 5, 40):
        x = torch.randn(rows, k, device="cuda").bfloat16()
        exact = x.double() @ weight.T + layer.bias
        torch.testing.assert_close(project_decode(x, layer).double(), exact, atol=0.005, rtol=0.005)
        parts = project_decode(x, layer, partial=True).view(-1, rows, n)
        torch.testing.assert_close(parts.double().sum(0), exact, atol=0.005, rtol=0.005)


def test_fp8_products_are_those_that_the_cpu_imitates():
    layer, x = (
        QuantizedLinear(torch.nn.Linear(256, 64), "fp8", torch.device("cpu"), quantize_inputs=True),
        torch.randn(37, 256),
    )
    exact = layer(x.bfloat16().float())
    assert (layer.cuda()(x.cuda().bfloat16()).cpu() - exact).norm() < 0.012 * exact.norm()  # a third of fp8's own error


@pytest.mark.parametrize("offload", ["enable_cpu_offload", "enable_layerwise_offload"])
def test_offload_changes_nothing(checkpoint, offload):
    torch.compiler.reset()
    plain, offloaded = (GlmStages(checkpoint, gpu=True, **{offload: on}) for on in (False, True))
    for seed in range(3):
        message = request(seed=seed, sources=(np.asarray(photo(64, 64)),))
        assert pixel_distance(plain.generate(message), offloaded.generate(message)) <= 1


def test_tuned_path_is_as_accurate_as_eager(checkpoint):
    assert worst_ratio(open_model(str(checkpoint)), 256, 4) <= 3  # a tiny model's errors scatter more


def test_edits_at_new_sizes_need_no_recompile_and_match_the_cpu(checkpoint):
    model = open_model(str(checkpoint))
    torch.compiler.reset()
    ar, dit = (load_stage(spec, StageOptions(model.checkpoint, gpu=True)) for spec in model.stages[:2])
    plain = load_stage(model.stages[1], StageOptions(model.checkpoint))
    ar.runtime.may_compile = dit.runtime.may_compile = True
    plain.noise = lambda seed, shape: dit.noise(seed, shape).cpu()
    with torch.compiler.set_stance("fail_on_recompile"):
        for size, prompt, sources in [((32, 32), "a", 0), ((416, 96), '"ab" "c"', 2), ((640, 704), '"abcdefg"', 1)]:
            pixels = tuple(np.asarray(photo(96, 64 + 32 * i)) for i in range(sources))
            edit = request(prompt, *size, sources=pixels)
            message = ar2diffusion(ar.run_alone(edit)[0], edit)
            ours, exact = (stage.run_alone(message)[0].values for stage in (dit, plain))
            assert np.linalg.norm(ours - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.parametrize("options", [{}, {"quantization": "int8", "enable_cpu_offload": True}], ids=str)
def test_a_text_model_scores_as_on_the_cpu(tmp_path, options):
    torch.compiler.reset()
    folder, message = tiny_lm.save_lm(tmp_path, "qwen3"), tiny_lm.request("What is the capital of France?", 1)
    plain, fast = tiny_lm.first_stage(folder), tiny_lm.first_stage(folder, gpu=True, **options)
    for stage in (plain, fast):
        stage.run_alone(message)
        stage.rest()
    exact = plain.engine.logits[0]
    assert (fast.engine.logits[0].cpu() - exact).norm() < 0.08 * exact.norm()


@pytest.mark.parametrize("options", [{}, {"quantization": "fp8"}, {"enable_layerwise_offload": True}], ids=str)
def test_qwen_image_takes_updates_and_sleeps_with_no_recompile(qwen, tmp_path, options):
    torch.compiler.reset()
    options = {"store": str(tmp_path), "deterministic": False, **options}  # so that requests share steps
    fast, plain = (denoiser(qwen.folder, gpu=gpu, **options) for gpu in (True, False))
    fast.runtime.may_compile = True
    times = plain.dit.time_embeddings
    # Rounded as diffusers rounds them on a GPU.
    plain.dit.time_embeddings = lambda fractions: times((fractions * 1000).bfloat16() / 1000)
    store, tensors = WeightStore(tmp_path), perturbed_weights(qwen.transformer, 1) | lora(qwen.transformer, 2, rank=11)
    save_file(tensors, tmp_path / "update")
    entries = store.take_in(tmp_path / "update", fast.updater.names, "")
    adapter = {name: entries.pop(name) for name in list(entries) if ":" in name}
    updated = Weights(1, store.write(Manifest(weights=entries, lora=adapter)).name)
    results = []
    with torch.compiler.set_stance("fail_on_recompile"):
        for weights in (Weights(), updated, updated):
            asked = [message(seed, 96, 32, lengths=(9, 30)) for seed in (0, 1)] + [message(2, 320, 416, lengths=(5,))]
            noise = [torch.randn(count, 64, generator=seeded(0)).numpy() for count in (12, 12, 520)]
            asked = [
                replace(each, request=replace(each.request, weights=weights), latents=start)
                for each, start in zip(asked, noise, strict=True)
            ]
            for job, each in zip(run_together(fast, asked, random.Random(0)), asked, strict=True):
                exact = plain.run_alone(each)[0].values
                limit = 0.07 if "quantization" in options else 0.02
                assert np.linalg.norm(job.outputs[0].values - exact) < limit * np.linalg.norm(exact)
            results.append(job.outputs[0].values)
            fast.handle_command(Sleep())
            assert not any(weight.untyped_storage().nbytes() for weight in fast.dit.model.parameters())
            fast.handle_command(Wake())
    assert np.linalg.norm(results[0] - results[1]) > 0.1 * np.linalg.norm(results[0])
    assert np.array_equal(results[1], results[2])
