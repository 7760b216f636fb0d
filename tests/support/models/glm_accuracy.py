"""The error of GLM-Image's optimised GPU path against float32, as a ratio to that of the libraries' bfloat16 pass."""

import dataclasses
import gc
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stages.contract import Model, StageOptions
from stages.core.step_loop import load_stage
from stages.messages import ImageRequest
from stages.models.glm_image.flow import DenoiseRequest, quotations
from tests.support.measuring import show, usual_request


def compare(name: str, tuned: Tensor, eager: Tensor, exact: Tensor) -> float:
    """The worst ratio of relative errors. The first axis is the step."""
    ours, theirs = (
        (each.float() - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1) for each in (tuned, eager)
    )
    worst = float((ours / theirs).max())
    show(
        name,
        steps=len(exact),
        tuned_percent=100 * float(ours.mean()),
        eager_percent=100 * float(theirs.mean()),
        worst_ratio=worst,
    )
    return worst


def logits(stage: Any, request: ImageRequest) -> list[float]:
    runs = {}
    for batch in (1, 13):
        jobs = [stage.open(dataclasses.replace(request, prompt="a " * row + request.prompt)) for row in range(batch)]
        steps = []
        for job in jobs:
            stage.start(job)
        while jobs[-1].done < jobs[-1].total:
            stage.engine.decode(jobs, 1)
            steps.append(stage.engine.logits[batch - 1].clone())
        runs[batch] = jobs[-1], stage.engine.generated(jobs[-1]), torch.stack(steps)
        for job in jobs:
            stage.release(job)

    def library(job: Any, generated: np.ndarray, tuned: Tensor) -> Tensor:
        ids, positions = (stage.runtime.tensor(each) for each in (np.append(job.prompt, generated), job.positions))
        hidden = stage.model.model.language_model(input_ids=ids[None], position_ids=positions[:, None], use_cache=False)
        scores: Tensor = stage.model.lm_head(hidden[0][0, len(job.prompt) - 1 : -1])
        return scores[:, : tuned.shape[1]]

    eager = {batch: library(*run) for batch, run in runs.items()}
    del stage.engine, stage.model.model.visual, stage.model.model.vqmodel
    stage.model.float()
    return [compare(f"logits, batch {batch}", run[2], eager[batch], library(*run)) for batch, run in runs.items()]


def velocities(stage: Any, request: ImageRequest) -> list[float]:
    model, upload, (width, height) = stage.dit.model, stage.runtime.tensor, request.frame.canvas
    prior = np.random.default_rng(0).integers(model.prior_token_embedding.num_embeddings, size=width * height // 256)
    job = stage.open(DenoiseRequest(request, prior, (), quotations(request.prompt)))
    stage.start(job)
    inputs, tuned = [], []
    for timestep in stage.schedule(request.steps, len(prior))[0]:
        inputs.append((job.latents, float(timestep) - 1))
        tuned.append(stage.velocity(job))
        stage.step([job])
    branches = [(stage.encode_glyphs(quotations(request.prompt)), False), (stage.no_glyphs, True)]

    def library(latents: Tensor, timestep: float) -> Tensor:
        conditional, unconditional = (
            model(
                hidden_states=latents.to(model.dtype),
                encoder_hidden_states=glyphs[None].to(model.dtype),
                prior_token_id=upload(prior[None]),
                prior_token_drop=upload(np.full((1, len(prior)), drop)),
                timestep=upload([timestep]),
                target_size=upload([[height, width]]),
                crop_coords=upload([[0, 0]]),
            ).sample.float()
            for glyphs, drop in branches
        )
        guided: Tensor = unconditional + request.guidance * (conditional - unconditional)
        return guided

    eager = torch.cat([library(*each) for each in inputs])
    model.float()
    return [compare("velocities", torch.cat(tuned), eager, torch.cat([library(*each) for each in inputs]))]


def worst_ratio(model: Model, side: int, steps: int) -> float:
    options = StageOptions(model.checkpoint, gpu=True)
    request = usual_request(side, steps)
    ratios = []
    for measure, spec in zip((logits, velocities), model.stages, strict=False):
        ratios += measure(load_stage(spec, options), request)
        gc.collect()
        torch.cuda.empty_cache()
    return float(np.max(ratios))
