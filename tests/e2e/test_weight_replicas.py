"""Weight updates across the replicas of a real server."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from stagegraph.client import Client
from tests.support.api_client import stage_status, wait_until
from tests.support.models.qwen_reference import lora, perturbed_weights, with_weights
from tests.support.servers.ray_serve import serving
from tests.support.trainer_client import FIELDS, KEY, reference_latents


@pytest.mark.long
def test_two_replicas_change_together_and_a_new_one_catches_up(qwen, tmp_path):
    (tmp_path / "two.yaml").write_text("stages: {dit: {num_replicas: 2}}")
    whole, adapter = perturbed_weights(qwen.transformer, 1), lora(qwen.transformer, 2)
    versions = [qwen, with_weights(qwen, whole), with_weights(qwen, whole, (adapter, 1))]
    exact = [torch.stack([reference_latents(pipeline, seed) for seed in range(6)]) for pipeline in versions]
    arguments = f"model={qwen.folder}", f"config={tmp_path}/two.yaml", "num_gpus=0", f"admin_key={KEY}"
    with serving(*arguments) as server, Client(server.url, admin_key=KEY) as trainer, ThreadPoolExecutor(6) as pool:
        api, seen = trainer.http, []

        def ask(index):
            rollouts = trainer.rollouts("a cat", n=2, seed=index % 5, **FIELDS)
            assert_close(rollouts.latents_clean, exact[rollouts.weights_version][index % 5 :][:2], atol=1e-4, rtol=0)
            seen.append(rollouts.weights_version)

        asked = pool.map(ask, range(50))
        for count, tensors in ((3, whole), (20, adapter)):
            wait_until(lambda count=count: len(seen) >= count)
            trainer.update_weights(tensors)
        list(asked)
        assert set(seen) == {0, 1, 2}

        first = {replica["pid"] for replica in stage_status(api)["dit"]["replicas"]}
        for pid in first:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: {replica["pid"] for replica in stage_status(api)["dit"]["replicas"]} - first, 180)
        seen.clear()
        list(pool.map(ask, range(6)))
        assert (len(first), seen) == (2, [2] * 6)
        assert KEY not in server.log.read_text()
