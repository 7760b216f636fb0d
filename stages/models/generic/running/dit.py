"""The stage that runs the pipeline's own `__call__`, with the denoiser's weights."""

import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stages.contract import Job, StageOptions
from stages.errors import BadRequest, BadSetup
from stages.models.generic.compiling.rehearsal import Rehearsal
from stages.models.generic.info import DIT
from stages.models.generic.loading.pipelines import Pipelines, is_scheduler
from stages.models.generic.messages import PipelineCall
from stages.models.generic.running.media import encode_file
from stages.models.generic.running.pipeline_run import Decoded, PipelineRun, intercept_forward, intercept_steps
from stages.models.generic.running.previews import PreviewingRun
from stages.models.generic.running.rollout_run import RolloutRun
from stages.models.generic.running.session import Session
from stages.models.generic.running.speedups import apply_speedups, blocks_to_compile
from stages.models.generic.running.updater import PipelineUpdater
from stages.runtime import TorchStage

# A started job holds a thread and its tensors. More than one start, so that the denoiser has work while others wait.
MAX_STARTED = 4
log = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False)
class PipelineJob(Job):
    message: PipelineCall


class PipelineStage(TorchStage[PipelineJob]):
    """A step runs one job's pipeline until its scheduler has taken a step, or until it calls another stage."""

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.pipelines = pipelines = Pipelines(self.runtime, DIT)
        repeated = blocks_to_compile(pipelines, self.runtime)
        self.updater: PipelineUpdater = PipelineUpdater(pipelines, self.runtime, DIT, repeated)
        self.compiled = apply_speedups(pipelines, repeated, self.runtime, self.updater)
        for model in (*pipelines.denoisers, *pipelines.controlnets.values()):
            intercept_forward(model)
        self._compiles = bool(repeated)
        self.sessions: dict[PipelineJob, Session] = {}
        self.encoders = ThreadPoolExecutor(2)
        self._last_step: torch.cuda.Event | None = None
        self._saved: list[tuple[nn.Module, dict[str, Any]]] = []

    def rehearse(self) -> None:
        if self.pipelines.unsplit_reason:
            log.warning(self.pipelines.unsplit_reason)
            models = (each for each in vars(self.pipelines.main).values() if isinstance(each, nn.Module))
            self._saved = [(module, _attributes(vars(module))) for model in models for module in model.modules()]
        elif self._compiles:
            rehearsal = Rehearsal(self.pipelines, self.runtime, DIT)
            self._run_on_pipeline_thread(rehearsal.run)
            if self.updater.takes_loras:
                self.updater.load_empty_loras()
                self._run_on_pipeline_thread(rehearsal.run)
                self.updater.unload_loras()
        wants_fp8 = self.runtime.options.attention_quantization == "fp8"
        if wants_fp8 and "fp8" not in self.compiled.backend.attention_backends:
            needs = "compiled blocks on a Hopper GPU, and attention with no mask and heads of 32, 64 or 128 channels"
            raise BadSetup(f"attention_quantization: fp8 needs {needs}; use auto or none")

    def open(self, message: PipelineCall) -> PipelineJob:
        if message.rollout and message.rollout.generator_device != "cpu" and not self.runtime.gpu:
            raise BadRequest("generator_device", "this server's denoiser runs on the CPU")
        pixels = math.prod(message.delivery.frame.canvas) * (message.delivery.frames or 1)
        return PipelineJob(message=message, total=message.steps, step_cost=pixels)

    def has_room(self, job: PipelineJob) -> bool:
        return len(self.sessions) < (1 if self.pipelines.unsplit_reason else MAX_STARTED)

    def starts_early(self, job: PipelineJob) -> bool:
        """The next request's prompt is encoded while this one is denoised, unless starting it would switch weights.

        A job whose last step is already on the GPU does not count. The GPU would be idle while that job's latents
        travel to the VAE, so a further prompt is encoded then.
        """
        denoising = sum(session.steps < each.total for each, session in self.sessions.items())
        return denoising <= 1 and not self.pipelines.unsplit_reason and self.updater.has(job.message.weights)

    def start(self, job: PipelineJob) -> None:
        if self.pipelines.unsplit_reason:  # inner pipelines use the checkpoint's schedulers, and not copies
            for scheduler in filter(is_scheduler, self.pipelines.components.values()):
                intercept_steps(scheduler)
        call = job.message
        kind = RolloutRun if call.rollout else PreviewingRun if call.previews else PipelineRun
        session = Session(lambda own: kind(call, self.pipelines, self.runtime, own).run(), call.seed, self.runtime)
        self.sessions[job], job.skipped = session, session.skipped

    def step(self, jobs: Sequence[PipelineJob]) -> None:
        for job in jobs:
            session = self.sessions[job]
            self.use_weights(job.message.weights)
            try:
                session.advance(job.input_queue.popleft() if session.waiting_for else None)
            except BadRequest as error:  # if it were raised, a replica with several ranks would end
                job.fail(error)
                continue
            job.needs_input = session.waiting_for is not None
            if not job.needs_input:  # a call to another stage goes out at once
                self._wait_for_last_step()
            job.done = job.total if session.coroutine.finished else min(session.steps, job.total - 1)
            for output in (*session.outputs, *filter(None, [session.waiting_for])):
                job.outputs.append(
                    self.encoders.submit(encode_file, *output) if isinstance(output, Decoded) else output
                )
            session.outputs.clear()

    def release(self, job: PipelineJob) -> None:
        if session := self.sessions.pop(job, None):
            session.coroutine.close()
        # A pipeline that changes its models undoes that at the end of its call, which a cancelled call never reaches.
        if self._saved:
            self.updater.unload_loras()
        for module, attributes in self._saved:
            vars(module).clear()
            vars(module).update(_attributes(attributes))

    def close(self) -> None:
        while self.sessions:
            self.sessions.popitem()[1].coroutine.close()

    def _run_on_pipeline_thread(self, work: Callable[[], None]) -> None:
        Session(lambda _: work(), 0, self.runtime).advance(None)

    def _wait_for_last_step(self) -> None:
        """Keeps one step queued, so that the GPU never waits, and progress and cancellation run no further ahead."""
        if self.runtime.gpu:
            before, self._last_step = self._last_step, torch.cuda.current_stream().record_event()
            if before:
                before.synchronize()


def _attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's attributes, with its own tables of submodules and hooks."""
    return {
        name: value.copy() if name.startswith(("_modules", "_forward")) and isinstance(value, dict) else value
        for name, value in attributes.items()
    }
