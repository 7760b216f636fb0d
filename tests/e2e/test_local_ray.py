"""How `serve run graph:app` and `stagegraph serve` start Ray on one machine."""

import contextlib
import ipaddress
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.api_client import GENERATIONS, QUICK, generate_image, wait_until
from tests.support.paths import ROOT
from tests.support.servers.ray_serve import SERVE_ON_PORT, Process, free_port, quiet_environment, serving

# Runs a command up to the point where Ray would start its first process, and prints what it was about to do.
DRY_RUN = """
import json, os, sys
from unittest import mock
import ray
from ray._private import node, services
from ray.serve.scripts import cli
from stagegraph.__main__ import main

def report(self, ray_params, head, **_):
    seen = {"starts": head, "environment": dict(os.environ)}
    if head:
        stand_in = mock.MagicMock(**{"get_log_file_names.return_value": (None, None)})
        type(self).start_api_server(stand_in, include_dashboard=ray_params.include_dashboard, raise_on_failure=False)
        seen |= {"dashboard": dashboard.called, "metrics_port": ray_params.metrics_export_port}
        seen["address"] = ray.util.get_node_ip_address()
    else:
        seen["address"] = ray_params.gcs_address
    print(json.dumps(seen), flush=True)
    os._exit(0)

node.Node.__init__ = report
services.start_api_server = dashboard = mock.Mock(return_value=("", None))
services.node_ip_address_from_perspective = lambda _=None: "127.0.0.2"  # stands for the address on a network
main(sys.argv[2:]) if sys.argv[1] == "stagegraph" else cli(sys.argv[2:])
"""
SLEEPING = "tests.support.servers.sleeping_stages:app"
SERVE_RUN, SMALL = ["serve", "run", "graph:app"], ["num_gpus=0", "speech_model=none"]


def dry_run(home, *words, **environment):
    """With none of the settings that keep Ray quiet. No process of Ray starts, and no socket is opened to one."""
    prefixes = ("RAY_", "GLOO_", "NCCL_", "VLLM_", "ORT_", "HF_HUB_DISABLE")
    plain = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    plain |= {"HOME": str(home), "RAY_TMPDIR": str(home), "RAY_AUTH_TOKEN": "0" * 64, **environment}
    done = subprocess.run([sys.executable, "-c", DRY_RUN, *words, *SMALL], cwd=ROOT, env=plain, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("command", ["serve run", "stagegraph serve"])
def test_each_command_keeps_ray_private_by_itself(command, tmp_path):
    port = free_port()
    words = (
        [*SERVE_RUN, f"--metrics-export-port={port}"]
        if command == "serve run"
        else [*command.split(), f"--port={port}"]
    )
    seen = dry_run(tmp_path, *words, RAY_USAGE_STATS_ENABLED="1", NCCL_SOCKET_IFNAME="eth0")
    assert (seen["starts"], seen["address"]) == (True, "127.0.0.1")
    assert not seen["dashboard"]  # the process that asks the clouds' metadata addresses, and sends usage reports
    assert seen["metrics_port"] == (port if command == "serve run" else None)
    expected = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "ORT_DISABLE_TELEMETRY": "1"}
    expected |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    assert {name: seen["environment"].get(name) for name in expected} == expected


