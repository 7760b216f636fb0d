"""Starts `serve run graph:app` on loopback, for benchmarks and tests, and ends all that it started."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[1]
# `serve run` has no option for the port, but it joins a Serve instance that is already up.
SERVE_ON_PORT = (
    "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"  # a background job inherits it ignored
    "from ray import serve; from ray.serve import scripts; serve.start(http_options={'port': %d}); scripts.cli()"
)


@dataclass(frozen=True)
class Server:
    url: str
    log: Path
    start_s: float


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
        "GLOO_SOCKET_IFNAME": "lo",
    }


@contextlib.contextmanager
def serving(*arguments: str, timeout_s: float = 600) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        log, url, began = Path(home, "serve.log"), f"http://127.0.0.1:{port}", time.monotonic()
        command = [sys.executable, "-c", SERVE_ON_PORT % port, "run", "graph:app", *arguments]
        environment = quiet_environment(Path(home))
        with log.open("w") as sink:
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=sink, stderr=sink, start_new_session=True
            )
        try:
            while "is ready at" not in log.read_text():
                if process.poll() is not None or time.monotonic() - began > timeout_s:
                    raise RuntimeError(f"the server did not start:\n{log.read_text()[-6000:]}")
                time.sleep(0.25)
            httpx.get(f"{url}/health", timeout=30).raise_for_status()
            yield Server(url, log, time.monotonic() - began)
        finally:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
