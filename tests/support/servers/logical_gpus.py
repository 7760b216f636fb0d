"""Serves GLM-Image on a cluster whose GPUs are only logical: its stages are placed by them, and compute on the CPU."""

import functools
import pkgutil
from dataclasses import replace
from typing import Any

from ray.serve import Application

from graph.config.load import load_config
from graph.ingress import build
from graph.runtime.served_models import open_served_models
from stages.contract import StageOptions


def _on_cpu(target: str, options: StageOptions) -> Any:
    return pkgutil.resolve_name(target)(replace(options, gpu=False))


ar = functools.partial(_on_cpu, "stages.models.glm_image.ar:PriorStage")
dit = functools.partial(_on_cpu, "stages.models.glm_image.dit:DenoiseStage")
vae = functools.partial(_on_cpu, "stages.models.glm_image.vae:VaeStage")


def app(args: dict[str, str]) -> Application:
    served = open_served_models(config := load_config(args))
    for name, model in served.models.items():
        stages = tuple(replace(spec, target=f"{__name__}:{spec.name}") for spec in model.stages)
        served.models[name] = replace(model, stages=stages)
    return build(config, served)
