"""Several ranks for one request, over gloo."""

import asyncio
import multiprocessing
import os
import socket

import numpy as np
import pytest
import torch
import torch.distributed as dist

from stages.contract import StageOptions
from stages.core.commands import Sleep
from stages.core.step_loop import StepLoop, load_stage
from stages.execution.ranks import Leader, follow
from stages.families import open_model
from tests.support.api_client import pixel_distance
from tests.support.models.glm_stages import GlmStages, cache_options, request
from tests.support.models.qwen_stages import denoiser, message
from tests.support.models.tiny_glm import photo

pytestmark = pytest.mark.slow

CACHE = cache_options(residual_diff_threshold=0.5, max_warmup_steps=2, enable_taylorseer=True)
# With their text, these have 5, 31 and 25, 60 and 5, and 17 tokens; the model has 2 heads.
REQUESTS = [
    request("a", 32, 32, lossless=True),
    request('"abcdef"', 96, 64, steps=12),
    request('"' + "x" * 55 + '"', 32, 32, steps=12),
    request("b", 64, 64, guidance=1.0, steps=12),
    request('"c"', 64, 96, sources=(np.asarray(photo(96, 64)),), lossless=True),
]
MESHES = {2: [(2, 1), (1, 2)], 4: [(2, 2), (1, 4)]}


def qwen_latents(qwen, **ranks):
    stage, source = denoiser(qwen, **ranks, **CACHE), np.ones((3, 1, 64), np.float32)
    messages = [message(0, 16, 16, lengths=(2, 50), steps=12), message(1, 80, 48, lengths=(6,), sources=[source])]
    return [stage.run_alone(each)[0].values for each in messages]


def draw_all(folder, qwen, rank, count, store, results):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]  # loopback
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count)
    for teams, degree in MESHES[count]:
        chain = GlmStages(folder, cfg_parallel_size=teams, ulysses_degree=degree, **CACHE)
        drawn = [chain.generate(each).copy() for each in REQUESTS]
        latents = qwen_latents(qwen, cfg_parallel_size=teams, ulysses_degree=degree)
        if rank == 0:
            results.put((drawn, latents))


@pytest.mark.parametrize("count", MESHES)
def test_ranks_give_the_single_rank_image(checkpoint, qwen, tmp_path, count):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "stages.models.glm_image.ar", "stages.models.glm_image.dit", "stages.flow.step_cache"]
    )
    results, alone = context.Queue(), GlmStages(checkpoint, **CACHE)
    ranks = [
        context.Process(target=draw_all, args=(checkpoint, qwen.folder, rank, count, tmp_path / "store", results))
        for rank in range(count)
    ]
    try:
        for process in ranks:
            process.start()
        expected = list(map(alone.generate, REQUESTS))
        for _ in MESHES[count]:
            drawn, latents = results.get(timeout=180)
            assert max(map(pixel_distance, drawn, expected)) <= 1
            torch.testing.assert_close(latents, qwen_latents(qwen.folder), atol=1e-4, rtol=0)
    finally:
        for process in ranks:
            process.kill()


def test_work_wakes_every_rank_of_a_sleeping_stage(qwen, monkeypatch):
    """An ingress that has restarted does not know of the sleep, and sends no Wake."""
    model, calls = open_model(str(qwen.folder)), []
    spec, options = model.stages[1], StageOptions(model.checkpoint)
    monkeypatch.setattr("stages.execution.ranks._join", lambda *_: (None, []))
    monkeypatch.setattr(dist, "broadcast_object_list", lambda box, *_: calls.extend(box))
    loop = StepLoop(lambda: Leader(spec, options, ("", 0), 0))

    async def sleep_and_draw():
        await loop.command(Sleep())
        return [item async for item in loop.submit(message(0))]

    asyncio.run(sleep_and_draw())
    loop.close()

    follower = load_stage(spec, options)
    monkeypatch.setattr("stages.execution.ranks.load_stage", lambda *_: follower)
    monkeypatch.setattr(dist, "broadcast_object_list", lambda box, *_: box.insert(0, calls.pop(0)))
    with pytest.raises(IndexError, match="pop from empty list"):
        follow(spec, options, 1, ("", 0))
    assert [stage.runtime.weights.asleep for stage in (loop.stage.stage, follower)] == [False, False]
