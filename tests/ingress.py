"""The API in a process that can be killed, before a model whose video depends on all of its request.

A prompt that begins with `wait` does so until the file `go` is in its folder. `crash` waits too, and then kills the
process. Each run adds its prompt to the file `runs`.
"""

import asyncio
import contextlib
import dataclasses
import json
import multiprocessing
import os
import signal
import socket
import sys
import zlib
from pathlib import Path

import httpx
import numpy as np
import uvicorn

from graph.api import create_app, video_jobs
from graph.config import load_config
from graph.lineup import Lineup
from stages.batching import StepLoop
from stages.video.messages import Video
from stages.video.mp4 import Mp4Writer
from tests.filming import STAND_IN, Worker

FORKS = multiprocessing.get_context("forkserver")  # so that only the first server pays for the imports
FORKS.set_forkserver_preload(["tests.ingress", "graph.storage.store"])


def serve(listener, folder, settings):
    async def film(request, stages):
        with (folder / "runs").open("a") as runs:
            print(request.prompt, file=runs)
        await stages.call("core", ("", request.steps))
        while request.prompt.startswith(("wait", "crash")) and not (folder / "go").exists():
            await asyncio.sleep(0.02)
        if request.prompt == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        pixels = request.source.frames if request.source else request.first_frame
        words = repr(dataclasses.replace(request, source=None, first_frame=None, fps=float(request.fps))).encode()
        random = np.random.default_rng(zlib.crc32(words + (b"" if pixels is None else pixels.tobytes())))
        writer = Mp4Writer(size := request.frame.size, request.fps)
        writer.add(random.integers(0, 256, (request.frames, size.height, size.width, 3), np.uint8))
        yield Video(writer.finish(), size, request.frames, request.fps)

    os.environ["XDG_DATA_HOME"] = str(folder / "data")
    video_jobs.REST_S, video_jobs.POLL_S, video_jobs.WAIT_FOR_ROOM_S = 0.005, 0.1, settings.pop("wait_for_room_s", 30)
    model = dataclasses.replace(STAND_IN, video=dataclasses.replace(STAND_IN.video, flow=film))
    lineup = Lineup({settings.pop("name", "stand-in"): model}, {"speech": "none"})
    links = {name: StepLoop(lambda: Worker(None)) for name in ("core", "vae")}
    app = create_app(lineup, links, load_config({"job_lease_s": 0.5, **settings}))
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


@contextlib.contextmanager
def ingress(folder, **settings):
    """A client, with the server in `process`. The end of the block is a kill -9."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process, url = FORKS.Process(target=serve, args=(listener, folder, settings)), address(listener)
        process.start()
    try:
        with httpx.Client(base_url=url, timeout=60) as client:
            client.process = process
            yield client
    finally:
        process.kill()
        process.join()


def address(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2]), json.loads(sys.argv[3]))
