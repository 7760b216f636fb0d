"""Kills replicas and a node under seeded requests, or sends ten times what the stages can do.

python -m benchmarks.faults kills
python -m benchmarks.faults overload
"""

import argparse
import asyncio
import contextlib
import json
import os
import pkgutil
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import numpy as np
import psutil

from benchmarks.common import show
from tests.support.servers.ray_serve import Cluster, local_cluster, serving

ROUTE = "/v1/images/generations"
CLIENTS = 8
SERVICE_S, MAX_WAIT_S = 0.25, 5


def connect(url: str) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=600)
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=timeout)


async def stages(session: aiohttp.ClientSession) -> dict[str, Any]:
    async with session.get("/v1/stages") as reply:
        return {row["name"]: row for row in (await reply.json())["data"]}


async def draw(session: aiohttp.ClientSession, seed: int) -> list[str]:
    """Its previews and its picture, or what went wrong. Every third request is a stream."""
    body = {"prompt": f"picture {seed}", "size": "64x96", "num_inference_steps": 12, "seed": seed}
    async with session.post(ROUTE, json=body | {"stream": seed % 3 == 0, "partial_images": 2}) as reply:
        text = await reply.text()
    if reply.status != 200:
        return [text]
    items = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    return [item.get("b64_json", str(item)) for item in items or json.loads(text)["data"]]


async def draw_all(session: aiohttp.ClientSession, count: int, results: dict[int, list[str]]) -> None:
    seeds = iter(range(count))

    async def client() -> None:
        for seed in seeds:
            results[seed] = await draw(session, seed)

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


async def kills(url: str, count: int, cluster: Cluster | None) -> dict[str, Any]:
    """Kills a replica of each stage, if it can while that has work, and then, on a cluster, the denoiser's node."""
    expected, results, struck = dict[int, list[str]](), dict[int, list[str]](), []
    async with connect(url) as session:
        await draw_all(session, count, expected)
        targets = [*await stages(session), *["node"] * bool(cluster)]
        load = asyncio.create_task(draw_all(session, count, results))
        for index, target in enumerate(targets):
            while not load.done():
                row = (await stages(session))["dit" if target == "node" else target]
                due = len(results) * len(targets) / count - index
                if row["replicas"] and due > (0.1 if row["running"] + row["queued"] else 0.5):
                    pid = row["replicas"][0]["pid"]
                    cluster.node_of(pid).kill() if cluster and target == "node" else os.kill(pid, signal.SIGKILL)
                    struck.append(target)
                    break
                await asyncio.sleep(0.02)
        await load
    wrong = [results[seed][-1][:200] for seed in expected if results[seed] != expected[seed]]
    distinct = len({pictures[-1] for pictures in expected.values()})
    return {"requests": count, "distinct": distinct, "killed": struck, "wrong": wrong}


async def timed(work: Awaitable[aiohttp.ClientResponse]) -> tuple[int, float]:
    began = time.perf_counter()
    async with await work as reply:
        await reply.read()
    return reply.status, time.perf_counter() - began


async def flood(url: str, seconds: float, memory_mb: Callable[[], float]) -> None:
    rng, memory, checks = random.Random(0), [], []
    async with connect(url) as session:

        async def ask(after_s: float) -> tuple[int, float]:
            await asyncio.sleep(after_s)
            return await timed(session.post(ROUTE, json={"prompt": "a", "num_inference_steps": 1}))

        await ask(0)
        starts = np.cumsum([rng.expovariate(10 / SERVICE_S) for _ in range(round(10 * seconds / SERVICE_S))])
        load = asyncio.gather(*map(ask, starts))
        while not load.done():
            checks.append(await timed(session.get("/health")))
            memory.append(await asyncio.to_thread(memory_mb))
            await asyncio.sleep(1)
    for name, replies in (("requests", load.result()), ("/health", checks)):
        for status in Counter(status for status, _ in replies):
            times = [1000 * took for own, took in replies if own == status]
            ranks = {f"ms_p{rank}": float(np.percentile(times, rank)) for rank in (50, 99, 100)}
            show(f"{name}, {status}", count=len(times), **ranks)
    show("memory of the server's processes, MB", by_quarter=[round(max(part)) for part in np.array_split(memory, 4)])


async def leavers(url: str, count: int = 100) -> dict[str, Any]:
    """Clients that hang up within 1 to 50 ms, mixed with a fifth as many that wait."""
    rng = random.Random(0)
    async with connect(url) as session:

        async def ask(after_s: float, patience_s: float | None) -> int | None:
            await asyncio.sleep(after_s)
            body = {"prompt": "a", "num_inference_steps": 200 if patience_s else 1, "stream": rng.random() < 0.5}
            with contextlib.suppress(TimeoutError):
                return (await asyncio.wait_for(timed(session.post(ROUTE, json=body)), patience_s))[0]
            return None

        patience = [None if index % 6 == 5 else rng.uniform(0.001, 0.05) for index in range(count * 6 // 5)]
        statuses = await asyncio.gather(*(ask(0.05 * index, each) for index, each in enumerate(patience)))
        await asyncio.sleep(1)
        left = sum(row["running"] + row["queued"] for row in (await stages(session)).values())
    return {"patient": Counter(s for s, each in zip(statuses, patience, strict=True) if not each), "work_left": left}


def descendants_mb() -> float:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_info().rss
    return total / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trial", choices=("kills", "overload"))
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    if args.trial == "overload":
        with serving(
            f"dit_step_s={SERVICE_S}", f"max_wait_s={MAX_WAIT_S}", target="tests.support.servers.sleeping_stages:app"
        ) as server:
            asyncio.run(flood(server.url, args.seconds, descendants_mb))
            show("clients that leave", **asyncio.run(leavers(server.url)))
        return
    with tempfile.TemporaryDirectory() as folder, local_cluster(2, 2, 2) as cluster:
        pkgutil.resolve_name("tests.support.models.tiny_glm:save_checkpoint")(folder)
        with serving(
            f"model={folder}", "num_gpus=6", target="tests.support.servers.logical_gpus:app", cluster=cluster
        ) as server:
            figures = asyncio.run(kills(server.url, args.requests, cluster))
            show("kills", **figures, retries=server.log.read_text().count("trying again"))


if __name__ == "__main__":
    main()
