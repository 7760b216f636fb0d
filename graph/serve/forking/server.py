"""The fork servers' process, which `ForkServers` starts. The names of the stages' modules come on standard input.

A server forks only if the result is as good as a new process. Otherwise it hangs up, and the launcher starts one.
"""

import contextlib
import ctypes
import functools
import gc
import importlib
import json
import os
import resource
import runpy
import signal
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

# A fork can use neither its parent's threads nor CUDA, once its parent has initialised that.
WHILE_IMPORTING = {
    "OMP_NUM_THREADS": "1",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # Serve imports pandas and pyarrow if they are installed
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # `torch.cuda.is_available` then calls `torch.cuda.device_count`
}
# What Ray, its shell and `devices` set for a worker. These are read after the fork.
READ_LATER = {"_", "SHLVL", "PWD", "OLDPWD", "CUDA_VISIBLE_DEVICES", "SPT_NOENV", "PYTHONBREAKPOINT"}
READ_LATER |= {"RAY_JOB_ID", "RAY_NODE_ID", "RAY_RAYLET_PID", "RAY_LD_PRELOAD_ON_WORKERS"}
DRIVER = Path("/dev/nvidiactl")
PR_SET_PDEATHSIG = 1


def end_with_parent(parent: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)


def import_all(modules: Iterable[str], context: contextlib.AbstractContextManager[None]) -> None:
    before = {name: os.environ.get(name) for name in WHILE_IMPORTING}
    os.environ.update(WHILE_IMPORTING)
    with context:
        for module in modules:
            with contextlib.suppress(Exception):  # the worker that needs it imports it again, and reports the error
                importlib.import_module(module)
    set_environment(before)
    gc.freeze()  # a collection would write to every object, and so give each worker its own copy of their pages


def set_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@functools.cache
def ask_child(question: Callable[[], int]) -> int:
    """The answer is the child's exit status, and so is under 256. It is zero if the child fails."""
    if child := os.fork():
        return max(0, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    try:
        os._exit(question())
    finally:
        os._exit(0)


@contextlib.contextmanager
def querying_gpus_elsewhere() -> Iterator[None]:
    """On import, diffusers counts the GPUs and bitsandbytes reads their capability. Each opens the driver for good.

    A module may keep these functions, and call them in a worker.
    """
    if not DRIVER.exists():
        yield
        return
    cuda, server = importlib.import_module("torch.cuda"), os.getpid()
    device_count, get_device_capability = cuda.device_count, cuda.get_device_capability

    def count() -> int:
        return ask_child(device_count) if os.getpid() == server else int(device_count())

    def common_capability() -> int:
        """Zero if the GPUs differ, since the answer would then depend on which one a worker gets."""
        (major, minor), *others = set(map(get_device_capability, range(device_count())))
        return 0 if others else int(10 * major + minor)

    def capability(device: Any = None) -> Any:
        common = os.getpid() == server and ask_child(common_capability)
        return divmod(common, 10) if common else get_device_capability(device)

    with mock.patch.multiple(cuda, device_count=count, get_device_capability=capability):
        yield


def reason_not_to_fork() -> str | None:
    """Native threads count too: a fork of a process that has used OpenMP hangs in its first parallel operation."""
    if any(os.path.realpath(file) == str(DRIVER) for file in Path("/proc/self/fd").iterdir()):
        return "initialised CUDA or NVML"
    return "started a thread" if len(os.listdir("/proc/self/task")) > 1 else None


def serve(listener: socket.socket, environment: Mapping[str, str]) -> None:
    """Returns only in a fork, which has become the worker. `environment` is the one that the imports saw."""
    if reason := reason_not_to_fork():
        print(f"Each replica will import its libraries itself, as an import {reason}", file=sys.stderr, flush=True)
        os._exit(0)
    while True:
        with listener.accept()[0] as launcher, contextlib.ExitStack() as stack:
            try:
                streams = socket.recv_fds(launcher, 1, 3)[1]
                for stream in streams:
                    stack.callback(os.close, stream)
                request = json.load(stack.enter_context(launcher.makefile("rb")))
            except (OSError, ValueError):
                continue
            wanted = request["environment"]
            changes = {name: wanted.get(name) for name, _ in wanted.items() ^ environment.items()}
            if own := ", ".join(sorted(changes.keys() - READ_LATER)):
                print(f"A worker will import its libraries itself, as it has its own {own}", file=sys.stderr)
            elif fork():
                listener.close()
                become_worker(request, streams, changes)
                try:
                    launcher.send(b"\0")
                except OSError:  # Ray has given up on this worker
                    os._exit(1)
                return


def fork() -> bool:
    """Whether this is the child."""
    sys.stdout.flush()
    return os.fork() == 0


def become_worker(request: dict[str, Any], streams: list[int], changes: Mapping[str, str | None]) -> None:
    os.setpgid(0, 0)  # when a worker ends, Ray kills its whole process group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.chdir(request["folder"])
    set_environment(changes)
    resource.setrlimit(resource.RLIMIT_NOFILE, request["open_files"])
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(request["oom_score_adj"])
    if numpy_random := sys.modules.get("numpy.random"):  # Python's own generator is seeded again by the fork
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    sys.argv[:] = request["argv"]
    gc.enable()


def main() -> None:
    parent, descriptors, modules, sys.path[:] = json.loads(sys.argv[1])
    listener, for_stages = (socket.socket(fileno=each) for each in descriptors)
    environment = dict(os.environ)
    end_with_parent(parent)
    gc.disable()
    import_all(modules, contextlib.nullcontext())
    parent = os.getpid()
    if fork():
        end_with_parent(parent)
        listener.close()
        listener = for_stages
        import_all(sys.stdin.read().split(), querying_gpus_elsewhere())
    else:
        for_stages.close()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps the workers
    serve(listener, environment)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
