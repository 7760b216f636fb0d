"""Measures how long one key's picture waits while another key floods a server, and compares usage with the replies.

    python -m benchmarks.cluster.fair_turns            # stages that sleep
    python -m benchmarks.cluster.fair_turns --cost     # the request rate and CPU time, without and with keys

A wait is the reply's time in the stages' queues, in units of the denoiser's time for one picture.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import os
import signal
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.cluster.ceiling import SLEEPING, cpu_s, drive
from tests.support.api_client import GENERATIONS, stage_status, wait_until
from tests.support.measuring import show
from tests.support.servers.ray_serve import Server, serving

KEYS: list[dict[str, Any]] = [{"name": name, "key": f"{name}-secret"} for name in ("flood", "other")]
ROUNDS, ROUND_S = 9, 1.0
UNITS = ("requests", "images", "input_tokens", "output_tokens")


class Client:
    """It adds up what its replies say."""

    def __init__(self, server: Server, name: str) -> None:
        self.http = httpx.Client(base_url=server.url, headers={"authorization": f"Bearer {name}-secret"}, timeout=600)
        self.replies: list[dict[str, Any]] = []

    def generate(self, n: int = 1) -> dict[str, Any]:
        reply = self.http.post(GENERATIONS, json={"prompt": "a red circle", "n": n}).raise_for_status().json()
        self.replies.append(reply)
        return dict(reply["metrics"]["stage_durations"])

    def counted(self) -> dict[str, int]:
        counts = collections.Counter(requests=len(self.replies), images=sum(len(each["data"]) for each in self.replies))
        for reply in self.replies:
            counts.update({unit: reply["usage"][unit] for unit in UNITS[2:]})
        return dict(counts)

    def usage(self) -> dict[str, int]:
        rows = self.http.get("/v1/usage").raise_for_status().json()["data"]
        return {unit: sum(row[unit] for row in rows) for unit in UNITS}


def waits_in_a_flood(flood: Client, probe: Client, probes: int) -> list[float]:
    """The flood is a hundred pictures, in ten requests."""
    with ThreadPoolExecutor(10) as pool:
        requests, waits = [pool.submit(flood.generate, 10) for _ in range(10)], list[float]()
        wait_until(lambda: stage_status(probe.http)["dit"]["queued"] > 5)
        while len(waits) < probes and sum(each.done() for each in requests) < 7:
            waits.append(probe.generate()["queue_wait_ms"] / 1000)
            time.sleep(0.05 * len(waits))  # so that they do not all arrive at one point of a picture
        picture_s = statistics.median(each.result()["dit"] for each in requests)
    return [round(wait / picture_s, 2) for wait in waits]


def measure_turns(config: Path) -> None:
    times = ["ar_s=0.1", "dit_step_s=0.08", "vae_s=0.02"]
    with serving(f"config={config}", *times, target=SLEEPING) as server:
        clients = flood, other = Client(server, "flood"), Client(server, "other")
        other.generate()
        show("the flood's own key", pictures_waited=waits_in_a_flood(flood, flood, 1))
        waits = waits_in_a_flood(flood, other, 10)
        show("another key", median=statistics.median(waits), most=max(waits), pictures_waited=waits)
        os.kill(server.pid, signal.SIGTERM)  # at once, so that the shutdown has usage left to write
        psutil.Process(server.pid).wait(120)
        show("the log", has_name="key other" in (log := server.log.read_text()), has_secret="-secret" in log)
    with serving(f"config={config}", *times, target=SLEEPING) as server:
        for name, client in zip(("flood", "other"), clients, strict=True):
            stored = Client(server, name).usage()
            show(f"{name}, after a restart", equal=stored == client.counted(), stored=stored, counted=client.counted())


def measure_cost(config: Path, settings: dict[str, Any]) -> None:
    """The cases alternate in short rounds, so that other load on the machine slows them all alike."""
    keys = [KEYS[0], KEYS[1] | {"requests_per_minute": 10**6, "max_in_flight": 64}]
    with contextlib.ExitStack() as stack:
        servers = []
        for api_keys in ([], keys):
            config.write_text(json.dumps(settings | {"api_keys": api_keys}))
            servers.append(stack.enter_context(serving(f"config={config}", target=SLEEPING)))
        cases = [
            ("no keys", servers[0], "none"),
            ("a key", servers[1], keys[0]["key"]),
            ("a key with limits", servers[1], keys[1]["key"]),
        ]
        for clients in (16, 1):
            counts, cpu = collections.Counter[str](), collections.defaultdict[str, float](float)
            for number in range(ROUNDS + 1):
                for name, server, secret in cases[number % 3 :] + cases[: number % 3]:
                    before = cpu_s(process := psutil.Process(server.pid))["ingress"]
                    done = asyncio.run(drive(server.url, clients, ROUND_S, secret))
                    if number:  # the first round warms up
                        counts[name] += done
                        cpu[name] += cpu_s(process)["ingress"] - before
            for name, _, _ in cases:
                show(
                    f"{name}, {clients} at once",
                    requests_a_second=round(counts[name] / ROUNDS / ROUND_S, 1),
                    ingress_cpu_ms_a_request=round(1000 * cpu[name] / (counts[name] + ROUNDS * clients), 1),
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cost", action="store_true")
    parser.add_argument("--ingresses", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_DATA_HOME"], config = folder, Path(folder, "config.yaml")
        config.write_text(json.dumps(settings := {"num_gpus": 0, "ingress_replicas": args.ingresses, "api_keys": KEYS}))
        if args.cost:
            measure_cost(config, settings)
        else:
            measure_turns(config)


if __name__ == "__main__":
    main()
