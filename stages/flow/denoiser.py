"""The Euler sampling loop of a flow-matching stage, with previews, step caching and parallelism."""

import importlib
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from stages.contract import Job, StageOptions
from stages.flow.blocks import Lane, RunBlocks
from stages.flow.mesh import Mesh
from stages.flow.sde import SdeSampler
from stages.messages import Latents, Weights
from stages.runtime import TorchStage


@dataclass(kw_only=True, eq=False)
class FlowJob(Job):
    """One image being denoised. `branches` counts its CFG branches, and `lossless` turns step caching off."""

    previews: int
    branches: int
    lossless: bool
    weights: Weights | None = None  # the request's; a trainable denoiser must set it
    latents: Tensor = field(init=False)  # float32
    sigmas: Tensor = field(init=False)  # (total + 1,) on the CPU, ending in 0
    lanes: Sequence[Lane] = ()  # the CFG branches that this rank runs
    cache: Any = None  # its StepCache, from the first step on
    skips: list[tuple[int, int]] = field(default_factory=list)  # (branch, step)
    sde_sampler: SdeSampler | None = None  # for RL rollouts with stochastic steps


F = TypeVar("F", bound=FlowJob)


def preview_steps(previews: int, steps: int) -> list[int]:
    """Returns the steps after which to send a preview: evenly spread, and never the last."""
    return sorted({steps * (index + 1) // (previews + 1) for index in range(previews)} - {0})


class Denoiser(TorchStage[F]):
    """A subclass sets the job's latents and sigmas in `start`, and implements `velocity`.

    The batch size is 1 unless it raises `max_batch`, since one large image already fills a GPU.
    """

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.mesh = Mesh(options.cfg_parallel_size, options.ulysses_degree)
        self.cache_config = options.cache
        self._last_step: Any = torch.cuda.Event() if self.runtime.gpu else None
        if self.cache_config:  # importing cache-dit takes seconds
            self.new_cache = importlib.import_module("stages.flow.step_cache").StepCache

    @abstractmethod
    def velocity(self, job: F) -> Tensor:
        """Returns the velocity after CFG at the job's current step, in float32. It must be the same on every rank."""

    def velocities(self, jobs: Sequence[F]) -> Sequence[Tensor]:
        return [self.velocity(job) for job in jobs]

    def joins(self, batch: Sequence[F], job: F) -> bool:
        """A batch runs on one weight version and LoRA. A subclass that adds conditions must keep this one."""
        return job.weights == batch[0].weights

    def through_blocks(self, job: F, states: list[Tensor], run: RunBlocks, count: int) -> list[Tensor]:
        """Runs the job's lanes through all `count` transformer blocks, but for those that the step cache skips."""
        if self.cache_config is None or job.lossless:
            return run(states, job.lanes, range(count))
        job.cache = job.cache or self.new_cache(self.cache_config, job.total, job.lanes, self.mesh)
        states, skips = job.cache.run(run, states, count)
        job.skips += [(lane.branch, job.done) for lane, skip in zip(job.lanes, skips, strict=True) if skip]
        return states

    def noise(self, seed: int | torch.Generator, shape: Sequence[int]) -> Tensor:
        """Samples initial noise as diffusers does: in the model's dtype, and on the CPU when given a seed."""
        generator = torch.Generator("cpu").manual_seed(seed) if isinstance(seed, int) else seed
        noise = torch.randn(shape, generator=generator, dtype=self.runtime.dtype, device=generator.device)
        return noise.to(self.runtime.device, torch.float32)

    def step(self, jobs: Sequence[F]) -> None:
        self.use_weights(jobs[0].weights)
        for job, velocity in zip(jobs, self.velocities(jobs), strict=True):
            sigma, after = job.sigmas[job.done : job.done + 2]
            if job.sde_sampler and job.done in job.sde_sampler.window:
                job.latents = job.sde_sampler.step(job.latents, velocity, job.done)
            else:
                job.latents = job.latents + (after - sigma) * velocity
            job.done += 1
            if job.done == job.total:
                job.outputs += [job.sde_sampler.trajectory()] if job.sde_sampler else []
                job.outputs.append(Latents(job.latents.cpu().numpy()))
                job.skipped = self._skipped(job)
            elif job.done in (shown := preview_steps(job.previews, job.total)):
                estimate = job.latents - after * velocity
                job.outputs.append(Latents(estimate.cpu().numpy(), shown.index(job.done)))
        # Stay one step ahead of the GPU. That keeps it busy, and queues little work that a cancellation cannot stop.
        if self.runtime.gpu:
            self._last_step.synchronize()
            self._last_step.record()

    def _skipped(self, job: F) -> list[list[int]]:
        marks = torch.zeros(job.branches, job.total)
        for place in job.skips:
            marks[place] = 1
        return [row.nonzero()[:, 0].tolist() for row in self.mesh.sum_over_all(marks.to(self.runtime.device)).cpu()]
