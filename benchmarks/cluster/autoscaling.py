"""Puts a local cluster's denoiser under load, and plots its replica and node counts over time.

It runs deploy/serve.yaml by `serve deploy`, under cluster.yaml's node types. Only these differ: the stages sleep, the
nodes are processes with logical GPUs, and the delays are seconds.
"""

import argparse
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx
import psutil
import ray
import yaml

from tests.support.paths import ROOT
from tests.support.servers.ray_serve import NODE, Cluster, free_port, local_cluster

FAST_SCALING = {"look_back_period_s": 3, "upscale_delay_s": 2, "downscale_delay_s": 6, "target_backlog_s": 4}
COLOURS = {"GPU nodes": "#999", "dit": "#d55e00", "ar": "#0072b2", "vae": "#009e73"}


def launcher_config() -> dict[str, Any]:
    config: dict[str, Any] = yaml.safe_load((Path(ray.__file__).parent / "autoscaler/aws/defaults.yaml").read_text())
    config |= yaml.safe_load((ROOT / "cluster.yaml").read_text())  # as `ray up` fills it in
    for kind in config["available_node_types"].values():
        gpus = kind["resources"].get("GPU", 0)
        kind |= {
            "node_config": {},
            "resources": {"CPU": 1, "GPU": gpus, "object_store_memory": NODE["object_store_memory"]},
        }
    commands = {key: [] for key in config if key.endswith("_commands")}  # type: ignore[var-annotated]
    return config | commands | {"docker": {}, "auth": {}, "idle_timeout_minutes": 0.1}


def deploy(cluster: Cluster, denoisers: int) -> str:
    config, port = yaml.safe_load((ROOT / "deploy/serve.yaml").read_text()), free_port()
    config["http_options"]["port"], app = port, config["applications"][0]
    app["import_path"] = "tests.support.servers.sleeping_stages:app"
    app["args"] |= {"ar_s": 0.4, "dit_step_s": 0.1, "vae_s": 0.02}
    for stage in app["args"]["stages"].values():
        stage["autoscaling_config"] |= FAST_SCALING
    app["args"]["stages"]["dit"]["autoscaling_config"]["max_replicas"] = denoisers
    (file := cluster.home / "serve.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "deploy", str(file)]
    subprocess.run([*command, "--address", cluster.dashboard], env=cluster.environment, check=True)
    return f"http://127.0.0.1:{port}"


def plot(rows: list[dict[str, float]], load: tuple[float, float]) -> str:
    end, top = rows[-1]["s"], int(max(row["GPU nodes"] for row in rows))

    def x(seconds: float) -> float:
        return round(40 + 580 * seconds / end, 1)

    def y(count: float) -> float:
        return round(230 - 200 * count / top, 1)

    parts = [f'<rect x="{x(load[0])}" y="20" width="{x(load[1]) - x(load[0]):.0f}" height="210" fill="#fdf0dc"/>']
    parts.append(f'<text x="{x(load[0]) + 4}" y="224">load</text>')
    parts += [f'<text x="20" y="{y(count) + 4}">{count}</text>' for count in range(top + 1)]
    parts += [f'<text x="{x(seconds) - 6}" y="250">{seconds} s</text>' for seconds in range(0, int(end), 20)]
    for index, (name, colour) in enumerate(COLOURS.items()):
        steps = [row for at, row in enumerate(rows) if not at or row[name] != rows[at - 1][name]] + rows[-1:]
        path = "".join(f"H{x(row['s'])}V{y(row[name]) + 3 * index - 4}" for row in steps)
        line = f'd="M40 {y(rows[0][name]) + 3 * index - 4}{path}" stroke="{colour}"'
        parts.append(f'<path {line} fill="none" stroke-width="2"/>')
        parts.append(f'<text x="630" y="{40 + 20 * index}" fill="{colour}">{name}</text>')
    frame = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 710 260" font-family="sans-serif" font-size="13">'
    return "\n".join([frame, '<rect width="710" height="260" fill="#fff"/>', *parts, "</svg>\n"])


def run(cluster: Cluster, denoisers: int, clients: int) -> str:
    client, rows = httpx.Client(base_url=deploy(cluster, denoisers), timeout=120), list[dict[str, float]]()
    head, statuses, stop = psutil.Process(cluster.nodes[0].popen.pid), list[int](), threading.Event()

    def poll_until(done: Callable[[dict[str, float]], bool]) -> float:
        """Records the counts each second until `done` accepts them. Returns the seconds since the first record."""
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            time.sleep(1)
            try:
                stages = client.get("/v1/stages").raise_for_status().json()["data"]
            except httpx.HTTPError:
                assert not rows, "the server has stopped answering"
                continue
            gpus = [(each["node"], each["device"]) for stage in stages for each in stage["replicas"]]
            assert len(set(gpus)) == len(gpus), "two replicas share a GPU"
            raylets = [each for each in head.children(recursive=True) if _is_raylet(each)]
            row: dict[str, float] = {stage["name"]: len(stage["replicas"]) for stage in stages}
            if rows or all(row.values()):
                rows.append(row | {"GPU nodes": len(raylets) - 1, "s": time.monotonic()})
                print(rows[-1], len(statuses), "replies", flush=True)
                if done(rows[-1]):
                    return rows[-1]["s"] - rows[0]["s"]
        raise TimeoutError("the cluster did not scale in two minutes")

    def send_requests() -> None:
        while not stop.is_set():
            body = {"prompt": "a", "size": "2048x2048"}
            statuses.append(client.post("/v1/images/generations", json=body).status_code)

    began = poll_until(lambda _: len(rows) >= 4)
    threads = [threading.Thread(target=send_requests, daemon=True) for _ in range(clients)]
    for thread in threads:
        thread.start()
    grown = poll_until(lambda _: all(row["dit"] == denoisers for row in rows[-6:]))
    stop.set()
    ended = poll_until(lambda _: not any(thread.is_alive() for thread in threads))
    shrunk = poll_until(lambda _: all((row["dit"], row["GPU nodes"]) == (1, 3) for row in rows[-3:]))
    most = {name: max(row[name] for row in rows) for name in COLOURS}
    print(
        f"Most: {most}. Load from {began:.0f} to {ended:.0f} s; grown by {grown - 5:.0f}, shrunk by {shrunk - 2:.0f}."
    )
    print(f"{statuses.count(200)} of {len(statuses)} requests succeeded.")
    assert most.pop("GPU nodes") - denoisers in (2, 3)  # Ray may start a spare node, which it gives back
    assert most == {"dit": denoisers, "ar": 1, "vae": 1}
    assert set(statuses) == {200}
    return plot([row | {"s": row["s"] - rows[0]["s"]} for row in rows], (began, ended))


def _is_raylet(process: psutil.Process) -> bool:
    try:
        return bool(process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--denoisers", type=int, default=3)
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    args = parser.parse_args()
    with local_cluster(launcher=launcher_config(), dashboard=True) as cluster:
        try:
            svg = run(cluster, args.denoisers, args.clients)
        except BaseException:
            for log in cluster.home.glob("ray/session_latest/logs/**/[mc]on*"):  # the autoscaler's, and Serve's
                print(log.name, log.read_text()[-3000:], sep="\n")
            raise
    if args.plot:
        args.plot.write_text(svg)


if __name__ == "__main__":
    main()
