"""Several ranks for one request, over gloo."""

import asyncio
import multiprocessing
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from stages.contract import StageOptions
from stages.core.step_loop import StepLoop, load_stage
from stages.execution.ranks import Leader, follow
from stages.families import open_model
from stages.weights.commands import Sleep
from tests.support.api_client import GENERATIONS, QUICK, distance, draw, edit, pictures, saved, stages, until
from tests.support.models.glm_stages import Chain, cached, request
from tests.support.models.qwen_stages import denoiser, message
from tests.support.models.tiny_glm import photo
from tests.support.servers.ray_serve import serving

CACHE = cached(residual_diff_threshold=0.5, max_warmup_steps=2, enable_taylorseer=True)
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
        chain = Chain(folder, cfg_parallel_size=teams, ulysses_degree=degree, **CACHE)
        drawn = [chain.draw(each).copy() for each in REQUESTS]
        latents = qwen_latents(qwen, cfg_parallel_size=teams, ulysses_degree=degree)
        if rank == 0:
            results.put((drawn, latents))


@pytest.mark.parametrize("count", MESHES)
def test_ranks_draw_the_single_rank_picture(checkpoint, qwen, tmp_path, count):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "stages.models.glm_image.ar", "stages.models.glm_image.dit", "stages.flow.step_cache"]
    )
    results, alone = context.Queue(), Chain(checkpoint, **CACHE)
    ranks = [
        context.Process(target=draw_all, args=(checkpoint, qwen.folder, rank, count, tmp_path / "store", results))
        for rank in range(count)
    ]
    try:
        for process in ranks:
            process.start()
        expected = list(map(alone.draw, REQUESTS))
        for _ in MESHES[count]:
            drawn, latents = results.get(timeout=180)
            assert max(map(distance, drawn, expected)) <= 1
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


@pytest.mark.long
def test_served_ranks_agree_and_come_back_after_one_dies(checkpoint, client):
    cache = 'cache_config={"scm_steps_mask_policy": "fast", "scm_steps_policy": "static"}'
    arguments = "num_gpus=0", "ulysses_degree=2", "cache_backend=cache_dit", cache, "hold_for_backlog=true"
    arguments += ("max_retries=0",)
    fields = {"prompt": '"odd"', "num_inference_steps": 8, "quality": "lossless"}
    with serving(f"model={checkpoint}", *arguments) as server, httpx.Client(base_url=server.url, timeout=180) as split:
        expected, source = draw(client, **fields), saved(photo(96, 64))
        assert distance(draw(split, **fields), expected) <= 1
        assert distance(*(pictures(edit(each, source, **fields))[0] for each in (split, client))) <= 1
        for quality, skipped in (("high", [3, 5, 6]), ("lossless", [])):
            metrics = split.post(GENERATIONS, json=QUICK | fields | {"quality": quality}).json()["metrics"]
            assert (metrics["skipped_steps"], metrics["skipped_by_branch"]) == (len(skipped), [skipped] * 2)

        pids = stages(split)["dit"]["replicas"][0]["rank_pids"]
        with ThreadPoolExecutor() as pool:
            doomed = pool.submit(
                split.post, GENERATIONS, json=QUICK | fields | {"size": "1024x1024", "num_inference_steps": 200}
            )
            until(lambda: stages(split)["dit"]["running"])
            os.kill(pids[1], signal.SIGKILL)
            assert doomed.result().status_code == 503
        assert split.get("/health").status_code == 503
        until(lambda: split.get("/health").status_code == 200, timeout=240)
        until(lambda: not any(map(psutil.pid_exists, pids)))
        assert distance(draw(split, **fields), expected) <= 1
