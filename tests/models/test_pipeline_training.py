"""Rollouts and weight updates on flow-matching pipelines, against a recomputation with the stock denoiser."""

import numpy as np
import pytest
import torch

from stagegraph.client import ServerError
from stagegraph.verl import diffusion_outputs
from tests.support.pipelines.pipeline_parity import QUICK, distance, pixels, post, stock_pixels
from tests.support.pipelines.pipeline_rollouts import (
    FLOW_GRPO,
    PROMPTS,
    SCALE,
    VELOCITIES,
    flux_velocity,
    perturb,
    roll_out,
    served_for_training,
    worst_error,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=VELOCITIES)
def api(request, tmp_path_factory):
    with served_for_training(request.param, tmp_path_factory.mktemp("model")) as api:
        yield api


def test_log_probabilities_match_a_recomputation_before_and_after_an_update(api):
    before = roll_out(api, **FLOW_GRPO)
    assert worst_error(api, before) < 1e-4
    assert len(diffusion_outputs(before)) == 4

    perturb(api.stock.transformer)
    assert worst_error(api, before) > 1e-3
    api.client.sleep()
    api.client.update_weights(api.stock.transformer.state_dict())
    api.client.wake()
    after = roll_out(api, **FLOW_GRPO)
    assert (after.weights_version, worst_error(api, after) < 1e-4) == (1, True)
    assert distance(pixels(post(api)), stock_pixels(api.stock, **QUICK)) == 0


def test_a_dpo_row_is_the_stock_image_of_its_seed_and_prompts(api):
    cfg = {"true_cfg_scale": 2.0} if api.velocity is flux_velocity else {}
    rollouts = roll_out(api, negative_prompt=["blur", "noise"], **cfg)
    fields = {"size": "32x32", "num_inference_steps": 4, "guidance_scale": SCALE, "negative_prompt": "noise", **cfg}
    expected = stock_pixels(api.stock, prompt=PROMPTS[1], seed=8, **fields)
    assert distance(np.asarray(rollouts.image[1].permute(1, 2, 0), int), expected) == 0
    torch.testing.assert_close(rollouts.sigmas, api.stock.scheduler.sigmas.expand(2, -1))
    assert "ignored_fields" not in rollouts.metadata
    assert len(rollouts.negative_prompt_embeds) == len(rollouts.latents_clean) == 2


def test_what_a_pipeline_cannot_take_is_refused(api):
    for name, value in {"latents": torch.zeros(2, 4, 4), "image": "AAAA", "negative_prompt_ids": [1, 2]}.items():
        with pytest.raises(ServerError, match=name.removesuffix("_ids")) as error:
            roll_out(api, **{name: value})
        assert error.value.status == 400
