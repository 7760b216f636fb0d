"""Qwen-Image, its Edit and its Edit-Plus: text_encoder --embeddings--> dit --latents--> vae --> picture."""

import functools
from pathlib import Path

from stages.checkpoint import Checkpoint
from stages.contract import DECODER_SETTINGS, DENOISER_SETTINGS, ImageTask, Model, StageSpec
from stages.errors import BadSetup
from stages.models.qwen_image.flow import make_picture, roll_out
from stages.models.qwen_image.limits import OPTIONS, check_picture, check_rollout, unused_fields
from stages.models.qwen_image.model_info import PIPELINES, SIZES, ModelInfo
from stages.requests.image_fields import MAX_SOURCES
from stages.tasks.rollouts import RolloutTask

NAME = "Qwen-Image"
OUTLINES = {"Qwen/Qwen-Image": Path(__file__).parent / "outline"}
UNSUPPORTED = ("guidance_embeds", "use_additional_t_cond", "use_layer3d_rope")


def recognises(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.read("model_index.json", required=False).get("_class_name")) in PIPELINES


def describe(checkpoint: Checkpoint) -> Model:
    info, dit = ModelInfo.read(checkpoint), checkpoint.read("transformer/config.json")
    for name in (f"{info.tokenizer}/tokenizer_config", "scheduler/scheduler_config"):
        checkpoint.read(f"{name}.json")
    for part in ("text_encoder", "transformer", "vae"):
        checkpoint.check_weights(part)
    for name in filter(dit.get, UNSUPPORTED):
        raise BadSetup(f"model: {name} in transformer/config.json of {checkpoint.source} is not supported")
    if len(checkpoint.read("vae/config.json").get("temperal_downsample", range(3))) != 3:
        raise BadSetup(f"model: the VAE of {checkpoint.source} must shrink each side 8 times")
    images = ImageTask(
        flow=functools.partial(make_picture, info),
        check=functools.partial(check_picture, info),
        sizes=SIZES,
        defaults={"num_inference_steps": 50, "guidance_scale": 4.0},
        options=OPTIONS,
        takes=frozenset({"negative_prompt", "lora"}),
        guidance_fields=("true_cfg_scale",),  # diffusers keeps guidance_scale for distilled models
        blank_negative_prompt=" ",  # as in the authors' examples
        unused=functools.partial(unused_fields, info),
        sources={"base": (0, 0), "edit": (1, 1)}.get(info.variant, (1, MAX_SOURCES)),
    )
    settings = (*(name for name in DENOISER_SETTINGS if name != "vae_use_tiling"), "max_num_seqs")
    blocks = dit.get("num_layers", 60)
    stages = (
        StageSpec("text_encoder", "stages.models.qwen_image.encoder:EncoderStage", 16, ("enable_cpu_offload",)),
        StageSpec("dit", "stages.models.qwen_image.dit:DenoiseStage", 41, settings, blocks=blocks, trainable=True),
        StageSpec("vae", "stages.models.qwen_image.vae:VaeStage", 4, DECODER_SETTINGS),
    )
    rollouts = RolloutTask(functools.partial(roll_out, info), functools.partial(check_rollout, info))
    return Model(checkpoint, stages, images=images, rollouts=rollouts)
