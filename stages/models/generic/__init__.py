"""Any diffusers pipeline, classic or modular.

The pipeline's own `__call__` runs in the `dit` stage, where only the denoiser has weights. Its calls to the encoders
and the VAE go to the `text_encoder` and `vae` stages.
"""

import dataclasses
import pkgutil

from stages.checkpoint import Checkpoint
from stages.contract import DECODER_SETTINGS, Model, StageSpec
from stages.models.generic.info import DIT, INDEX_FILES, TEXT_ENCODER, VAE, PipelineInfo
from stages.models.generic.tasks.images import PipelineImageTask
from stages.models.generic.tasks.rollouts import PipelineRolloutTask
from stages.models.generic.tasks.video import PipelineVideoTask

NAME = "diffusers"
OFFLOAD = ("enable_cpu_offload",)
STAGES = (
    StageSpec(TEXT_ENCODER, f"{__name__}.running.component_stages:EncoderStage", 10, OFFLOAD, takes_loras=True),
    StageSpec(DIT, f"{__name__}.running.dit:PipelineStage", 24, trainable=True),
    StageSpec(VAE, f"{__name__}.running.component_stages:VaeStage", 3, DECODER_SETTINGS, takes_loras=True),
)


def recognises(checkpoint: Checkpoint) -> bool:
    return any("_class_name" in checkpoint.read(name, required=False) for name in INDEX_FILES)


def describe(checkpoint: Checkpoint) -> Model:
    """Imports diffusers to read the pipeline. The result holds only plain values, so the ingress needs no torch."""
    info: PipelineInfo = pkgutil.resolve_name(f"{__name__}.loading.inspection:inspect_pipeline")(checkpoint)
    dit = dataclasses.replace(STAGES[1], settings=info.dit_settings, blocks=info.blocks, note=info.unsplit_reason)
    if info.unsplit_reason:
        weight, settings = sum(spec.weight for spec in STAGES), (*dit.settings, "vae_use_tiling")
        dit = dataclasses.replace(dit, weight=weight, settings=settings)
    stages = tuple(spec for spec in (STAGES[0], dit, STAGES[2]) if spec.name in info.stages)
    if info.video:
        return Model(checkpoint, stages, video=PipelineVideoTask.of(info))
    rollouts = PipelineRolloutTask.of(info) if info.latents_per_pixel else None
    return Model(checkpoint, stages, tasks={"images": PipelineImageTask.of(info)}, rollouts=rollouts)
