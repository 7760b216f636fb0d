"""The Euler loop of a flow-matching stage, with its previews."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from stages.contract import Job
from stages.messages import Latents
from stages.runtime import TorchStage


@dataclass(kw_only=True, eq=False)
class FlowJob(Job):
    previews: int
    latents: Tensor = field(init=False)  # float32
    sigmas: Tensor = field(init=False)  # (total + 1,) on the CPU, ending in 0


F = TypeVar("F", bound=FlowJob)


def preview_steps(previews: int, steps: int) -> list[int]:
    """After which steps to show the picture so far: evenly spread, and never the last."""
    return sorted({steps * (index + 1) // (previews + 1) for index in range(previews)} - {0})


class Denoiser(TorchStage[F]):
    """Takes one job a step: a large denoiser fills the GPU with one picture and gains nothing from more."""

    @abstractmethod
    def velocity(self, job: F) -> Tensor:
        """The guided velocity at the job's current step, in float32."""

    def noise(self, seed: int, shape: Sequence[int]) -> Tensor:
        """Drawn on the CPU in the model's precision, as diffusers draws it."""
        generator = torch.Generator("cpu").manual_seed(seed)
        return torch.randn(shape, generator=generator, dtype=self.runtime.dtype).to(self.runtime.device, torch.float32)

    def step(self, jobs: Sequence[F]) -> None:
        for job in jobs:
            velocity = self.velocity(job)
            sigma, after = job.sigmas[job.done : job.done + 2]
            job.latents = job.latents + (after - sigma) * velocity
            job.done += 1
            if job.done == job.total:
                job.outputs.append(Latents(job.latents.cpu().numpy()))
            elif job.done in (shown := preview_steps(job.previews, job.total)):
                estimate = job.latents - after * velocity
                job.outputs.append(Latents(estimate.cpu().numpy(), shown.index(job.done)))
        self.runtime.wait()  # or the host would queue steps that a cancellation cannot take back
