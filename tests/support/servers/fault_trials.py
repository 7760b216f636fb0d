"""Loads that a server must survive: killed replicas and nodes, and clients that disconnect."""

import asyncio
import contextlib
import json
import os
import random
import signal
import time
from collections import Counter
from collections.abc import Awaitable
from typing import Any

import aiohttp

from tests.support.servers.ray_serve import Cluster

ROUTE = "/v1/images/generations"
CLIENTS = 8


def connect(url: str) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(total=600)
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=timeout)


async def stages(session: aiohttp.ClientSession) -> dict[str, Any]:
    async with session.get("/v1/stages") as reply:
        return {row["name"]: row for row in (await reply.json())["data"]}


async def generate(session: aiohttp.ClientSession, seed: int) -> list[str]:
    """Its previews and its picture, or what went wrong. Every third request is a stream."""
    body = {"prompt": f"picture {seed}", "size": "64x96", "num_inference_steps": 12, "seed": seed}
    async with session.post(ROUTE, json=body | {"stream": seed % 3 == 0, "partial_images": 2}) as reply:
        text = await reply.text()
    if reply.status != 200:
        return [text]
    items = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: ")]
    return [item.get("b64_json", str(item)) for item in items or json.loads(text)["data"]]


async def generate_all(session: aiohttp.ClientSession, count: int, results: dict[int, list[str]]) -> None:
    seeds = iter(range(count))

    async def client() -> None:
        for seed in seeds:
            results[seed] = await generate(session, seed)

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


async def kill_trial(url: str, count: int, cluster: Cluster | None) -> dict[str, Any]:
    """Kills a replica of each stage, if it can while that has work, and then, on a cluster, the denoiser's node."""
    expected, results, struck = dict[int, list[str]](), dict[int, list[str]](), []
    async with connect(url) as session:
        await generate_all(session, count, expected)
        targets = [*await stages(session), *["node"] * bool(cluster)]
        load = asyncio.create_task(generate_all(session, count, results))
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


async def disconnect_trial(url: str, count: int = 100) -> dict[str, Any]:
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
