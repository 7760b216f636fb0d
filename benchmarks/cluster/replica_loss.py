"""Checks two slow ways to lose a replica: a scale-down during a long call, and a node that stops responding."""

import argparse
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from tests.support.servers.ray_serve import QUICK_DEATH, local_cluster, serving

# A replica whose first step has not ended looks nearly idle, so this stage is scaled down while both replicas run.
SCALING = {"max_replicas": 2, "initial_replicas": 2, "downscale_delay_s": 22, "target_backlog_s": 1000}
STAGES = {"dit": {"autoscaling_config": SCALING}, "vae": {"num_gpus": 1, "num_replicas": 2}}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with local_cluster(1, 1, **QUICK_DEATH) as cluster, ThreadPoolExecutor(2) as pool:  # type: ignore[arg-type]
        (config := cluster.home / "config.yaml").write_text(json.dumps({"num_gpus": 0, "stages": STAGES}))
        arguments = f"config={config}", "dit_step_s=45", "vae_s=2"
        with serving(*arguments, target="tests.support.servers.sleeping_stages:app", cluster=cluster) as server:
            client = httpx.Client(base_url=server.url, timeout=90)

            def generate(size: str) -> int:
                body = {"prompt": "a", "size": size, "num_inference_steps": 1}
                return client.post("/v1/images/generations", json=body).status_code

            def stage(name: str) -> Any:
                time.sleep(0.2)
                return next(row for row in client.get("/v1/stages").json()["data"] if row["name"] == name)

            def both_running(name: str, size: str) -> Any:
                replies, deadline = pool.map(generate, [size] * 2), time.monotonic() + 20
                while stage(name)["running"] < 2:
                    assert time.monotonic() < deadline, f"{name} did not run one call on each replica"
                return replies

            replies = both_running("dit", "1024x1024")
            while len(stage("dit")["replicas"]) == 2:
                pass
            began = time.monotonic()
            assert list(replies) == [200, 200]
            assert "was lost" not in server.log.read_text()
            print(f"Both calls ended, with no retry, {time.monotonic() - began:.0f} s after the scale-down", flush=True)

            first, second = (cluster.node_of(each["pid"]) for each in stage("vae")["replicas"])
            replies, began = both_running("vae", "32x32"), time.monotonic()
            first.kill(signal.SIGSTOP)
            assert client.get("/health").json().get("stages", []).count("vae") == 0
            assert list(replies) == [200, 200]
            print(f"The gRPC call on a silent node was run again within {time.monotonic() - began:.0f} s", flush=True)
            second.kill()
            assert "vae" in client.get("/health").json()["stages"]
            print("With its last replica gone, /health names the stage")


if __name__ == "__main__":
    main()
