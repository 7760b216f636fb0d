"""An image model whose stages only sleep. It imports no torch.

    serve run tests.support.servers.sleeping_stages:app dit_step_s=0.1

Its picture is always 16x16, and depends on the request and on what each stage gave the next.
"""

import hashlib
import io
import os
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from ray.serve import Application

from graph.config.load import load_config
from graph.runtime.served_models import ServedModels
from stages.checkpoint import Checkpoint
from stages.contract import Feeds, ImageTask, Job, Model, Stage, StageOptions, Stages, StageSpec
from stages.messages import ImageRequest, Picture, Usage
from stages.sizes import Size, Sizes

AR_STEPS = 4
TIMES = ("ar_s", "dit_step_s", "vae_s", "load_s")


@dataclass(frozen=True)
class Times(Checkpoint):
    ar_s: float = 0.0  # for a batch
    dit_step_s: float = 0.0  # at 1024x1024, and in proportion to the area
    vae_s: float = 0.0
    load_s: float = 0.0


@dataclass(kw_only=True, eq=False)
class SleepJob(Job):
    request: ImageRequest
    digest: bytes


def cost(request: ImageRequest) -> float:
    return request.steps * request.frame.canvas.width * request.frame.canvas.height / 1024**2


class SleepingStage(Stage[SleepJob]):
    """The prompt `raise in dit` fails that stage's step, and `exit in dit` ends its process.

    With `repeat in dit until PATH`, that stage repeats the job's last step until the file exists.
    """

    name: str

    def __init__(self, options: StageOptions) -> None:
        assert isinstance(options.checkpoint, Times)
        self.times, self.device_name = options.checkpoint, "cuda" if options.gpu else "cpu"
        time.sleep(self.times.load_s)

    def open(self, message: tuple[ImageRequest, bytes]) -> SleepJob:
        return SleepJob(request=message[0], digest=message[1])

    def advance(self, jobs: Sequence[SleepJob], seconds: float) -> None:
        if seconds:
            time.sleep(seconds)
        for job in jobs:
            if job.request.prompt == f"exit in {self.name}":
                os._exit(1)
            if job.request.prompt == f"raise in {self.name}":
                raise ArithmeticError("as asked")
            _, repeats, path = job.request.prompt.partition(f"repeat in {self.name} until ")
            if repeats and job.done + 1 == job.total and not os.path.exists(path):
                continue
            job.digest, job.done = hashlib.sha256(job.digest + self.name.encode()).digest(), job.done + 1
            if job.done == job.total:
                job.outputs.append(self.output(job))

    def output(self, job: SleepJob) -> Any:
        return job.digest


class Ar(SleepingStage):
    name = "ar"

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.max_batch = options.max_num_seqs

    def open(self, message: tuple[ImageRequest, bytes]) -> SleepJob:
        return SleepJob(request=message[0], digest=message[1], total=AR_STEPS)

    def step(self, jobs: Sequence[SleepJob]) -> None:
        self.advance(jobs, self.times.ar_s / AR_STEPS)
        for job in jobs:
            job.usage = Usage(text=1, output=job.done)


class Dit(SleepingStage):
    name = "dit"

    def open(self, message: tuple[ImageRequest, bytes]) -> SleepJob:
        request, digest = message
        return SleepJob(request=request, digest=digest, total=request.steps, step_cost=cost(request) / request.steps)

    def step(self, jobs: Sequence[SleepJob]) -> None:
        self.advance(jobs, self.times.dit_step_s * jobs[0].step_cost)


class Vae(SleepingStage):
    name = "vae"

    def step(self, jobs: Sequence[SleepJob]) -> None:
        self.advance(jobs, self.times.vae_s)

    def output(self, job: SleepJob) -> Picture:
        buffer = io.BytesIO()
        Image.frombytes("RGB", (16, 16), hashlib.shake_128(job.digest).digest(768)).save(buffer, "png")
        return Picture(buffer.getvalue())


async def image_flow(request: ImageRequest, stages: Stages) -> AsyncIterator[Picture]:
    tokens = await stages.call("ar", (request, f"{request.seed} {request.frame.size} {request.prompt}".encode()))
    async for latents in stages.stream("dit", (request, tokens)):
        yield await stages.call("vae", (request, latents))


def _check(request: ImageRequest) -> None:
    """It can make anything."""


def _feeding(message: tuple[ImageRequest, bytes]) -> float:
    return cost(message[0])


def served(**times: Any) -> ServedModels:
    defaults = {"num_inference_steps": 4, "guidance_scale": 1.0, "temperature": 1.0, "top_p": 1.0, "top_k": 0}
    task = ImageTask(image_flow, _check, Sizes(Size(1024, 1024), 32, (32, 2048), (32, 2048), 4, 2048**2), defaults)
    stages = (
        StageSpec(
            "ar", "tests.support.servers.sleeping_stages:Ar", 23, ("max_num_seqs",), feeds=Feeds("dit", _feeding)
        ),
        StageSpec("dit", "tests.support.servers.sleeping_stages:Dit", 16),
        StageSpec("vae", "tests.support.servers.sleeping_stages:Vae", 6),
    )
    model = Model(Times("sleepy", None, False, (), **times), stages, images=task, about="Its stages only sleep.")
    return ServedModels({"sleepy": model}, {"speech": "this server has no speech model"})


def app(args: dict[str, Any]) -> Application:
    """`args` may hold the fields of `Times` and those of `graph:app`."""
    from graph.ingress import build  # here, since each stage's replica imports this module and needs none of the API
    from graph.serve import local_ray

    config = load_config({key: value for key, value in args.items() if key not in TIMES})
    local_ray.start_for_serve_run()
    return build(config, served(**{key: float(args[key]) for key in TIMES if key in args}))
