import dataclasses
import random

import cache_dit
import numpy as np
import pytest

from tests.support.api_client import pixel_distance
from tests.support.models import tiny_glm
from tests.support.models.glm_stages import GlmStages, cache_options, request, run_together

pytestmark = pytest.mark.slow

SOMETIMES = {"residual_diff_threshold": 0.5, "max_warmup_steps": 2}


def finish(chain, message):
    return run_together(chain.dit, [chain.prior(message)], random.Random(0))[0]


@pytest.mark.parametrize(
    "config",
    [
        {"residual_diff_threshold": 0.9},
        SOMETIMES,
        SOMETIMES | {"Bn_compute_blocks": 1, "max_cached_steps": 5},
        SOMETIMES | {"enable_taylorseer": True, "taylorseer_order": 2},
        {"scm_steps_mask_policy": "fast", "scm_steps_policy": "static"},
        {"scm_steps_mask_policy": "medium", "residual_diff_threshold": 0.5},
    ],
    ids=str,
)
def test_same_picture_as_cache_dit_on_diffusers(checkpoint, config):
    chain, theirs = GlmStages(checkpoint, **cache_options(**config)), tiny_glm.Reference(checkpoint)
    settings = {"Fn_compute_blocks": 1, "max_warmup_steps": 4, "residual_diff_threshold": 0.24}
    settings |= {"max_continuous_cached_steps": 3, "enable_separate_cfg": True, **config}
    seer = settings.pop("enable_taylorseer", None) and cache_dit.TaylorSeerCalibratorConfig(
        taylorseer_order=settings.pop("taylorseer_order")
    )
    if policy := settings.pop("scm_steps_mask_policy", None):
        settings["steps_computation_mask"] = cache_dit.steps_mask(mask_policy=policy, total_steps=20)
        settings["steps_computation_policy"] = settings.pop("scm_steps_policy", "dynamic")
    cache_dit.enable_cache(theirs.pipeline, cache_config=cache_dit.DBCacheConfig(**settings), calibrator_config=seer)
    try:
        picture = theirs.generate('a "sign"', 96, 64, seed=1, steps=20, guidance=2.5)
    finally:
        cache_dit.disable_cache(theirs.pipeline)
    message = request('a "sign"', 96, 64, steps=20, guidance=2.5)
    assert pixel_distance(chain.generate(message), picture) <= 1
    assert pixel_distance(chain.generate(dataclasses.replace(message, lossless=True)), picture) > 1


def test_batching_and_cancellation_change_nothing(checkpoint):
    chain, rng = GlmStages(checkpoint, **cache_options(**SOMETIMES, enable_taylorseer=True)), random.Random(0)
    source = (np.asarray(tiny_glm.photo(64, 64)),)
    requests = [
        request('"a"', 64, 64, steps=50),
        request('"a"', 64, 64, steps=50, seed=2),
        request("b", 128, 96, steps=24, guidance=1.0),
        request("c", 96, 64, steps=31, sources=source),
    ]
    alone = [finish(chain, message) for message in requests]
    assert all(0 < len(steps) < job.total for job in alone for steps in job.skipped)
    assert any(job.skipped[0] != job.skipped[-1] for job in alone), "some step must skip just one branch"
    cancelled = chain.dit.open(chain.prior(requests[0]))
    chain.dit.start(cancelled)
    for _ in range(9):
        chain.dit.step([cancelled])
    chain.dit.release(cancelled)
    for solo, job in zip(alone, run_together(chain.dit, list(map(chain.prior, requests)), rng), strict=True):
        assert job.skipped == solo.skipped
        assert np.array_equal(job.outputs[-1].values, solo.outputs[-1].values)


@pytest.mark.parametrize("more", [{}, {"scm_steps_mask_policy": "ultra", "scm_steps_policy": "static"}], ids=str)
def test_limits_hold_on_both_branches(checkpoint, more):
    config = cache_options(residual_diff_threshold=0.9, max_continuous_cached_steps=1, max_cached_steps=6, **more)
    skipped = finish(GlmStages(checkpoint, **config), request(steps=30)).skipped
    assert [len(steps) for steps in skipped] == [6, 6]
    assert all(np.diff(steps).min() == 2 for steps in skipped)


def test_threshold_0_and_lossless_are_no_cache(checkpoint):
    plain = GlmStages(checkpoint).generate(request(steps=20))
    static = {"scm_steps_mask_policy": "fast", "scm_steps_policy": "static"}
    assert (
        pixel_distance(
            GlmStages(checkpoint, **cache_options(residual_diff_threshold=0, **static)).generate(request(steps=20)),
            plain,
        )
        == 0
    )
    assert (
        pixel_distance(
            GlmStages(checkpoint, **cache_options(**static)).generate(request(steps=20, lossless=True)), plain
        )
        == 0
    )


def test_a_mask_suits_every_number_of_steps(checkpoint):
    chain = GlmStages(checkpoint, **cache_options(scm_steps_mask_policy="fast", scm_steps_policy="static"))
    counts = {steps: len(finish(chain, request(steps=steps)).skipped[0]) for steps in (*range(1, 10), 50)}
    assert (counts[1], counts[4], counts[8], counts[50]) == (0, 1, 3, 30)


def test_with_no_first_blocks_a_skipped_step_runs_none(monkeypatch):
    static = {"scm_steps_mask_policy": "fast", "scm_steps_policy": "static", "enable_taylorseer": True}
    chain, ran = GlmStages(None, **cache_options(Fn_compute_blocks=0, **static)), []
    monkeypatch.setattr(chain.dit.runtime.weights, "load_block", ran.append)
    asked = [request("a red star", 128, 128, steps=50, lossless=on) for on in (False, True)]
    ours, exact = (finish(chain, each).outputs[-1].values for each in asked)
    assert ran == [*range(6)] * (20 + 50)
    assert np.linalg.norm(ours - exact) < 0.05 * np.linalg.norm(exact)


def test_a_forced_refresh_computes_the_warm_up_again(checkpoint):
    config = cache_options(residual_diff_threshold=1, max_continuous_cached_steps=-1, force_refresh_step_hint=8)
    assert finish(GlmStages(checkpoint, **config), request(steps=14)).skipped[0] == [4, 5, 6, 7, 12, 13]
