"""Lance: (vae) --source posteriors--> mot or mot_video --latents--> vae --> picture or video, or text deltas."""

import dataclasses
from pathlib import Path

from stages.checkpoint import HUB_ID, Checkpoint
from stages.contract import ImageTask, Model, StageSpec, TextTask
from stages.errors import BadSetup
from stages.models.lance import flow, sizes
from stages.models.lance.options import DenoiseOptions, TextOptions
from stages.mot import SETTINGS, check_layout
from stages.requests.video import VideoLimits, VisionLimits
from stages.tasks.video import VideoTask

NAME = "Lance"
RELEASED, OUTLINE = "bytedance-research/Lance", Path(__file__).parent / "outline"
IMAGE, VIDEO, TOWER, VAE = "Lance_3B", "Lance_3B_Video", "Qwen2.5-VL-ViT", "Wan2.2_VAE.pth"
OUTLINES = {RELEASED: OUTLINE} | {f"{RELEASED}/{folder}": OUTLINE / folder for folder in (IMAGE, VIDEO)}
# By folder: the stage's name, class and weight. A video's progress is that of the heaviest stage.
DECODERS = {IMAGE: ("mot", "ImageStage", 15), VIDEO: ("mot_video", "VideoStage", 25)}


def find(name: str, *, dummy: bool, revision: str | None = None) -> Checkpoint | None:
    """If the name is the subfolder of the image or video weights, returns the checkpoint that contains it."""
    path = Path(name).expanduser()
    if not path.is_dir() and not HUB_ID.fullmatch(path.parent.as_posix()):
        return None
    if (path := path.absolute() if path.is_dir() else path).name not in DECODERS:
        return None
    around = Checkpoint.find(path.parent.as_posix(), dummy=dummy, revision=revision)
    if not (around.path(TOWER) / "config.json").is_file():
        raise BadSetup(f"model: {name!r} needs {TOWER} and {VAE} beside it")
    return dataclasses.replace(around, files=(f"{path.name}/model.safetensors",))


def recognises(checkpoint: Checkpoint) -> bool:
    return bool(_folders(checkpoint))


def describe(checkpoint: Checkpoint) -> Model:
    folders = _folders(checkpoint)
    checkpoint.check_files(*(f"{folder}/model.safetensors" for folder in folders), f"{TOWER}/vit.safetensors", VAE)
    checkpoint.read(f"{TOWER}/config.json")
    stages = [
        StageSpec(name, f"stages.models.lance.stage:{kind}", weight, SETTINGS, blocks=check_layout(checkpoint, folder))
        for folder, (name, kind, weight) in DECODERS.items()
        if folder in folders
    ]
    flows, is_video = flow.Flows(stages[0].name, stages[-1].name), VIDEO in folders
    defaults = {"num_inference_steps": 30, "guidance_scale": 4.0}
    options = frozenset({*DenoiseOptions.model_fields, *flow.SCRIPT_NAMES})
    images = ImageTask(
        flows.make_picture,
        flow.check_picture,
        sizes.PICTURES,
        defaults,
        options,
        takes=frozenset({"flow_shift"}),
        sources=(0, 1),
    )
    sight = VisionLimits(sizes.PICTURES, sizes.WATCHED if is_video else None)
    greedy = {"temperature": 0.0, "top_p": 1.0, "top_k": 0}
    text = TextTask(flows.answer, greedy, sight, flow.check_answer, frozenset(TextOptions.model_fields))
    limits = VideoLimits(sizes.VIDEOS, sizes.MAX_FRAMES, sizes.EDITED)
    video = VideoTask(
        flows.make_video, flow.check_video, limits, defaults | {"num_frames": 49, "fps": sizes.FPS}, options
    )
    vae = StageSpec("vae", "stages.models.lance.vae:VaeStage", 10, ("enable_cpu_offload",))
    return Model(checkpoint, (*stages, vae), images=images, text=text, video=video if is_video else None)


def _folders(checkpoint: Checkpoint) -> list[str]:
    """Returns the weight folders to serve: the one that was named, or else all that are present."""
    present = [folder for folder in DECODERS if checkpoint.path(f"{folder}/llm_config.json").is_file()]
    return [folder for folder in present if not checkpoint.files or f"{folder}/model.safetensors" in checkpoint.files]
