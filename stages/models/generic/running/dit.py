"""The stage that runs the pipeline's own `__call__`, with the denoiser's weights."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from torch import nn

from stages.contract import Job, StageOptions
from stages.models.generic.info import DIT
from stages.models.generic.loading.pipelines import Pipelines, is_scheduler
from stages.models.generic.messages import Ending, PipelineCall
from stages.models.generic.running.media import encode_file
from stages.models.generic.running.session import Session, make_pausing
from stages.runtime import TorchStage

# A started job holds a thread and its tensors. More than one start, so that the denoiser has work while others wait.
MAX_STARTED = 4
log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False)
class PipelineJob(Job):
    message: PipelineCall
    session: Session | None = None


class PipelineStage(TorchStage[PipelineJob]):
    """A step runs one job's pipeline until its scheduler has taken a step, or until it calls another stage."""

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.pipelines = Pipelines(self.runtime, DIT)
        self.sessions: set[Session] = set()
        self.encoders = ThreadPoolExecutor(2)
        self._saved: list[tuple[nn.Module, dict[str, Any]]] = []

    def rehearse(self) -> None:
        template = self.pipelines.template(self.pipelines.layout.kind.__name__)
        if self.pipelines.unsplit_reason:
            log.warning(self.pipelines.unsplit_reason)
            models = (each for each in vars(template).values() if isinstance(each, nn.Module))
            self._saved = [(module, _attributes(vars(module))) for model in models for module in model.modules()]

    def open(self, message: PipelineCall) -> PipelineJob:
        pixels = math.prod(message.delivery.frame.canvas) * (message.delivery.frames or 1)
        return PipelineJob(message=message, total=message.steps, step_cost=pixels)

    def has_room(self, job: PipelineJob) -> bool:
        return len(self.sessions) < (1 if self.pipelines.unsplit_reason else MAX_STARTED)

    def start(self, job: PipelineJob) -> None:
        if self.pipelines.unsplit_reason:  # inner pipelines use the checkpoint's schedulers, and not copies
            for scheduler in filter(is_scheduler, self.pipelines.components.values()):
                make_pausing(scheduler)
        job.session = Session(job.message, self.pipelines, self.runtime)
        self.sessions.add(job.session)

    def step(self, jobs: Sequence[PipelineJob]) -> None:
        for job in jobs:
            session = job.session
            assert session is not None
            session.advance(job.input_queue.popleft() if session.waiting_for else None)
            self.runtime.synchronize()  # or progress and cancellation would run ahead of the GPU
            job.needs_input = session.waiting_for is not None
            job.done = job.total if session.coroutine.finished else min(session.steps, job.total - 1)
            if session.waiting_for:
                job.outputs.append(session.waiting_for)
            elif isinstance(result := session.coroutine.result, Ending):
                job.outputs.append(result)
            elif session.coroutine.finished:
                job.outputs.append(self.encoders.submit(encode_file, *result))

    def release(self, job: PipelineJob) -> None:
        if job.session:
            job.session.coroutine.close()
            job.session.coroutine.result = None
            self.sessions.discard(job.session)
        # A pipeline that changes its models undoes that at the end of its call, which a cancelled call never reaches.
        for module, attributes in self._saved:
            vars(module).clear()
            vars(module).update(_attributes(attributes))

    def close(self) -> None:
        while self.sessions:
            self.sessions.pop().coroutine.close()


def _attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's attributes, with its own tables of submodules and hooks."""
    return {
        name: value.copy() if name.startswith(("_modules", "_forward")) and isinstance(value, dict) else value
        for name, value in attributes.items()
    }
