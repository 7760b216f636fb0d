"""Previews of an image that is still being denoised.

Only a pipeline's own code knows how to turn its latents into pixels. So a preview calls the pipeline a second time, in
which no model runs before the decoder, and every scheduler step gives the current estimate of the clean latents.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from stages.flow.denoiser import preview_steps
from stages.models.generic import facts
from stages.models.generic.messages import Answer, RemoteCall
from stages.models.generic.running.pipeline_run import PipelineRun, step_inputs, with_latents
from stages.models.generic.running.step_cache import shapes_of


class PreviewingRun(PipelineRun):
    """The real call. It keeps what a replay needs."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.answers: list[Answer] = []  # from before the first step
        self.predictions: dict[Any, Any] = {}  # the latest, by model and the shapes of its inputs
        self.clean_step: Any = None  # the last step's result, with the estimate in place of the latents

    def ask(self, call: RemoteCall) -> Answer:
        answer = super().ask(call)
        if self.clean_step is None:
            self.answers.append(answer)
        return answer

    def denoise(self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.predictions[model, shapes_of((args, kwargs))] = prediction = super().denoise(model, forward, args, kwargs)
        return prediction

    def step(self, scheduler: Any, args: Any, kwargs: Any) -> Any:
        result, name = super().step(scheduler, args, kwargs), type(scheduler).__name__
        if facts.RETURNS_ESTIMATE.fullmatch(name):
            estimate = result[1]
        elif facts.KEEPS_ESTIMATE.fullmatch(name):
            estimate = scheduler.model_outputs[-1]
        else:
            latents, velocity = step_inputs(scheduler, args, kwargs)
            estimate = latents.float() - scheduler.sigmas[scheduler.step_index - 1] * velocity.float()
        self.clean_step = with_latents(result, estimate.to(result[0].dtype, copy=True))
        return result

    def after_step(self, steps: int) -> None:
        if steps in (shown := preview_steps(self.request.previews, self.total_steps)):
            gpus = [self.runtime.device] if self.runtime.gpu else []
            with torch.random.fork_rng(gpus), contextlib.suppress(NoPrediction):
                Replay(self, shown.index(steps)).run()
        super().after_step(steps)


class NoPrediction(Exception):
    """A later step calls a model in a way that the real call has not reached yet."""


class Replay(PipelineRun):
    def __init__(self, real: PreviewingRun, index: int) -> None:
        delivery = dataclasses.replace(real.request.delivery, preview=index)
        super().__init__(
            dataclasses.replace(real.request, delivery=delivery), real.pipelines, real.runtime, real.session
        )
        self.real, self.answers = real, iter(real.answers)

    def ask(self, call: RemoteCall) -> Answer:
        return next(self.answers, None) or super().ask(call)

    def denoise(self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The values do not matter, since `step` does not read them."""
        if (prediction := self.real.predictions.get((model, shapes_of((args, kwargs))))) is None:
            raise NoPrediction
        return prediction

    def step(self, scheduler: Any, args: Any, kwargs: Any) -> Any:
        return self.real.clean_step

    def after_step(self, steps: int) -> None:
        pass
