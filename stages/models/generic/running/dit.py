"""The stage that runs the pipeline's own `__call__`, with the denoiser's weights."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from torch import nn

from stages.contract import Job, StageOptions
from stages.errors import BadRequest
from stages.models.generic.info import DIT
from stages.models.generic.loading.pipelines import Pipelines, is_scheduler
from stages.models.generic.messages import PipelineCall
from stages.models.generic.running.media import encode_file
from stages.models.generic.running.pipeline_run import Decoded, PipelineRun, intercept_forward, intercept_steps
from stages.models.generic.running.previews import PreviewingRun
from stages.models.generic.running.rollout_run import RolloutRun
from stages.models.generic.running.session import Session
from stages.models.generic.running.speedups import apply_speedups
from stages.models.generic.running.updater import PipelineUpdater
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
        self.pipelines = pipelines = Pipelines(self.runtime, DIT)
        self.updater: PipelineUpdater = PipelineUpdater(pipelines, self.runtime, DIT)
        apply_speedups(pipelines.denoisers, self.runtime)
        for model in (*pipelines.denoisers, *pipelines.controlnets.values()):
            intercept_forward(model)
        self.sessions: set[Session] = set()
        self.encoders = ThreadPoolExecutor(2)
        self._saved: list[tuple[nn.Module, dict[str, Any]]] = []

    def rehearse(self) -> None:
        if self.pipelines.unsplit_reason:
            log.warning(self.pipelines.unsplit_reason)
            models = (each for each in vars(self.pipelines.main).values() if isinstance(each, nn.Module))
            self._saved = [(module, _attributes(vars(module))) for model in models for module in model.modules()]

    def open(self, message: PipelineCall) -> PipelineJob:
        if message.rollout and message.rollout.generator_device != "cpu" and not self.runtime.gpu:
            raise BadRequest("generator_device", "this server's denoiser runs on the CPU")
        pixels = math.prod(message.delivery.frame.canvas) * (message.delivery.frames or 1)
        return PipelineJob(message=message, total=message.steps, step_cost=pixels)

    def has_room(self, job: PipelineJob) -> bool:
        return len(self.sessions) < (1 if self.pipelines.unsplit_reason else MAX_STARTED)

    def start(self, job: PipelineJob) -> None:
        if self.pipelines.unsplit_reason:  # inner pipelines use the checkpoint's schedulers, and not copies
            for scheduler in filter(is_scheduler, self.pipelines.components.values()):
                intercept_steps(scheduler)
        call = job.message
        kind = RolloutRun if call.rollout else PreviewingRun if call.previews else PipelineRun
        job.session = Session(lambda own: kind(call, self.pipelines, self.runtime, own).run(), call.seed, self.runtime)
        job.skipped = job.session.skipped
        self.sessions.add(job.session)

    def step(self, jobs: Sequence[PipelineJob]) -> None:
        for job in jobs:
            session = job.session
            assert session is not None
            self.use_weights(job.message.weights)
            try:
                session.advance(job.input_queue.popleft() if session.waiting_for else None)
            except BadRequest as error:  # if it were raised, a replica with several ranks would end
                job.fail(error)
                continue
            self.runtime.synchronize()  # or progress and cancellation would run ahead of the GPU
            job.needs_input = session.waiting_for is not None
            job.done = job.total if session.coroutine.finished else min(session.steps, job.total - 1)
            for output in (*session.outputs, *filter(None, [session.waiting_for])):
                job.outputs.append(
                    self.encoders.submit(encode_file, *output) if isinstance(output, Decoded) else output
                )
            session.outputs.clear()

    def release(self, job: PipelineJob) -> None:
        if job.session:
            job.session.coroutine.close()
            self.sessions.discard(job.session)
        # A pipeline that changes its models undoes that at the end of its call, which a cancelled call never reaches.
        if self._saved:
            self.updater.unload_loras()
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
