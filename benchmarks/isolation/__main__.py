"""Checks that a misbehaving client affects no other, on a real server of tiny models with a cap on its memory.

python -m benchmarks.isolation
python -m benchmarks.isolation burst

Under each load, another client's seeded image must be correct and on time, and /health must answer within a second.
`burst` sends 1,100 requests at once to stages that only sleep, and times /health. The status is 1 if a check fails.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import pkgutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx
import psutil
from yarl import URL

from benchmarks.isolation import clients
from benchmarks.isolation.clients import ADMIN_KEY, GENERATIONS, LOADS, PICTURES, VIDEOS
from tests.support.measuring import show
from tests.support.paths import ROOT
from tests.support.servers.fault_trials import connect, timed
from tests.support.servers.ray_serve import serving

PICTURE = {"model": PICTURES, "prompt": "a cat", "size": "64x64", "num_inference_steps": 2, "seed": 1}
HEALTH_S, BURST_HEALTH_S, PICTURE_S = 1, 2, 5
LOAD_S = 40  # the timeout of one load
CAP_MB = 1000  # above what the warm server uses
MAX_WAIT_S = 30  # short, so that the trial would see 429s if idle WebSockets counted towards the backlog
BURST = 1100


@contextlib.contextmanager
def repeating(action: Callable[[], Any], pause_s: float) -> Iterator[list[Any]]:
    """Repeats an action on a background thread while the block runs, and collects its results."""
    results, done = list[Any](), threading.Event()

    def repeat() -> None:
        results.append(action())
        while not done.wait(pause_s):
            results.append(action())

    (thread := threading.Thread(target=repeat)).start()
    try:
        yield results
    finally:
        done.set()
        thread.join()


def health(client: httpx.Client) -> float:
    """Returns the latency of /health in seconds, or infinity if it does not answer 200."""
    began = time.perf_counter()
    with contextlib.suppress(httpx.HTTPError):
        client.get("/health").raise_for_status()
        return time.perf_counter() - began
    return float("inf")


class MemoryCap:
    """Kills the server once its processes pass the cap, as a container's limit would. It needs no privileges."""

    def __init__(self) -> None:
        self.processes = psutil.Process().children(recursive=True)
        self.start_mb = self._used_mb()

    def growth_mb(self) -> float:
        if (growth := self._used_mb() - self.start_mb) > CAP_MB:
            for process in self.processes:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        return growth

    def _used_mb(self) -> float:
        """Shared pages, such as those of Ray's object store, count once: for the process that has the most."""
        private, shared = 0, 0
        for process in self.processes:
            with contextlib.suppress(psutil.Error):
                info = process.memory_info()
                own_shared = getattr(info, "shared", 0)  # only Linux gives it
                private, shared = private + info.rss - own_shared, max(shared, own_shared)
        return (private + shared) / 1e6


async def check_under_load(load: Callable[..., Any], url: str, cap: MemoryCap, expected: str) -> bool:
    pictures: list[tuple[bool, float]] = []

    async def another_client() -> None:
        async with connect(url) as own:
            for _ in range(3):
                began = time.perf_counter()
                async with own.post(GENERATIONS, json=PICTURE) as reply:
                    right = reply.ok and (await reply.json())["data"][0]["b64_json"] == expected
                pictures.append((right, time.perf_counter() - began))
                await asyncio.sleep(0.3)

    with (
        httpx.Client(base_url=url, timeout=20) as client,
        repeating(lambda: health(client), 0.1) as checks,
        repeating(cap.growth_mb, 0.05) as memory,
    ):
        try:
            async with asyncio.timeout(LOAD_S), connect(url) as session:
                outcomes = await load(session, URL(url), another_client)
        except Exception as error:  # a server that hangs, or has been killed
            outcomes = [repr(error)]
    right, slowest_s = sum(right for right, _ in pictures), max((took for _, took in pictures), default=0)
    passed = outcomes == LOADS[load] and right == 3 and slowest_s <= PICTURE_S
    passed = passed and max(checks) <= HEALTH_S and max(memory) <= CAP_MB
    figures = {"right_pictures": right, "picture_s": slowest_s, "health_s": max(checks), "more_mb": round(max(memory))}
    show(load.__name__, passed=passed, outcomes=outcomes, **figures)
    return passed


def isolation(names: Sequence[str]) -> bool:
    clients.bodies()
    with tempfile.TemporaryDirectory() as folder:
        pkgutil.resolve_name("training.tiny_qwen:build_pipeline")().save_pretrained(f"{folder}/pictures")
        pkgutil.resolve_name("tests.support.models.tiny_speech:save_qwen3_tts")(Path(folder, "voice"))
        lance = {"model": str(ROOT / "tests/golden/lance/checkpoint/Lance_3B_Video"), "served_model_name": VIDEOS}
        settings = {"model": f"{folder}/pictures", "served_model_name": PICTURES, "models": json.dumps([lance])}
        settings |= {"speech_model": f"{folder}/voice", "aligner": "none", "num_gpus": "0"}
        settings |= {"admin_key": ADMIN_KEY, "weights_store": folder, "max_wait_s": str(MAX_WAIT_S)}
        with serving(*(f"{key}={value}" for key, value in settings.items()), timeout_s=200) as server:
            expected = httpx.post(server.url + GENERATIONS, json=PICTURE, timeout=60).json()["data"][0]["b64_json"]
            cap, loads = MemoryCap(), [load for load in LOADS if load.__name__ in names or not names]
            show("server", start_s=server.start_s, memory_mb=round(cap.start_mb), cap_mb=round(cap.start_mb + CAP_MB))
            return all([asyncio.run(check_under_load(load, server.url, cap, expected)) for load in loads])  # noqa: C419


async def burst(url: str, count: int = BURST, seconds: float = 25) -> bool:
    """Sends `count` requests at once and times /health, also after the clients that still wait have disconnected."""
    with httpx.Client(base_url=url, timeout=60) as client:
        async with connect(url) as session:
            work = [asyncio.create_task(timed(session.post(GENERATIONS, json={"prompt": "a"}))) for _ in range(count)]
            with repeating(lambda: health(client), 0.1) as checks:
                done, waiting = await asyncio.wait(work, timeout=seconds)
            for task in waiting:
                task.cancel()
        with repeating(lambda: health(client), 0.1) as later:
            await asyncio.sleep(3)
    statuses = collections.Counter(task.result()[0] for task in done)
    passed = max(checks) <= BURST_HEALTH_S and statuses.keys() <= {200, 429}
    show("burst", passed=passed, health_s=max(checks), answered=statuses, left=len(waiting), then_health_s=max(later))
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = ["burst", *(load.__name__ for load in LOADS)]
    parser.add_argument("loads", nargs="*", help=f"of {', '.join(known)}; by default all but the first")
    if unknown := set(names := parser.parse_args().loads) - set(known):
        parser.error(f"no load is named {min(unknown)}")
    passed = names == ["burst"] or isolation(names)
    if "burst" in names:
        with serving("dit_step_s=0.05", target="tests.support.servers.sleeping_stages:app") as server:
            passed = asyncio.run(burst(server.url)) and passed
    return int(not passed)


if __name__ == "__main__":
    raise SystemExit(main())
