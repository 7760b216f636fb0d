"""Qwen-Image's checks of a request, which run before any stage does."""

import math

from stages.errors import BadRequest
from stages.messages import ImageRequest
from stages.models.qwen_image.model_info import PATCH, SOURCE_AREA, ModelInfo
from stages.requests.rollouts import Prompt, RolloutRequest, check_reply_size

OPTIONS = frozenset({"max_sequence_length", "mm_token_type_ids"})
MAX_LENGTH = 1024  # of a text-to-image prompt in tokens, without the template's prefix
ROLLOUT_LENGTH = 512  # verl-omni truncates prompts to this length
MAX_TOKENS = 3900  # of an edit's prompt with its pictures: the denoiser's rotary table ends soon after


def check_picture(info: ModelInfo, request: ImageRequest) -> None:
    count = len(request.sources)
    if count and not info.edits:
        raise BadRequest("image", "this model does not edit; Qwen-Image-Edit does")
    if not count and info.edits:
        raise BadRequest("image", "this model only edits, so it needs a picture")
    if count > 1 and info.variant == "edit":
        raise BadRequest("image", f"this model takes one picture, got {count}; Edit-Plus takes several")
    length = request.options.get("max_sequence_length", MAX_LENGTH)
    if type(length) is not int or not 1 <= length <= MAX_LENGTH:
        raise BadRequest("max_sequence_length", f"must be a whole number from 1 to {MAX_LENGTH}")
    if request.options.get("mm_token_type_ids", True) not in (True, False):
        raise BadRequest("extra_params.mm_token_type_ids", "must be true or false")


def check_length(field: str, tokens: int) -> None:
    if tokens > MAX_LENGTH:
        cause = f"may have at most {MAX_LENGTH} tokens, got {tokens}; shorten it, or set max_sequence_length to cut it"
        raise BadRequest(field, cause)


def unused_fields(info: ModelInfo, request: ImageRequest) -> list[str]:
    """An edit's prompt is never truncated, and a text-to-image prompt has no image tokens."""
    return [
        "max_sequence_length" if info.edits else "mm_token_type_ids",
        *["negative_prompt"] * (request.guidance <= 1),
    ]


def check_rollout(info: ModelInfo, request: RolloutRequest) -> None:
    image, patches = request.image, math.prod(request.image.frame.canvas) // PATCH**2
    check_picture(info, image)
    for prompt in request.prompts:
        _check_prompt(info, prompt, "prompt_token_ids", "prompt_embeds")
    for prompt in request.negatives:
        _check_prompt(info, prompt, "negative_prompt_ids", "negative_prompt_embeds")
    if (latents := request.rows[0].latents) is not None and latents.shape != (patches, info.channels):
        raise BadRequest("latents", f"a row must have the shape {[patches, info.channels]}, got {list(latents.shape)}")
    check_reply_size(request, info.channels * patches, info.channels * len(image.sources) * SOURCE_AREA // PATCH**2)


def _check_prompt(info: ModelInfo, prompt: Prompt, ids_field: str, embeds_field: str) -> None:
    if isinstance(prompt, str):
        return
    field = ids_field if prompt.ndim == 1 else embeds_field
    if info.edits and len(prompt) > MAX_TOKENS:
        raise BadRequest(field, f"may have at most {MAX_TOKENS} tokens, got {len(prompt)}")
    if prompt.ndim == 2:
        if prompt.shape[1] != info.text_width:
            raise BadRequest(field, f"the last axis must have {info.text_width} values, got {prompt.shape[1]}")
    elif len(wrong := prompt[(prompt < 0) | (prompt >= info.vocabulary)]):
        raise BadRequest(field, f"ids must be from 0 to {info.vocabulary - 1}, got {wrong[0]}")
    elif len(prompt) <= info.preamble:
        raise BadRequest(field, f"must have the template applied, which takes {info.preamble} ids; got {len(prompt)}")
