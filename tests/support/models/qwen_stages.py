"""Qwen-Image's denoiser in this process, and messages for it."""

import numpy as np

from stages.contract import StageOptions
from stages.core.step_loop import load_stage
from stages.families import open_model
from stages.models.qwen_image.flow import DenoiseRequest
from tests.support.models.glm_stages import request


def denoiser(folder, **options):
    model = open_model(str(folder))
    return load_stage(model.stages[1], StageOptions(model.checkpoint, **options))


def message(seed, width=64, height=64, *, steps=4, lengths=(7, 3), **more):
    texts = [np.random.default_rng([seed, n]).normal(size=(n, 24)).astype(np.float32) for n in lengths]
    return DenoiseRequest(request("", width, height, steps=steps, guidance=4, seed=seed), texts, **more)
