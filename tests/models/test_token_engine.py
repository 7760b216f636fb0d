"""The built-in token engine."""

import random

import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from stages.ar.engine import SHORT_PROMPT
from stages.ar.sampling import gumbel, random_keys, sample
from stages.errors import BadRequest
from stages.messages import Sampling
from tests.support.models.glm_stages import GlmStages, request, run_together


@pytest.mark.parametrize(("temperature", "top_p", "top_k"), [(1, 1, 30), (0.6, 0.75, 30), (1.5, 0.9, 6), (1, 0.01, 30)])
def test_samples_follow_transformers_distribution(temperature, top_p, top_k):
    logits, draws = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)) * 2, 40_000
    scores = logits
    for warper in (TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0]
    noise = gumbel(torch.tensor(random_keys(1, draws)), torch.tensor(random_keys(2, 30)))
    settings = torch.tensor([[temperature, top_p, top_k]], dtype=torch.float32).expand(draws, 3).split(1, dim=1)
    seen = sample(logits.expand(draws, -1), noise, *settings).bincount(minlength=30) / draws
    assert (seen - expected).abs().max() < 0.01
    assert seen[expected == 0].sum() == 0


@pytest.mark.parametrize("guesses", [1, 7])
def test_speculation_gives_the_same_tokens_alone_and_batched(checkpoint, guesses):
    plain, fast = GlmStages(checkpoint).ar, GlmStages(checkpoint, speculative_tokens=guesses).ar
    messages = [request("x" * seed, 32 * seed, 64, seed=seed, sampling=Sampling(seed - 1, 0.9)) for seed in (1, 2, 3)]
    expected = [plain.run_alone(message)[0].generated for message in messages]
    assert all(
        np.array_equal(fast.run_alone(each)[0].generated, ids) for each, ids in zip(messages, expected, strict=True)
    )
    assert fast.engine.passes < plain.engine.passes
    for job, ids in zip(run_together(fast, messages, random.Random(0)), expected, strict=True):
        assert np.array_equal(job.outputs[0].generated, ids)


@pytest.mark.parametrize("characters", [1, 300])
def test_a_prompt_prefilled_in_padded_chunks_is_cached_as_in_one_pass(checkpoint, characters):
    stage, cached = GlmStages(checkpoint).ar, []
    for stage.engine.padded in (False, True):
        entries, job = stage.engine.cache.entries, stage.open(request("x" * characters))
        with torch.inference_mode():
            entries.zero_()
            stage.start(job)
        assert characters < len(job.prompt) <= SHORT_PROMPT
        cached.append(entries[:, :, job.start : job.start + job.length].clone())
        stage.release(job)
    torch.testing.assert_close(*cached, atol=1e-4, rtol=1e-4)


def test_the_cache_is_shared_out_and_taken_back(checkpoint):
    stage = GlmStages(checkpoint, kv_cache_tokens=700).ar
    first, second, third = (stage.open(request()) for _ in range(3))
    stage.start(first)
    stage.start(second)
    assert not stage.has_room(third)
    stage.release(first)
    assert stage.has_room(third)
    with pytest.raises(BadRequest, match="kv_cache_tokens"):
        stage.open(request(width=1024, height=1024))


class Recorder:
    def __init__(self, change=lambda logits: logits):
        self.change, self.best, self.accepted = change, [], []

    def __call__(self, logits):
        self.best.append(int(logits.argmax()))
        return self.change(logits)

    def accept(self, token):
        self.accepted.append(token)


def test_logits_processors_act_in_order_on_their_own_job_and_fail_it_alone(checkpoint):
    stage = GlmStages(checkpoint).ar
    sampled, greedy = (request("x", 64, 64, sampling=Sampling(temperature)) for temperature in (1.0, 0.0))
    expected = stage.run_alone(sampled)[0].generated.tolist()
    jobs = broken, plain, watched, steered = [stage.open(each) for each in (sampled, sampled, sampled, greedy)]
    broken.processors, watched.processors = [Recorder(lambda _: 1 / 0)], [Recorder()]
    steered.processors = before, after = Recorder(torch.neg), Recorder()
    for job in jobs:
        stage.start(job)
    stage.engine.decode(jobs, 3)
    assert plain.done == watched.done == 3  # a processor ends no job's burst
    while running := [job for job in jobs if job.done < job.total]:
        stage.engine.decode(running)
    assert isinstance(broken.failure, ZeroDivisionError)
    assert broken.done == broken.total
    assert stage.engine.generated(plain).tolist() == stage.engine.generated(watched).tolist() == expected
    assert watched.processors[0].accepted == expected
    assert stage.engine.generated(steered).tolist() == before.accepted == after.best != before.best
