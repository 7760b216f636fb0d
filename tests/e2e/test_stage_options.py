"""Parallel ranks, CPU offload and placement, each on a real server of its own."""

import collections
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.api_client import (
    GENERATIONS,
    QUICK,
    decode_image,
    edit,
    encode_image,
    generate_image,
    images_of,
    pixel_distance,
    sse_events,
    stage_status,
    wait_until,
)
from tests.support.models.tiny_glm import photo
from tests.support.servers.ray_serve import local_cluster, serving


@pytest.mark.long
def test_served_ranks_agree_and_come_back_after_one_dies(checkpoint, client):
    cache = 'cache_config={"scm_steps_mask_policy": "fast", "scm_steps_policy": "static"}'
    arguments = "num_gpus=0", "ulysses_degree=2", "cache_backend=cache_dit", cache, "hold_for_backlog=true"
    arguments += ("max_retries=0",)
    fields = {"prompt": '"odd"', "num_inference_steps": 8, "quality": "lossless"}
    with serving(f"model={checkpoint}", *arguments) as server, httpx.Client(base_url=server.url, timeout=180) as split:
        expected, source = generate_image(client, **fields), encode_image(photo(96, 64))
        assert pixel_distance(generate_image(split, **fields), expected) <= 1
        assert pixel_distance(*(images_of(edit(each, source, **fields))[0] for each in (split, client))) <= 1
        for quality, skipped in (("high", [3, 5, 6]), ("lossless", [])):
            metrics = split.post(GENERATIONS, json=QUICK | fields | {"quality": quality}).json()["metrics"]
            assert (metrics["skipped_steps"], metrics["skipped_by_branch"]) == (len(skipped), [skipped] * 2)

        pids = stage_status(split)["dit"]["replicas"][0]["rank_pids"]
        with ThreadPoolExecutor() as pool:
            doomed = pool.submit(
                split.post, GENERATIONS, json=QUICK | fields | {"size": "1024x1024", "num_inference_steps": 200}
            )
            wait_until(lambda: stage_status(split)["dit"]["running"])
            os.kill(pids[1], signal.SIGKILL)
            assert doomed.result().status_code == 503
        assert split.get("/health").status_code == 503
        wait_until(lambda: split.get("/health").status_code == 200, timeout=240)
        wait_until(lambda: not any(map(psutil.pid_exists, pids)))
        assert pixel_distance(generate_image(split, **fields), expected) <= 1


@pytest.mark.long
def test_served_stages_that_take_turns_finish_every_request(checkpoint, client):
    def streamed(seed):
        body = QUICK | {"seed": seed, "num_inference_steps": 6, "stream": True, "partial_images": 2}
        return sse_events(httpx.post(server.url + GENERATIONS, json=body, timeout=120).text)

    with serving(f"model={checkpoint}", "config=small_card", "num_gpus=0") as server, ThreadPoolExecutor(4) as pool:
        for seed, (_, _, last) in enumerate(pool.map(streamed, range(8))):
            assert (
                pixel_distance(decode_image(last["b64_json"]), generate_image(client, seed=seed, num_inference_steps=6))
                <= 1
            )


@pytest.mark.long
def test_a_server_on_real_ray_runs_its_replicas_where_its_log_says():
    arguments = ('stages={"dit": {"num_replicas": 3}}',)
    with (
        local_cluster(3) as cluster,
        serving(
            *arguments, target="tests.support.servers.sleeping_stages:app", cluster=cluster, timeout_s=200
        ) as server,
    ):
        body = {"prompt": "a", "n": 4}  # through an AR stage that holds work for the denoisers' backlog
        assert len(httpx.post(f"{server.url}/v1/images/generations", json=body, timeout=60).json()["data"]) == 4
        on_gpu = collections.defaultdict(list)
        for stage in httpx.get(f"{server.url}/v1/stages", timeout=60).json()["data"]:
            for replica in stage["replicas"]:
                on_gpu[replica["device"]].append((stage["name"], *replica.get("gpus", ())))
        assert sorted([each[0] for each in names] for names in on_gpu.values()) == [
            ["ar", "dit", "vae"],
            *[["dit"]] * 2,
        ]
        assert all(f"cuda:{gpu}" == device for device, names in on_gpu.items() for _, gpu in names)
        assert (
            "sleepy/dit on 2 GPU(s) of its own for 2 replica(s), "
            "and the GPU shared by sleepy/ar, sleepy/vae and sleepy/dit" in server.log.read_text()
        )
