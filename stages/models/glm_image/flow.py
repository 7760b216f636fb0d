"""GLM-Image's flow, and the messages between its stages."""

import math
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass

from stages.contract import Stages
from stages.errors import BadRequest
from stages.messages import DecodeRequest, ImageRequest, Picture
from stages.models.glm_image.grids import CELL, Ids, upsample

# The denoiser was trained on quotations grouped by quotation mark in this order, not in the prompt's order.
QUOTES = [re.compile(f"{left}([^{left}{right}]*){right}") for left, right in ("''", "“”", '""', "「」")]
MAX_QUOTATION_BYTES = 2047  # the glyph encoder takes 2048 tokens, with its end token
MAX_GLYPH_BYTES = 8192
MAX_QUOTATIONS = 256


@dataclass(frozen=True)
class PriorTokens:
    generated: Ids  # the preview grid, if any, then the target grid row by row
    sources: tuple[Ids, ...]  # each source's codes, (rows, columns)


@dataclass(frozen=True)
class DenoiseRequest:
    request: ImageRequest
    prior: Ids  # one id for each patch
    source_priors: tuple[Ids, ...]
    glyphs: tuple[str, ...]


async def make_picture(request: ImageRequest, stages: Stages) -> AsyncIterator[Picture]:
    tokens = await stages.call("ar", request)
    async for picture in stages.delegate(render, ar2diffusion(tokens, request), "dit", "vae"):
        yield picture


async def render(denoise: DenoiseRequest, stages: Stages) -> AsyncIterator[Picture]:
    request = denoise.request
    async for latents in stages.stream("dit", denoise, by_reference=True):
        yield await stages.call("vae", DecodeRequest(latents, request.frame, request.encoding))


def ar2diffusion(tokens: PriorTokens, request: ImageRequest) -> DenoiseRequest:
    """Drops the preview grid, and upsamples the target grid's tokens to the denoiser's 2x2 patches."""
    columns, rows = (side // CELL for side in request.frame.canvas)
    target = tokens.generated[-rows * columns :].reshape(rows, columns)
    return DenoiseRequest(request, upsample(target), tuple(map(upsample, tokens.sources)), quotations(request.prompt))


def branches(request: ImageRequest) -> int:
    return 2 if request.guidance > 1 else 1


def denoising_cost(request: ImageRequest) -> float:
    """Counts the patches that go through the denoiser, over all steps and CFG branches."""
    return request.steps * branches(request) * math.prod(request.frame.canvas) / (CELL // 2) ** 2


def quotations(prompt: str) -> tuple[str, ...]:
    """Returns the quoted text to render in the image. The denoiser sees nothing else of the prompt."""
    return tuple(text for marks in QUOTES for text in marks.findall(prompt))


def check_picture(request: ImageRequest) -> None:
    lengths = [len(text.encode()) for text in quotations(request.prompt)]
    if len(lengths) > MAX_QUOTATIONS:
        raise BadRequest("prompt", f"may have at most {MAX_QUOTATIONS} quotations, got {len(lengths)}")
    if max(lengths, default=0) > MAX_QUOTATION_BYTES:
        raise BadRequest("prompt", f"a quotation may have at most {MAX_QUOTATION_BYTES} bytes, got {max(lengths)}")
    if sum(lengths) > MAX_GLYPH_BYTES:
        raise BadRequest("prompt", f"all quotations may have at most {MAX_GLYPH_BYTES} bytes, got {sum(lengths)}")
    match request.options.get("crops_coords_top_left", (0, 0)):
        case [int(top), int(left)] if 0 <= top <= 4096 and 0 <= left <= 4096:
            pass
        case _:
            raise BadRequest("extra_params.crops_coords_top_left", "must be two whole numbers from 0 to 4096")
