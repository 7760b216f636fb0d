"""Measures what a small image request costs outside the models, with stages that do no work.

python -m benchmarks.cluster.hops --release ../checkout-of-80c9786

It compares the default deployment, the same behind Serve's proxy as on a cluster, `colocate`, a bare Serve graph and
the first release, in turns.
"""

import argparse
import os
import statistics
from pathlib import Path

from benchmarks.cluster.ceiling import SLEEPING, rate_and_cpu
from graph.serve.environment import DIRECT_INGRESS
from tests.support.measuring import show
from tests.support.paths import ROOT
from tests.support.servers.ray_serve import serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout of commit 80c9786")
    parser.add_argument("--only", nargs="*", help="of default, proxied, colocate, bare and release")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()
    servers = {
        "default": (ROOT, SLEEPING, ["num_gpus=0"]),
        "proxied": (ROOT, SLEEPING, ["num_gpus=0"]),
        "colocate": (ROOT, SLEEPING, ["num_gpus=0", "colocate=ar,dit,vae"]),
        "bare": (ROOT, "benchmarks.cluster.bare_graph:app", []),
    } | ({"release": (args.release.resolve(), "benchmarks.sleepy:app", ["num_gpus=0"])} if args.release else {})
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in args.only or servers}
    for name in [*runs] * args.repeats:
        checkout, target, settings = servers[name]
        os.environ[DIRECT_INGRESS] = "0" if name in ("proxied", "bare") else "1"
        with serving(*settings, target=target, checkout=checkout) as server:
            rate, cpu_ms = rate_and_cpu(server.url, args.clients, args.seconds)
        show(name, requests_a_second=rate, cpu_ms_a_request=cpu_ms)
        runs[name].append((rate, cpu_ms["ingress"] + cpu_ms.get("proxy", 0)))
    for name, figures in runs.items():
        rate, front_ms = map(statistics.median, zip(*figures, strict=True))
        show(f"{name}, median", requests_a_second=rate, ingress_and_proxy_cpu_ms=front_ms)


if __name__ == "__main__":
    main()
