"""Times a server's start and measures its memory.

python -m benchmarks.start demo --beside ../older-checkout
python -m benchmarks.start weights /some/disk/glm-random
"""

import argparse
import contextlib
import functools
import hashlib
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import httpx
import psutil

from benchmarks.common import RELEASED, nvidia_smi
from stages.checkpoint import Checkpoint
from stages.families import open_model
from tests.support.measuring import PROMPT, show
from tests.support.paths import ROOT
from tests.support.servers.ray_serve import SERVE_ON_PORT, Process, Server, free_port, quiet_environment

SETTLE_S = 3


@contextlib.contextmanager
def started(checkout: Path, settings: Sequence[str], **environment: str) -> Iterator[Server]:
    """Runs `serve run graph:app` on a checkout's code, and times it until `/health` answers 200."""
    port = free_port()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
        environment = quiet_environment(Path(home)) | {"PYTHONPATH": path, "XDG_DATA_HOME": home} | environment
        del environment["RAY_enable_worker_prestart"]  # the tests' own setting
        command = [sys.executable, "-c", f"import os; os.chdir({str(checkout)!r}); {SERVE_ON_PORT % port}"]
        log, url, began = Path(home, "serve.log"), f"http://127.0.0.1:{port}", time.monotonic()
        process = Process([*command, "run", "graph:app", *settings], environment, log)
        try:
            process.wait_for("is ready at", 900)
            httpx.get(f"{url}/health", timeout=30).raise_for_status()
            yield Server(url, log, time.monotonic() - began, process.popen.pid)
        finally:
            process.kill()


def usage(server: Server, *, each_process: bool = False) -> dict[str, float]:
    """The PSS and the CPU time of all the server's processes. PSS divides a shared page among those that map it."""
    totals, first = {"pss_mb": 0.0, "cpu_s": 0.0}, psutil.Process(server.pid)
    for process in (first, *first.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            own = {"pss_mb": process.memory_full_info().pss / 1e6, "cpu_s": sum(process.cpu_times()[:4])}
            totals = {key: totals[key] + own[key] for key in totals}
            if each_process:
                show("  " + " ".join(Path(word).name for word in process.cmdline()[:3])[:60].strip(), **own)
    return totals


def picture_digest(server: Server, side: int) -> str:
    body = {"prompt": PROMPT, "size": f"{side}x{side}", "num_inference_steps": 4, "seed": 0}
    reply = httpx.post(f"{server.url}/v1/images/generations", json=body, timeout=600).raise_for_status()
    return hashlib.sha256(reply.json()["data"][0]["b64_json"].encode()).hexdigest()[:16]


def time_demo(args: argparse.Namespace) -> None:
    """Alternates the checkouts. Memory is also read after a picture and a sentence, and after word timestamps."""
    checkouts = [ROOT, *([args.beside.resolve()] if args.beside else [])]
    runs: dict[Path, list[dict[str, float]]] = {checkout: [] for checkout in checkouts}
    for checkout in checkouts * args.repeats:
        with started(checkout, args.set) as server:
            time.sleep(SETTLE_S)
            figures = {"start_s": server.start_s, **usage(server, each_process=args.processes)}
            picture_digest(server, 256)
            for name, timestamps in (("pss_after_requests_mb", False), ("pss_after_timestamps_mb", True)):
                speech = {"input": PROMPT, "voice": "alloy", "word_timestamps": timestamps}
                httpx.post(f"{server.url}/v1/audio/speech", json=speech, timeout=600).raise_for_status()
                figures[name] = usage(server, each_process=args.processes and timestamps)["pss_mb"]
            runs[checkout].append(figures)
        show(str(checkout), **runs[checkout][-1])
    medians = [{key: statistics.median(run[key] for run in each) for key in each[0]} for each in runs.values()]
    if args.beside:
        show("ratio of the medians", **{key: medians[0][key] / medians[1][key] for key in medians[0]})


def write_part(checkpoint: Checkpoint, part: str, folder: Path) -> None:
    """Saves random weights at the sizes that the part's config gives, in bfloat16 if there is a GPU."""
    import diffusers
    import torch
    import transformers

    from stages.contract import StageOptions
    from stages.execution.runtime import Runtime

    library, name = checkpoint.read("model_index.json")[part]
    kind = getattr(diffusers if library == "diffusers" else transformers, name)
    runtime = Runtime(StageOptions(checkpoint, gpu=torch.cuda.is_available()))
    runtime.load(kind, part).save_pretrained(folder / part, max_shard_size="5GB")


def write_checkpoint(model: str, folder: Path) -> None:
    """Each part of a diffusers pipeline is written by a process of its own, which then gives the GPU's memory back."""
    checkpoint = open_model(model, dummy=True).checkpoint
    partial = shutil.copytree(checkpoint.path("."), f"{folder}.partial", dirs_exist_ok=True)
    parts = [file.parent.name for file in checkpoint.path(".").glob("*/config.json")]
    with ProcessPoolExecutor(len(parts), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(functools.partial(write_part, checkpoint, folder=Path(partial)), parts))
    os.rename(partial, folder)


def time_weights(args: argparse.Namespace) -> None:
    """Starts with an empty kernel cache and then with what that start left, and compares one seeded picture."""
    if not args.folder.exists():
        write_checkpoint(args.model, args.folder)
    size = sum(file.stat().st_size for file in args.folder.rglob("*.safetensors"))
    show("checkpoint", gb=size / 1e9, gpu=nvidia_smi("name") or "CPU", cores=len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as cache:
        for name in ("first start", *["later start"] * args.repeats):
            with started(ROOT, [f"model={args.folder.resolve()}", *args.set], XDG_CACHE_HOME=cache) as server:
                show(name, start_s=server.start_s, **usage(server), picture=picture_digest(server, args.side))
                if args.log:
                    print(server.log.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(required=True)
    demo = modes.add_parser("demo", help="the server with no arguments")
    demo.add_argument("--beside", type=Path, help="a checkout of another commit, to compare with")
    demo.add_argument("--processes", action="store_true", help="list each process")
    weights = modes.add_parser("weights", help="a model's first and second start, from random weights on disk")
    weights.add_argument("folder", type=Path, help="where the checkpoint is written, unless it is there already")
    weights.add_argument("--model", default=RELEASED, help="only its configs are read")
    weights.add_argument("--side", type=int, default=1024)
    weights.add_argument("--log", action="store_true", help="print the server's console")
    for mode, run, repeats in ((demo, time_demo, 3), (weights, time_weights, 1)):
        mode.add_argument("--repeats", type=int, default=repeats)
        mode.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="arguments as for the server")
        mode.set_defaults(run=run)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
