"""On a GPU, with the default options, a request gets the same bits in any batch. Skipped where there is no GPU."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stages.ar.cache import AttentionShape, KVCache
from stages.ar.engine import project_decode
from stages.ar.sampling import gumbel, random_keys, sample
from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.core.step_loop import load_stage
from stages.execution.quantize import QuantizedLinear
from stages.execution.runtime import Runtime
from stages.families import open_model
from stages.messages import Sampling
from stages.models.qwen3_tts.chunks import Chunk
from tests.support.models.glm_stages import request, run_together

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def stage_of(model, index, **options):
    torch.compiler.reset()
    return load_stage(model.stages[index], StageOptions(model.checkpoint, gpu=True, **options))


@pytest.mark.parametrize("kind", [None, "fp8", "int8"])
@pytest.mark.parametrize(("n", "k"), [(4608, 4096), (27392, 4096), (4096, 13696), (1024, 3072), (97, 80)])
def test_a_matmul_gives_a_row_the_same_bits_in_any_batch(n, k, kind):
    layer = torch.nn.Linear(k, n, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    layer = QuantizedLinear(layer, kind, torch.device("cuda"), quantize_inputs=False) if kind else layer
    x = torch.randn(130, k, device="cuda").bfloat16()
    alone = torch.cat([project_decode(row, layer) for row in x.split(1)])
    for rows in (2, 16, 24, 32, 64, 130):
        assert torch.equal(project_decode(x[-rows:], layer), alone[-rows:]), rows
    for fused in [{"partial": True}] + [{"gate": "silu"}] * (n % 2 == 0):
        alone = torch.cat([project_decode(row, layer, **fused) for row in x.split(1)], -2)
        for rows in (2, 16, 24, 64, 130):
            assert torch.equal(project_decode(x[:rows], layer, **fused), alone[..., :rows, :]), (rows, fused)


@pytest.mark.parametrize("shape", [AttentionShape(1, 32, 2, 128, 64), AttentionShape(1, 16, 8, 128, 128)])
def test_attention_gives_a_row_the_same_bits_alone_and_among_the_next_tokens(shape):
    cache = KVCache(shape, 2400, Runtime(StageOptions(Checkpoint(""), gpu=True)))
    cache.rotary.uniform_(-1, 1)
    norm = SimpleNamespace(weight=torch.rand(128, device="cuda").add(0.5).bfloat16(), variance_epsilon=1e-6)
    qkv = torch.randn(2, 64, (shape.heads + 2 * shape.kv_heads) * 128, device="cuda")
    for first in (40, 2300):
        before, slots = cache.entries.normal_().clone(), torch.arange(first, first + 64, device="cuda")
        starts, rows = torch.full_like(slots, 2), [slice(row, row + 1) for row in range(64)]
        alone = [cache.decode(0, qkv[:, row].contiguous(), starts[row], slots[row], norms=(norm, norm)) for row in rows]
        cache.entries.copy_(before)
        assert torch.equal(cache.decode(0, qkv, starts, slots, True, (norm, norm)), torch.cat(alone))


@pytest.mark.parametrize("vocabulary", [2048, 16384, 151_665])
def test_sampling_at_the_edge_of_top_p_does_not_depend_on_the_batch(vocabulary):
    """Each row's `top_p` is a sum of its own probabilities, and its noise favours the token that this sum decides."""
    torch.manual_seed(0)
    logits = torch.randn(64, vocabulary, device="cuda")
    ranked, edge = logits.sort(descending=True), vocabulary // 3
    top_p = ranked.values.double().softmax(-1)[:, :edge].sum(-1, keepdim=True).float()
    noise = gumbel(*(torch.tensor(random_keys(1, count), device="cuda") for count in (64, vocabulary)))
    noise.scatter_(1, ranked.indices[:, edge, None], 100.0)
    inputs = logits, noise, torch.ones_like(top_p), top_p, torch.full_like(top_p, vocabulary)
    alone = torch.cat([sample(*row) for row in zip(*(each.split(1) for each in inputs), strict=True)])
    assert 0 < (alone == ranked.indices[:, edge]).sum() < 64
    for rows in (2, 8, 64):
        assert torch.equal(sample(*(each[:rows] for each in inputs)), alone[:rows]), rows


def test_prior_tokens_are_the_same_alone_together_and_with_speculation():
    model = open_model("zai-org/GLM-Image", dummy=True)
    messages = [request("a " * seed + "cat", 64, 64, seed=seed, sampling=Sampling(0.9, 0.75)) for seed in range(5)]
    stage = stage_of(model, 0, speculative_tokens=3)
    speculated = [stage.run_alone(message)[0].generated for message in messages]
    stage.engine.window = 1
    alone = [stage.run_alone(message)[0].generated for message in messages]
    together = [job.outputs[0].generated for job in run_together(stage, messages, random.Random(0))]
    assert len({tokens.tobytes() for tokens in alone}) == len(messages)
    assert np.array_equal(together, alone)
    assert np.array_equal(speculated, alone)


def test_a_chunk_of_speech_has_the_same_samples_in_any_batch():
    stage = stage_of(open_model("Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice", dummy=True), 1)
    rng = np.random.default_rng(0)
    chunks = [Chunk(rng.integers(0, 2048, (frames, 16), np.int16), 3) for frames in (3, 15, 100) * 6]
    for job, chunk in zip(run_together(stage, chunks, random.Random(0)), chunks, strict=True):
        assert job.outputs[0].wave.std() > 0
        assert np.array_equal(job.outputs[0].wave, stage.run_alone(chunk)[0].wave)