@pytest.mark.parametrize("how", ["flag", "started", pytest.param("variable", marks=pytest.mark.long)])
def test_serve_run_joins_a_cluster_that_was_named_or_started(how, tmp_path):
    address = f"127.0.0.2:{free_port()}"
    if how == "started":
        (tmp_path / "ray").mkdir()
        (tmp_path / "ray/ray_current_cluster").write_text(address)
    flags, environment = (
        [f"--address={address}"] * (how == "flag"),
        {"RAY_ADDRESS": address} if how == "variable" else {},
    )
    seen = dry_run(tmp_path, *SERVE_RUN, *flags, **environment)
    assert (seen["starts"], seen["address"]) == (False, address)
    assert not {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME"} & seen["environment"].keys()


def assert_all_on_loopback(pid):
    """Of a process and all below it: each TCP socket that listens, each UDP socket, and each peer."""
    listening, outside = {}, []
    for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            name = " ".join(process.cmdline()[:3])
            for each in process.net_connections("inet"):
                if each.status in (psutil.CONN_LISTEN, psutil.CONN_NONE):
                    listening.setdefault(name, []).append(each.laddr)
                for end in filter(None, (each.laddr, each.raddr)):
                    address = ipaddress.ip_address(end.ip)
                    if not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
                        outside.append((name, each.status, end))
    assert outside == []
    for part in ("raylet", "gcs_server", "DashboardAgent", "RuntimeEnvAgent", "default:ingress", "ServeController"):
        assert any(part in name for name in listening), (part, list(listening))
    replicas = [ports for name, ports in listening.items() if "ServeReplica" in name]
    assert len(replicas) >= 2
    assert all(len(ports) >= 2 for ports in replicas)  # Ray's own port, and Serve's for gRPC


def test_the_usual_server_is_on_loopback(server, client):
    assert client.get("/v1/models", headers={"host": "app.example"}).status_code == 403
    assert_all_on_loopback(server.pid)


def test_the_usual_server_forks_its_workers_and_only_its_stages_have_torch(server):
    processes = psutil.Process(server.pid).children(recursive=True)
    replicas = {each.cmdline()[0]: each for each in processes if "ServeReplica" in "".join(each.cmdline()[:1])}
    assert len(replicas) >= 4
    for name, replica in replicas.items():
        assert "forking/server.py" in " ".join(replica.parent().cmdline()), name
        assert any("libtorch" in each.path for each in replica.memory_maps()) == ("ingress" not in name), name


def listeners(server):
    """The processes that listen on the API's port."""
    port, found = httpx.URL(server.url).port, []
    for process in psutil.Process(server.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if any((each.status, each.laddr.port) == (psutil.CONN_LISTEN, port) for each in process.net_connections()):
                found.append(process)
    return found


def test_the_usual_ingress_listens_itself_and_passes_on_a_requests_id(server, client):
    assert ["default:ingress" in each.cmdline()[0] for each in listeners(server)] == [True]
    assert client.post(GENERATIONS, json=QUICK, headers={"x-request-id": "direct-1"}).status_code == 200
    wait_until(lambda: "direct-1 -- Stage tiny/vae ran" in server.log.read_text(), 20)
    assert client.get("/-/routes").json() == {"/": "default"}


@pytest.mark.long
@pytest.mark.parametrize("count", [1, 2])
def test_a_direct_ingress_that_dies_is_replaced_on_the_same_port(count):
    with serving("num_gpus=0", f"ingress_replicas={count}", target=SLEEPING) as server:
        with httpx.Client(base_url=server.url) as api:
            before, old = generate_image(api), listeners(server)
            assert len(old) == count
            for process in old:
                process.kill()
        wait_until(lambda: len(set(listeners(server)) - set(old)) == count)
        with httpx.Client(base_url=server.url) as api:
            assert generate_image(api) == before


@pytest.mark.long
def test_a_route_prefix_keeps_the_proxy(tmp_path):
    port = free_port()
    words = [sys.executable, "-c", SERVE_ON_PORT % port, "run", "--route-prefix=/api", SLEEPING, "num_gpus=0"]
    server = Process(words, quiet_environment(tmp_path), tmp_path / "log")
    try:
        server.wait_for("is ready at")
        assert [httpx.get(f"http://127.0.0.1:{port}{at}/health").status_code for at in ("/api", "")] == [200, 404]
    finally:
        server.kill()


@pytest.mark.long
def test_serve_run_does_not_share_its_port_with_another_server(tmp_path):
    with socket.create_server(("127.0.0.1", port := free_port()), reuse_port=True):
        words = [sys.executable, "-c", SERVE_ON_PORT % port, "run", "graph:app", *SMALL]
        server = Process(words, quiet_environment(tmp_path), tmp_path / "log")
        try:
            assert server.popen.wait(100) == 1
        finally:
            server.kill()
    assert f"stagegraph: cannot listen on 127.0.0.1:{port}" in server.log.read_text()


def test_the_console_shows_each_stages_phases_before_the_address(server):
    start, _, _ = server.log.read_text().partition(f"is ready at {server.url}")
    for stage in ("ar", "dit", "vae"):
        assert re.findall(rf"Stage tiny/{stage} is (?!still)(.+)", start) == ["loading", "warming up", "ready on cpu"]
    assert not re.search("taken more than|RoutePattern|RayDeprecationWarning|is_nil", start)


@pytest.mark.long
@pytest.mark.parametrize("command", ["serve run", "stagegraph serve"])
def test_every_socket_is_on_loopback(command, checkpoint, tmp_path):
    """The denoiser has two ranks, which have sockets of their own."""
    port, environment = free_port(), quiet_environment(tmp_path)
    del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    words = ["-m", "stagegraph", "serve", f"--port={port}"]
    words = ["-c", SERVE_ON_PORT % port, "run", "graph:app"] if command == "serve run" else words
    settings = [f"model={checkpoint}", "num_gpus=0", "cfg_parallel_size=2"]
    server = Process([sys.executable, *words, *settings], environment, tmp_path / "log")
    try:
        server.wait_for(f"{'stagegraph is ' * (command != 'serve run')}ready at", 280)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as api:
            assert generate_image(api).size == (64, 64)
            for foreign in ({"origin": "https://app.example"}, {"host": "app.example"}):
                assert api.get("/v1/models", headers=foreign).status_code == 403
        assert_all_on_loopback(server.popen.pid)
    finally:
        server.kill()


def with_agents_that(statement, home):
    """An environment in which each of Ray's agents first runs a statement."""
    is_agent = "any(word.endswith(('dashboard/agent.py', 'agent/main.py')) for word in sys.orig_argv)"
    (home / "sitecustomize.py").write_text(f"import os, sys, time\nif {is_agent}: {statement}\n")
    return quiet_environment(home) | {"PYTHONPATH": os.pathsep.join([str(home), *sys.path])}


@pytest.mark.long
def test_ray_starts_though_its_agents_take_longer_than_it_would_wait(tmp_path):
    port = free_port()
    words = [sys.executable, "-c", SERVE_ON_PORT % port, "run", SLEEPING, "num_gpus=0"]
    server = Process(words, with_agents_that("time.sleep(35)", tmp_path), tmp_path / "log")
    try:
        server.wait_for("is ready at", 280)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as api:
            assert generate_image(api).size == (16, 16)
        assert_all_on_loopback(server.popen.pid)
        names = [child.name() for child in psutil.Process(server.popen.pid).children()]
        assert names.count("gcs_server") == 1  # nothing is left of the first try
    finally:
        server.kill()


@pytest.mark.long
@pytest.mark.parametrize("command", [["stagegraph", "serve"], ["ray.serve.scripts", "run", "graph:app"]])
def test_a_ray_that_cannot_start_is_reported_in_one_line(command, tmp_path):
    own = ["-m", *command, f"--port={free_port()}"]
    words = own if command[0] == "stagegraph" else ["-c", "from ray.serve.scripts import cli; cli()", *command[1:]]
    server = Process([sys.executable, *words, *SMALL], with_agents_that("os._exit(3)", tmp_path), tmp_path / "log")
    try:
        assert server.popen.wait(200) == 1
    finally:
        server.kill()
    said = server.log.read_text()
    cause, _, logs = said.splitlines()[-1].partition("; its logs are in ")
    assert cause.startswith("stagegraph: Ray did not start: its raylet exited: "), said
    assert "agent" in cause
    assert (Path(logs, "raylet.out").exists(), "Traceback" in said) == (True, False)
    print(said)


def test_serve_run_reports_a_bad_setup_in_one_line(tmp_path):
    command = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()", "run", "graph:app", "model=/nothing"]
    result = subprocess.run(command, cwd=ROOT, env=quiet_environment(tmp_path), capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == "stagegraph: model: '/nothing' is neither a folder nor a hub id"
    assert "Traceback" not in result.stderr
