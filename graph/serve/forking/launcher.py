"""Stands in for Python in a worker's command: `launcher.py SOCKET SCRIPT ARGUMENTS...`.

It runs without site-packages, and exits once a fork of the server at SOCKET runs the script.
"""

import contextlib
import json
import os
import resource
import socket
import sys


def forked(address: str, argv: list[str]) -> bool:
    """Sends what a child of this process would inherit, and waits until the server has finished its imports."""
    request = {"argv": argv, "environment": dict(os.environ), "folder": os.getcwd()}
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as server, open("/proc/self/oom_score_adj") as oom:
        inherited = {"open_files": resource.getrlimit(resource.RLIMIT_NOFILE), "oom_score_adj": oom.read()}
        server.connect(address)
        socket.send_fds(server, [b"\0"], [0, 1, 2])
        server.sendall(json.dumps(request | inherited).encode())
        server.shutdown(socket.SHUT_WR)
        return bool(server.recv(1))
    return False


if __name__ == "__main__" and not forked(sys.argv[1], sys.argv[2:]):
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
