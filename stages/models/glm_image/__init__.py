"""GLM-Image: ar --prior tokens--> [ar2diffusion] --> dit --latents--> vae --> picture."""

import math
from pathlib import Path

from stages.checkpoint import Checkpoint, overlaid
from stages.contract import DECODER_SETTINGS, DENOISER_SETTINGS, TOKEN_SETTINGS, Feeds, ImageTask, Model, StageSpec
from stages.errors import BadSetup
from stages.models.glm_image.flow import check_picture, denoising_cost, make_picture
from stages.models.glm_image.grids import CELL
from stages.sizes import Size, Sizes

NAME = "GLM-Image"
DEMO = Path(__file__).parent / "demo"
OUTLINES = {"zai-org/GLM-Image": Path(__file__).parent / "outline"}
SAMPLING = {"temperature": 0.9, "top_p": 0.75, "top_k": 0}  # the authors' values, unless the checkpoint has its own


def recognises(checkpoint: Checkpoint) -> bool:
    return checkpoint.read("model_index.json", required=False).get("_class_name") == "GlmImagePipeline"


def describe(checkpoint: Checkpoint) -> Model:
    _check_layout(checkpoint)
    info = checkpoint.read("stagegraph.json", required=False)
    generation = checkpoint.read("vision_language_encoder/generation_config.json", required=False)
    sampling = overlaid(SAMPLING, generation)
    try:
        default = Size(*map(int, info.get("size", (1024, 1024))))
        trained = tuple(Size(*map(int, size)) for size in info.get("trained_sizes", ()))
    except (TypeError, ValueError):
        raise BadSetup(f"model: sizes in stagegraph.json of {checkpoint.source} must be [width, height]") from None
    sizes = Sizes(
        default=default,
        grid=CELL,
        sides=(CELL, 2048),
        source_sides=_source_sides(checkpoint),
        source_aspect=4,
        source_pixels=4 * 2048 * 2048,
        trained=trained,
    )
    images = ImageTask(
        flow=make_picture,
        check=check_picture,
        sizes=sizes,
        defaults={"num_inference_steps": 50, "guidance_scale": 1.5, **sampling},
        options=frozenset({"crops_coords_top_left"}),
        edit_notice=info.get("edit_notice"),
    )
    blocks = checkpoint.read("transformer/config.json").get("num_layers", 30)
    ar_settings = (*TOKEN_SETTINGS, "speculative_tokens")
    stages = (
        StageSpec("ar", "stages.models.glm_image.ar:PriorStage", 23, ar_settings, feeds=Feeds("dit", denoising_cost)),
        StageSpec("dit", "stages.models.glm_image.dit:DenoiseStage", 16, DENOISER_SETTINGS, blocks=blocks),
        StageSpec("vae", "stages.models.glm_image.vae:VaeStage", 6, DECODER_SETTINGS),
    )
    return Model(checkpoint, stages, images=images, about=info.get("about"))


def _check_layout(checkpoint: Checkpoint) -> None:
    for name in ("processor/tokenizer_config", "tokenizer/tokenizer_config", "scheduler/scheduler_config"):
        checkpoint.read(f"{name}.json")
    configs = {}
    for part in ("vision_language_encoder", "text_encoder", "transformer", "vae"):
        configs[part] = checkpoint.read(f"{part}/config.json")
        checkpoint.check_weights(part)
    patch = 2 ** (len(configs["vae"].get("block_out_channels", ())) - 1) * configs["transformer"].get("patch_size", 2)
    if patch != CELL // 2:
        raise BadSetup(f"model: a denoiser patch of {checkpoint.source} covers {patch} pixels, not {CELL // 2}")
    if not configs["vae"].get("latents_mean") or not configs["vae"].get("latents_std"):
        raise BadSetup(f"model: vae/config.json in {checkpoint.source} needs latents_mean and latents_std")


def _source_sides(checkpoint: Checkpoint) -> tuple[int, int]:
    """Reads the image processor's size limits. They are areas, under either of two names in either of two files."""
    processor = checkpoint.read("processor/processor_config.json", required=False)
    config = processor.get("image_processor") or checkpoint.read("processor/preprocessor_config.json")
    size = config.get("size") or {}
    least = config.get("min_pixels") or size.get("shortest_edge") or 512**2
    most = config.get("max_pixels") or size.get("longest_edge") or 2048**2
    return round(math.sqrt(least)), min(round(math.sqrt(most)), 2048)
