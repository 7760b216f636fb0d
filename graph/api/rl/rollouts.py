"""`/v1/rollouts`: images with the tensors that made them, as one safetensors file."""

from fastapi import APIRouter, Request, Response

from graph.api.common.body import read_fields
from graph.api.common.context import request_context
from graph.api.common.replies import respond
from stages.tasks.rollout_fields import MAX_NUMBERS

router = APIRouter()


@router.post("/v1/rollouts")
async def rollouts(http: Request) -> Response:
    generation = await request_context(http).resolve("rollouts", await read_fields(http, max_numbers=MAX_NUMBERS))
    return await respond(generation, await generation.reply())
