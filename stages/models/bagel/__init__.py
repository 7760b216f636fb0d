"""BAGEL: (vae) --source posteriors--> mot --latents--> vae --> picture, or mot --text deltas--> client."""

from pathlib import Path

from stages.checkpoint import ROOT, Checkpoint
from stages.contract import DECODER_SETTINGS, ImageTask, Model, StageSpec, TextTask
from stages.models.bagel import flow
from stages.models.bagel.options import SIZES, DenoiseOptions, TextOptions
from stages.mot import SETTINGS, check_layout
from stages.requests.video import VisionLimits

NAME = "BAGEL"
OUTLINES = {"ByteDance-Seed/BAGEL-7B-MoT": Path(__file__).parent / "outline"}
WEIGHTS, VAE = "ema.safetensors", "ae.safetensors"


def recognises(checkpoint: Checkpoint) -> bool:
    return all(checkpoint.path(name).is_file() for name in ("llm_config.json", "vit_config.json"))


def describe(checkpoint: Checkpoint) -> Model:
    checkpoint.check_files(WEIGHTS, VAE)
    checkpoint.read("vit_config.json")
    greedy = {"temperature": 0.0, "top_p": 1.0, "top_k": 0}
    images = ImageTask(
        flow=flow.make_picture,
        check=flow.check_picture,
        sizes=SIZES,
        defaults={"num_inference_steps": 50, "guidance_scale": 4.0, **greedy},
        options=frozenset(DenoiseOptions.model_fields),
        takes=frozenset({"flow_shift"}),
        unused=flow.unused_fields,
        sources=(0, flow.MAX_SOURCES),
    )
    text = TextTask(flow.answer, greedy, VisionLimits(SIZES), flow.check_answer, frozenset(TextOptions.model_fields))
    stages = (
        StageSpec("mot", "stages.models.bagel.stage:BagelStage", 30, SETTINGS, blocks=check_layout(checkpoint, ROOT)),
        StageSpec("vae", "stages.models.bagel.vae:VaeStage", 4, DECODER_SETTINGS),
    )
    return Model(checkpoint, stages, images=images, text=text)
