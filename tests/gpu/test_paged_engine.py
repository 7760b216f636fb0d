"""The paged KV cache on a GPU. Skipped where there is no GPU."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stages.ar.cache import AttentionShape, KVCache, PagedKVCache
from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.execution.runtime import Runtime
from stages.text_messages import Penalties
from tests.support.models.paged import Logits, check_hits_change_nothing, engine_of, generate, job_of
from tests.support.models.tiny_lm import first_stage, request, save_lm, tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return save_lm(tmp_path_factory.mktemp("lm"), "qwen3")


@pytest.fixture(scope="module")
def stage(lm):
    return first_stage(lm, gpu=True, max_num_seqs=1)


@pytest.mark.parametrize("multi_token", [False, True])
def test_attention_over_scattered_pages_has_the_bits_of_a_contiguous_range(multi_token):
    shape, runtime = AttentionShape(1, 4, 2, 32, 32), Runtime(StageOptions(Checkpoint(""), gpu=True))
    plain, paged = (kind(shape, 2400, runtime) for kind in (KVCache, PagedKVCache))
    start = paged.allocate(2400)
    paged.map(start, (1 + np.random.default_rng(0).permutation(paged.pages)).tolist())
    places = paged.locate(slice(start, start + 2400))
    paged.entries[:, :, places] = plain.entries.normal_()[:, :, start:]
    paged.rotary[places] = plain.rotary.uniform_(-1, 1)[start:]
    starts, slots = torch.tensor(
        [[2] * 4, [2303, 2304, 2305, 2306]] if multi_token else [[2, 9, 80, 200], [2, 73, 150, 2401]]
    ).cuda()
    norm = SimpleNamespace(weight=torch.rand(32, device="cuda").add(0.5).bfloat16(), variance_epsilon=1e-6)
    qkv = torch.randn(4, 8 * 32, device="cuda")
    assert torch.equal(*(cache.decode(0, qkv, starts, slots, multi_token, (norm, norm)) for cache in (plain, paged)))
    assert torch.equal(paged.entries[:, :, places], plain.entries[:, :, start:])


def test_a_prompt_in_chunks_scores_as_on_the_cpu(lm, stage):
    prompt = np.random.default_rng(0).integers(2, 300, 1200)
    engines = [engine_of(each, 2048) for each in (first_stage(lm), stage)]
    jobs = [job_of(prompt, 1, processors=[Logits()]) for _ in engines]
    for engine, job in zip(engines, jobs, strict=True):
        generate(engine, [job])
    exact, fast = (job.processors[0][0] for job in jobs)
    assert (fast - exact).norm() < 0.08 * exact.norm()
    # The last layer's keys and values show a wrong mask in any chunk.
    exact, fast = (engine.cache.entries[-1, :, 32:1231].float().cpu() for engine in engines)
    assert (fast - exact).norm() < 0.05 * exact.norm()


def test_a_cache_hit_changes_no_bit_of_the_logits(stage):
    check_hits_change_nothing(lambda capacity: engine_of(stage, capacity), longest=1300, jobs=40)


def test_a_processor_that_changes_nothing_gets_the_tokens_of_a_burst(stage):
    engine = engine_of(stage, 2048)
    plain, hooked = (job_of([5, 6, 7], 40, temperature=1.0, processors=each) for each in ((), [Logits()]))
    assert generate(engine, [plain]) == generate(engine, [hooked])


def test_penalties_grammars_and_logprobs_give_the_same_in_a_burst_as_step_by_step(stage, monkeypatch):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "maxItems": 5}
    fields = {"penalties": Penalties(repetition=1.3, frequency=0.5), "logit_bias": {70: 2.0}, "logprobs": 2}
    messages = [
        dataclasses.replace(request("hi", 60, temperature=1), json_schema=each, **fields) for each in (None, schema)
    ]

    def answers(limit):
        monkeypatch.setattr("stages.models.causal_lm.stage.GPU_TOKENS_PER_DELTA", limit)
        runs = [stage.run_alone(message) for message in messages]
        return [
            (tokens(run), [each for delta in run for each in delta.logprobs], "".join(delta.text for delta in run))
            for run in runs
        ]

    assert (burst := answers(16)) == answers(1)
    assert 3 <= len(json.loads(burst[1][2])) <= 5
