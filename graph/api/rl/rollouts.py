"""`/v1/rollouts`: images with the tensors that made them, as one safetensors file."""

from fastapi import APIRouter, Request, Response

from graph.api.common.body import read_fields
from graph.api.common.context import request_context
from graph.api.common.describe import IMAGE, TEXT, describe_route, list_of, one_or_more
from graph.api.common.replies import respond
from stages.requests.image_fields import SOURCE_FIELDS, ImageFields
from stages.tasks.rollout_fields import MAX_NUMBERS, NEGATIVE, PROMPT, RolloutFields

ROW, IDS = list_of({"type": "number"}), list_of({"type": "integer"})
PROMPT_FORMS = (TEXT, IDS, ROW, list_of(ROW), ROW)  # in the order of `PROMPT`
ARRAYS = {name: one_or_more(form) for name, form in zip(PROMPT + NEGATIVE, PROMPT_FORMS * 2, strict=True)}
ARRAYS |= {"latents": one_or_more(list_of(ROW)), "tensors": TEXT, **dict.fromkeys(SOURCE_FIELDS, one_or_more(IMAGE))}
router = APIRouter()


@router.post(
    "/v1/rollouts",
    **describe_route(ImageFields, RolloutFields, required=(), more=ARRAYS, replies=["application/octet-stream"]),
)
async def rollouts(http: Request) -> Response:
    fields = await read_fields(http, "rollouts", max_numbers=MAX_NUMBERS)
    generation = await request_context(http).resolve("rollouts", fields)
    return await respond(generation, await generation.reply())
