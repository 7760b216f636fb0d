"""Kills replicas and a node under seeded requests, or offers ten times the load that the stages can serve.

python -m benchmarks.cluster.faults kills
python -m benchmarks.cluster.faults overload
"""

import argparse
import asyncio
import contextlib
import pkgutil
import random
import tempfile
from collections import Counter
from collections.abc import Callable

import numpy as np
import psutil

from tests.support.measuring import show
from tests.support.servers.fault_trials import ROUTE, connect, disconnect_trial, kill_trial, timed
from tests.support.servers.ray_serve import local_cluster, serving

SERVICE_S, MAX_WAIT_S = 0.25, 5


async def flood(url: str, seconds: float, memory_mb: Callable[[], float]) -> None:
    rng, memory, checks = random.Random(0), [], []
    async with connect(url) as session:

        async def send(after_s: float) -> tuple[int, float]:
            await asyncio.sleep(after_s)
            return await timed(session.post(ROUTE, json={"prompt": "a", "num_inference_steps": 1}))

        await send(0)
        starts = np.cumsum([rng.expovariate(10 / SERVICE_S) for _ in range(round(10 * seconds / SERVICE_S))])
        load = asyncio.gather(*map(send, starts))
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
            show("clients that leave", **asyncio.run(disconnect_trial(server.url)))
        return
    with tempfile.TemporaryDirectory() as folder, local_cluster(2, 2, 2) as cluster:
        pkgutil.resolve_name("tests.support.models.tiny_glm:save_checkpoint")(folder)
        with serving(
            f"model={folder}", "num_gpus=6", target="tests.support.servers.logical_gpus:app", cluster=cluster
        ) as server:
            figures = asyncio.run(kill_trial(server.url, args.requests, cluster))
            show("kills", **figures, retries=server.log.read_text().count("trying again"))


if __name__ == "__main__":
    main()
