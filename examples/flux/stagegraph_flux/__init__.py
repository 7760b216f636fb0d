"""FLUX.1: text_encoder --embeddings--> dit --latents--> vae --> image.

The HTTP ingress imports this module, so it must not import torch.
"""

from collections.abc import AsyncIterator

from stages.checkpoint import Checkpoint
from stages.contract import ImageTask, Model, Stages, StageSpec
from stages.errors import BadRequest
from stages.messages import DecodeRequest, ImageRequest, Picture
from stages.sizes import Size, Sizes

NAME = "FLUX.1"
SIZES = Sizes(Size(1024, 1024), 16, (16, 2048), source_sides=(16, 2048), source_aspect=4, source_pixels=2048**2)
STAGES = (
    StageSpec("text_encoder", "stagegraph_flux.parts:Encoder", weight=10),
    StageSpec("dit", "stagegraph_flux.parts:Dit", weight=24),
    StageSpec("vae", "stagegraph_flux.parts:Vae", weight=3),
)


def recognises(checkpoint: Checkpoint) -> bool:
    return checkpoint.read("model_index.json", required=False).get("_class_name") == "FluxPipeline"


def describe(checkpoint: Checkpoint) -> Model:
    for part in ("text_encoder", "text_encoder_2", "transformer", "vae"):
        checkpoint.check_weights(part)
    steps = 28 if checkpoint.read("transformer/config.json").get("guidance_embeds") else 4  # dev, or schnell
    defaults = {"num_inference_steps": steps, "guidance_scale": 3.5}
    images = ImageTask(flow, check, SIZES, defaults, guidance_fields=("guidance_scale",), sources=(0, 0))
    return Model(checkpoint, STAGES, images)


def check(request: ImageRequest) -> None:
    if request.sources:
        raise BadRequest("image", "this model does not edit")


async def flow(request: ImageRequest, stages: Stages) -> AsyncIterator[Picture]:
    texts = await stages.call("text_encoder", request.prompt)
    async for latents in stages.stream("dit", (request, texts)):
        if latents.preview is not None:
            yield await stages.call("vae", DecodeRequest(latents, request.frame, request.encoding))
    yield await stages.call("vae", DecodeRequest(latents, request.frame, request.encoding))
