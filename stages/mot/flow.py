"""What the flows of BAGEL and Lance share. Imports no torch."""

from collections.abc import AsyncIterator

import numpy as np
from PIL import Image

from stages.contract import Stages
from stages.errors import BadRequest
from stages.messages import DecodeRequest, ImageRequest, Picture, Pixels
from stages.mot import CELL
from stages.mot.messages import Denoise, Grid
from stages.requests.video import Clip
from stages.sizes import Size
from stages.text_messages import ChatMessage

MAX_SOURCE_PIXELS = 8192 * 8192  # the total over a request's input images, before resizing
MAX_PROMPT_BYTES = 16_384


def check_prompt(prompt: str) -> None:
    if (count := len(prompt.encode())) > MAX_PROMPT_BYTES:
        raise BadRequest("prompt", f"may have at most {MAX_PROMPT_BYTES} bytes, got {count}")


def size_of(pixels: Pixels) -> Size:
    return Size(pixels.shape[-2], pixels.shape[-3])


def resized(pixels: Pixels, size: Size) -> Pixels:
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))


def grid_of(canvas: Size, frames: int = 1) -> Grid:
    return frames, canvas.height // CELL, canvas.width // CELL


def content_of(turn: ChatMessage) -> tuple[str | Pixels | Clip, ...]:
    """Returns a message's parts, with a leading question moved after its images, as the models were trained."""
    first, *rest = turn.parts or (turn.content,)
    if isinstance(first, str) and not any(isinstance(part, str) for part in rest):
        return (*rest, first)
    return (first, *rest)


async def pictures(stage: str, denoise: Denoise, request: ImageRequest, stages: Stages) -> AsyncIterator[Picture]:
    """Denoises and decodes. Yields the previews, then the final image."""
    async for latents in stages.stream(stage, denoise, by_reference=True):
        yield await stages.call("vae", DecodeRequest(latents, request.frame, request.encoding))
