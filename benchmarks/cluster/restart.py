"""Kills every process of a server that has accepted 20 video jobs, starts it again, and checks all 20.

python -m benchmarks.cluster.restart
python -m benchmarks.cluster.restart --postgres
"""

import argparse
import contextlib
import os
import tempfile
import time
from typing import Any

import httpx
import psutil

from tests.support.measuring import show
from tests.support.paths import ROOT
from tests.support.servers.postgres import postgres
from tests.support.servers.ray_serve import serving

JOBS = 20
FIELDS = {"size": "48x32", "num_frames": 9, "num_inference_steps": 30, "resolution": "video_192p"}


def wait_for_jobs(api: httpx.Client, ended: int) -> list[dict[str, Any]]:
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline:
        jobs: list[dict[str, Any]] = api.get("/v1/videos").raise_for_status().json()["data"]
        if sum(job["completed_at"] is not None for job in jobs) >= ended:
            return jobs
        time.sleep(0.1)
    raise SystemExit(f"{ended} jobs did not end")


def kill_server() -> int:
    (server,) = (child for child in psutil.Process().children() if "graph:app" in child.cmdline())
    processes = [server, *server.children(recursive=True)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return len(processes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true", help="in place of the default store")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="arguments as for the server")
    options = parser.parse_args()
    arguments = [f"model={ROOT}/tests/golden/lance/checkpoint", "num_gpus=0", *options.set]
    with contextlib.ExitStack() as stack:
        os.environ["XDG_DATA_HOME"] = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ["STAGEGRAPH_DATABASE"] = stack.enter_context(postgres()) if options.postgres else ""
        with serving(*arguments) as server, httpx.Client(base_url=server.url, timeout=120) as api:
            for index in range(JOBS):
                api.post("/v1/videos", json=FIELDS | {"prompt": f"boat {index}"}).raise_for_status()
            done = sum(job["status"] == "completed" for job in wait_for_jobs(api, 1))
            killed = kill_server()
        with serving(*arguments) as server, httpx.Client(base_url=server.url, timeout=120) as api:
            began = time.monotonic()
            jobs, took_s = wait_for_jobs(api, JOBS), time.monotonic() - began
            same = sum(
                api.get(f"/v1/videos/{job['id']}/content").raise_for_status().content
                == api.post("/v1/videos/sync", json=FIELDS | {key: job[key] for key in ("prompt", "seed")}).content
                for job in jobs
            )
    name = "postgres" if options.postgres else "sqlite"
    show(name, processes_killed=killed, done_before=done, restart_s=server.start_s, finish_s=took_s, same_bytes=same)
    if same != JOBS or done == JOBS:
        raise SystemExit(f"all {JOBS} must be the same as undisturbed, and some unfinished at the kill")


if __name__ == "__main__":
    main()
