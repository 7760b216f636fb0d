"""Fork servers for a local Ray: libraries are imported once, and Ray's workers share them copy-on-write.

Ray runs `launcher.py` as each worker's `py_executable`. That asks `server.py` for a fork, and starts a plain Python
if it cannot have one. This module is the driver's side.
"""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

HERE = Path(__file__).parent
SWITCH = "STAGEGRAPH_FORK_WORKERS"
# As Ray starts a worker. Bash drops variables such as a virtual environment's PS1, and both sides must have the same.
THROUGH_BASH = ("bash", "-c", 'exec "$@"', "bash")


class ForkServers:
    """One server has imported `modules`, for Serve's own actors and the ingress. Its child adds the stages'."""

    def __init__(self, modules: Iterable[str], environment: Mapping[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="stagegraph-")  # only this user may enter it
        with contextlib.ExitStack() as stack:
            listeners = [
                stack.enter_context(socket.create_server(self._address(stages), family=socket.AF_UNIX)).fileno()  # type: ignore[arg-type]
                for stages in (False, True)
            ]
            settings = json.dumps([os.getpid(), listeners, list(modules), sys.path])
            self._process = subprocess.Popen(
                [*THROUGH_BASH, sys.executable, "-P", HERE / "server.py", settings],
                env=environment,
                stdin=subprocess.PIPE,
                pass_fds=listeners,
                start_new_session=True,  # Ctrl-C is for the driver, which drains first
            )

    def import_stages(self, modules: Iterable[str]) -> None:
        """Only the first call counts."""
        if self._process.stdin and not self._process.stdin.closed:
            with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
                pipe.write(" ".join(modules).encode())

    def runtime_env(self, *, stages: bool) -> dict[str, str]:
        command = [sys.executable, "-I", "-S", str(HERE / "launcher.py"), self._address(stages)]
        return {"py_executable": shlex.join(command)}

    def close(self) -> None:
        """The workers that were forked go on."""
        self._process.kill()
        self._process.communicate()
        self._folder.cleanup()

    def _address(self, stages: bool) -> str:
        return f"{self._folder.name}/{'stages' if stages else 'base'}"


def start(modules: Iterable[str], environment: Mapping[str, str]) -> ForkServers | None:
    """None where forking is switched off or unsafe, or if the temporary folder's path is too long for a socket."""
    if sys.platform == "linux" and environment.get(SWITCH) != "0":
        with contextlib.suppress(OSError):
            return ForkServers(modules, environment)
    return None
