"""Starts the Ray of a server on one machine, for `serve run graph:app` and `stagegraph serve` alike.

All of its sockets are on loopback, it has no dashboard, and it contacts nobody.
"""

import contextlib
import logging
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import ray
from ray import serve

from graph.serve import forking, ray_internals
from graph.serve.environment import DIRECT_INGRESS, replica_environment, wants_direct_ingress
from graph.serve.shutdown import SignalHandler
from stages.errors import BadSetup

LOCAL = "local"  # the address for which Ray starts a new instance
START_TIMEOUT_S = 120
# Ray's processes and the replicas inherit these. They replace the user's own, which are meant for clusters.
PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes the node's address 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
}
# The user's own values win over these.
DEFAULT_ENVIRONMENT = {
    DIRECT_INGRESS: "1",
    # Idle workers would never be used, as every replica has a runtime environment of its own.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_maximum_startup_concurrency": "32",  # one for each core by default, so stages would wait their turn
    "RAY_SERVE_SLOW_STARTUP_WARNING_S": str(24 * 3600),  # the stages report their own progress
    "RAY_gcs_server_port_wait_time_s": str(START_TIMEOUT_S),
    "RAY_agent_register_timeout_ms": str(START_TIMEOUT_S * 1000),
    "RAY_worker_register_timeout_seconds": str(START_TIMEOUT_S),
}
# The raylet's words when an agent has not chosen its port in time. That wait is fixed, but is skipped for a given port.
SLOW_AGENT = "Timed out waiting for file"
# Ray would hold back a line that differs from another replica's only in words with digits, until after the address.
PROGRESS_LINES = r" -- Stage \S+ is "
# These stay in Ray's log files. The last three are one warning that Serve's controller causes itself.
SERVE_INTERNAL_LINES = (
    r" -- (Got updated endpoints: |Started <ray\.serve\.|Global tracing config: )",
    r"ray/runtime_context\.py:\d+: RayDeprecationWarning",
    r"^Use get_actor_id\(\) instead",
    r"^ +not self\.actor_id\.is_nil\(\)",
)
log = logging.getLogger("ray.serve")
_fork_servers: forking.ForkServers | None = None


def prepare() -> None:
    """Starts the fork servers, whose imports can then overlap the builder's work and Ray's own start."""
    global _fork_servers
    _fork_servers = _fork_servers or forking.start(["graph.serve.replica"], _environment())


def prepare_for_serve_run() -> None:
    """A fork would not see reloaded code, or the packages and files of a runtime environment."""
    address, options = _serve_run_target()
    if address == LOCAL and not options["runtime_env"] and not ray_internals.serve_run_reloads():
        prepare()


def import_stages(modules: Iterable[str]) -> None:
    """Has these modules imported once, for all the replicas that have no variables of their own."""
    if _fork_servers:
        _fork_servers.import_stages(modules)


def stage_runtime_env() -> dict[str, str]:
    """What a replica's runtime environment needs in order to share the imports of `import_stages`."""
    return _fork_servers.runtime_env(stages=True) if _fork_servers else {}


def start_for_serve_run() -> bool:
    """`serve run` calls an application's builder first, and then starts Ray only if it is not yet up.

    Does nothing for any other caller, or if there is a cluster for the command to join.
    """
    prepare_for_serve_run()
    address, options = _serve_run_target()
    if address == LOCAL:
        start(**options)
        if wants_direct_ingress():
            serve.start(proxy_location="Disabled")  # `serve run` keeps the options of a Serve that is running
        if has_direct_ingress():
            check_port_is_free(*ray_internals.http_address())
        SignalHandler(ray_internals.serve_run_application(), owns_ray=True).install()
    return address == LOCAL


def join_for_serve_run() -> None:
    """Connects early to the cluster that `serve run` would join, if any, so that the builder can see its GPUs."""
    address, options = _serve_run_target()
    if address not in (None, LOCAL):
        ray.init(address, namespace="serve", **options)


def serve_run_will_start() -> bool:
    return _serve_run_target()[0] == LOCAL


def _serve_run_target() -> tuple[str | None, dict[str, Any]]:
    """The address and the other options for `ray.init`. There is no address unless `serve run` has yet to call it."""
    if ray.is_initialized() or (options := ray_internals.serve_run_options()) is None:
        return None, {}
    named = options.pop("address") or os.environ.get("RAY_ADDRESS")
    return named or ray_internals.started_cluster_address() or LOCAL, options


def start(**options: Any) -> None:
    """`options` are those of `ray.init`."""
    os.environ.update(_environment())
    ray_internals.filter_console(always=PROGRESS_LINES, never="|".join(SERVE_INTERNAL_LINES))
    if _fork_servers:
        options["runtime_env"] = _fork_servers.runtime_env(stages=False)
    try:
        try:
            _init({}, options)
        except ray_internals.NodeStartError as error:
            if SLOW_AGENT not in _cause(error):
                raise
            log.warning("Ray's agents are slow to start on this machine. Trying again with a longer wait.")
            _init(_free_agent_ports(), options)
    except ray_internals.NodeStartError as error:
        raise BadSetup(
            f"Ray did not start: {_cause(error)}" + f"; its logs are in {error.logs}" * bool(error.logs)
        ) from None


def has_direct_ingress() -> bool:
    """A Serve that was already running with a proxy keeps it."""
    return wants_direct_ingress() and not serve.status().proxies


def check_port_is_free(host: str, port: int) -> None:
    """Serve's proxies, and several ingress replicas, would share their port with another server without an error."""
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        advice = "`stagegraph serve` takes another --host or --port"
        raise BadSetup(f"cannot listen on {host}:{port} ({error}); {advice}") from None


def _environment() -> dict[str, str]:
    proxied = {DIRECT_INGRESS: "0"} if ray_internals.serve_run_needs_proxy() else {}
    return DEFAULT_ENVIRONMENT | dict(os.environ) | replica_environment() | PRIVATE_ENVIRONMENT | proxied


def _init(agent_ports: dict[str, int], options: dict[str, Any]) -> None:
    with ray_internals.private_node(START_TIMEOUT_S, agent_ports):
        ray.init(LOCAL, namespace="serve", include_dashboard=False, **options)


def _free_agent_ports() -> dict[str, int]:
    """Another process could take one before its agent does, so the first try lets the agents choose."""
    with contextlib.ExitStack() as stack:
        listeners = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in ray_internals.AGENT_PORTS)
        return {name: each.getsockname()[1] for name, each in zip(ray_internals.AGENT_PORTS, listeners, strict=True)}


def _cause(error: ray_internals.NodeStartError) -> str:
    """Ray's exception seldom has it. A process that gave up wrote it in its own log."""
    summary = str(error).strip().partition("\n")[0]
    logged = error.logs and _first_logged_error(error.logs)
    return f"{summary}: {logged}" if logged else summary


def _first_logged_error(logs: Path) -> str | None:
    """A line begins as in "[2026-01-01 10:00:00,000 C 71 71] (raylet) main.cc:9:"."""
    for level in "CE":  # critical, then error
        for name in ("raylet.out", "raylet.err", "gcs_server.out", "gcs_server.err"):
            with contextlib.suppress(OSError):
                text = (logs / name).read_text(errors="replace")
                if found := re.search(rf"^\[\S+ \S+ {level} \d+ \d+\] (?:\(\w+\) )?\S+ +(.+)", text, re.MULTILINE):
                    return re.sub(r".*Check failed: (\S+\(\) )?", "", found[1])[:500]
    return None
