"""Any diffusers pipeline, classic or modular.

The pipeline's own `__call__` runs in the `dit` stage, where only the denoiser has weights. Its calls to the encoders
and the VAE go to the `text_encoder` and `vae` stages.
"""

import pkgutil

from stages.checkpoint import Checkpoint
from stages.contract import Model, StageSpec
from stages.models.generic.info import DIT, INDEX_FILES, TEXT_ENCODER, VAE, PipelineInfo
from stages.models.generic.tasks import PipelineImageTask, PipelineVideoTask

NAME = "diffusers"
STAGES = (
    StageSpec(TEXT_ENCODER, f"{__name__}.running.component_stages:EncoderStage", 10),
    StageSpec(DIT, f"{__name__}.running.dit:PipelineStage", 24),
    StageSpec(VAE, f"{__name__}.running.component_stages:VaeStage", 3, ("vae_use_tiling",)),
)


def recognises(checkpoint: Checkpoint) -> bool:
    return any("_class_name" in checkpoint.read(name, required=False) for name in INDEX_FILES)


def describe(checkpoint: Checkpoint) -> Model:
    """Imports diffusers to read the pipeline. The result holds only plain values, so the ingress needs no torch."""
    info: PipelineInfo = pkgutil.resolve_name(f"{__name__}.loading.inspection:inspect_pipeline")(checkpoint)
    stages = tuple(spec for spec in STAGES if spec.name in info.stages)
    if info.unsplit_reason:
        weight, settings = sum(spec.weight for spec in STAGES), STAGES[2].settings
        stages = (StageSpec(DIT, STAGES[1].target, weight, settings, note=info.unsplit_reason),)
    tasks = {"video": PipelineVideoTask.of(info)} if info.video else {"images": PipelineImageTask.of(info)}
    return Model(checkpoint, stages, tasks=tasks)
