"""Starts a server, or a cluster of Ray nodes, on loopback for benchmarks and tests, and ends all that it started."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
from ray.autoscaler._private.fake_multi_node import node_provider as fake

from tests.support.paths import ROOT

# `serve run` itself, but for two settings that it has no option for: the port, and one proxy for a machine's nodes.
SERVE_ON_PORT = (
    "from ray.serve import scripts; start = scripts._private_api.serve_start; "
    "own = lambda proxies: {'http_options': {'port': %d}, "
    "'proxy_location': 'Disabled' if proxies == 'Disabled' else 'HeadOnly'}; "
    "scripts._private_api.serve_start = lambda **options: start(**options | own(options.get('proxy_location'))); "
    "scripts.cli()"
)
# A worker joins as those of `ray.cluster_utils` do, since `ray start --address` will not stay on loopback.
WORKER = (
    "import json, signal, sys; from ray._private import node, parameter; "
    "own = node.Node(parameter.RayParams(**json.loads(sys.argv[1])), head=False); "
    "print('Ray runtime started', flush=True); signal.pause()"
)
NODE = {"num_cpus": 1, "object_store_memory": 100 * 2**20, "node_ip_address": "127.0.0.1"}
NODE |= dict.fromkeys(("min_worker_port", "max_worker_port", "dashboard_agent_listen_port"), 0)
QUICK_DEATH = {f"RAY_health_check_{key}_ms": "1000" for key in ("period", "timeout")}  # of a silent node
# What Ray's provider of nodes on one machine needs.
FAKE_FLAGS = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
FAKE_IDS = ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING")


@dataclass(frozen=True)
class Server:
    url: str
    log: Path
    start_s: float
    pid: int


def quiet_environment(home: Path) -> dict[str, str]:
    """Keeps Ray on loopback and apart from any running cluster, with no usage report or cloud metadata request."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    return {
        "HF_HOME": f"{cache}/huggingface",
        "XDG_CACHE_HOME": cache,
        **os.environ,
        "HOME": str(home),
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_enable_worker_prestart": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def free_port() -> int:
    """Not one that the system or Ray might hand out before the server has bound it."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := 20_000 + secrets.randbelow(12_000)))
            return port


class Process:
    """A command in a process group of its own."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path, cwd: Path = ROOT) -> None:
        self.log = log
        with log.open("w") as sink:
            self.popen = subprocess.Popen(
                command, cwd=cwd, env=environment, stdout=sink, stderr=sink, start_new_session=True
            )

    def wait_for(self, words: str, timeout_s: float = 120) -> None:
        began = time.monotonic()
        while words not in self.log.read_text():
            if self.popen.poll() is not None or time.monotonic() - began > timeout_s:
                raise RuntimeError(f"the server did not start:\n{self.log.read_text()[-6000:]}")
            time.sleep(0.25)

    def kill(self, how: int = signal.SIGKILL) -> None:
        """With SIGSTOP, a node goes silent and keeps its connections, as one that has lost its power does."""
        if self.popen.returncode is not None:
            return
        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(self.popen.pid).children(recursive=True):  # Ray's workers leave the group
                with contextlib.suppress(psutil.Error):
                    child.send_signal(how)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, how)
        if how == signal.SIGKILL:
            self.popen.wait()


class Cluster:
    """A head with no GPU, and workers with logical ones. Nothing here calls `ray stop`, which ends any cluster."""

    def __init__(self, home: Path, environment: Mapping[str, str]) -> None:
        self.home, self.address, self.nodes = home, f"127.0.0.1:{free_port()}", list[Process]()
        self.dashboard = f"http://127.0.0.1:{free_port()}"
        self.environment = quiet_environment(home) | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "RAY_ADDRESS": self.address,
            "RAY_TMPDIR": str(home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_DEDUP_LOGS": "0",
            **environment,
        }

    def start_head(self, launcher: Mapping[str, Any] | None, *, dashboard: bool) -> None:
        flags = ["--head", f"--port={self.address.split(':')[1]}", f"--ray-client-server-port={free_port()}"]
        flags += [f"--include-dashboard={dashboard}", f"--dashboard-port={self.dashboard.split(':')[2]}"]
        environment = {}
        if launcher:
            provider: dict[str, Any] = {"type": "external", "module": f"{fake.__name__}.FakeMultiNodeProvider"}
            provider |= {"gcs_address": self.address}
            settings = {**launcher, "provider": provider | dict.fromkeys(FAKE_FLAGS, True)}
            (self.home / "launcher.json").write_text(json.dumps(settings))
            flags.append(f"--autoscaling-config={self.home / 'launcher.json'}")
            environment = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
            environment |= dict.fromkeys(FAKE_IDS, fake.FAKE_HEAD_NODE_ID)
        flags += [f"--{key.replace('_', '-')}={value}" for key, value in (NODE | {"num_gpus": 0}).items()]
        self._start(["-m", "ray.scripts.scripts", "start", "--block", *flags], environment).wait_for(
            "Ray runtime started"
        )

    def add_nodes(self, *gpus: int, resources: Mapping[str, int] | None = None) -> list[Process]:
        """One node for each number of GPUs, each with any custom resources."""
        nodes = []
        for count in gpus:  # one at a time, or two would choose the same names for their sockets
            settings = json.dumps(NODE | {"gcs_address": self.address, "num_gpus": count, "resources": resources})
            nodes.append(self._start(["-c", WORKER, settings], {}))
            nodes[-1].wait_for("Ray runtime started")
        return nodes

    def node_of(self, pid: int) -> Process:
        parents = {parent.pid for parent in psutil.Process(pid).parents()}
        return next(node for node in self.nodes if node.popen.pid in parents)

    def _start(self, arguments: Sequence[str], environment: Mapping[str, str]) -> Process:
        log = self.home / f"node{len(self.nodes)}.log"
        self.nodes.append(Process([sys.executable, *arguments], {**self.environment, **environment}, log))
        return self.nodes[-1]


@contextlib.contextmanager
def local_cluster(
    *gpus: int, launcher: Mapping[str, Any] | None = None, dashboard: bool = False, **environment: str
) -> Iterator[Cluster]:
    """A worker for each number of GPUs. Given a cluster launcher's config, Ray's autoscaler adds and removes more."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        cluster = Cluster(Path(home), environment)
        try:
            cluster.start_head(launcher, dashboard=dashboard)
            cluster.add_nodes(*gpus)
            yield cluster
        finally:
            for node in cluster.nodes:
                node.kill()


@contextlib.contextmanager
def serving(
    *arguments: str,
    timeout_s: float = 600,
    target: str = "graph:app",
    cluster: Cluster | None = None,
    checkout: Path = ROOT,
) -> Iterator[Server]:
    """On a cluster, give `num_gpus=` or each stage's own, since the builder would count this machine's."""
    port = free_port()
    with tempfile.TemporaryDirectory() as home:
        log, url, began = Path(home, "serve.log"), f"http://127.0.0.1:{port}", time.monotonic()
        command = [sys.executable, "-c", SERVE_ON_PORT % port, "run", target, *arguments]
        environment = cluster.environment if cluster else quiet_environment(Path(home))
        path = os.pathsep.join(filter(None, [str(checkout), environment.get("PYTHONPATH")]))
        process = Process(command, environment | {"PYTHONPATH": path}, log, checkout)
        try:
            process.wait_for("is ready at", timeout_s)
            httpx.get(f"{url}/health", timeout=30).raise_for_status()
            yield Server(url, log, time.monotonic() - began, process.popen.pid)
        finally:
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.popen.pid, signal.SIGKILL)
