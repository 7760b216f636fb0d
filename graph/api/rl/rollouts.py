"""`/v1/rollouts`: pictures with the tensors that made them, as one safetensors file."""

import asyncio
import dataclasses
import json
from typing import Any

import numpy as np
import safetensors.numpy
from fastapi import APIRouter, Request, Response

from graph.api.common.body import ignoring, read_fields
from stages.errors import BadRequest
from stages.requests.image_fields import pop_pictures
from stages.requests.image_generation import ImageGeneration, resolve_request
from stages.requests.rollouts import Rollout, RolloutRequest
from stages.tasks.rollout_fields import MAX_NUMBERS, NEGATIVE, PROMPT, RolloutFields, read_prompts, split

SDE_FIELDS = {"noise_level", "sde_type", "sde_window_size", "sde_window_range", "logprobs"}
ENCODING_FIELDS = {"response_format", "output_format", "output_compression", "partial_images", "progress"}
router = APIRouter()


@router.post("/v1/rollouts")
async def rollouts(http: Request) -> Response:
    own, general = await asyncio.to_thread(split, await read_fields(http, max_numbers=MAX_NUMBERS))
    fields, driver = RolloutFields.checked(own), http.app.state.catalog.find(general.get("model"), "rollouts")
    task = driver.model.rollouts
    prompts, negatives = [await asyncio.to_thread(read_prompts, own, names) for names in (PROMPT, NEGATIVE)]
    if not prompts:
        raise BadRequest("prompt", "is required, or prompt_token_ids, or prompt_embeds")
    if len(negatives) not in (0, 1, len(prompts)):
        name = next(name for name in NEGATIVE if name in own)
        raise BadRequest(name, f"must be one for all, or one for each of the {len(prompts)} prompts")

    async def resolve(order: ImageGeneration) -> RolloutRequest:
        if order.fields.stream:
            raise BadRequest("stream", "a rollout comes whole")
        if fields.sigmas and order.fields.num_inference_steps not in (None, len(fields.sigmas)):
            raise BadRequest("sigmas", "must have one value for each of num_inference_steps")
        order.request = dataclasses.replace(order.request, steps=len(fields.sigmas or ()) or order.request.steps)
        sde = fields.sde(order.request.steps)
        rows = await asyncio.to_thread(fields.rows, len(prompts), order.request.seed, own.get("latents"))
        if sde and sde.logprobs:
            _refuse_lossy(order)
        request = RolloutRequest(order.request, prompts, negatives, rows, fields.sigmas, fields.generator_device, sde)
        await asyncio.to_thread(task.check, request)
        return request

    pictures, first = pop_pictures(general), fields.seed if isinstance(fields.seed, int) else None
    # As in verl-omni, only a negative prompt turns guidance on.
    images = dataclasses.replace(driver.model.images, blank_negative_prompt=None)
    given = {**general, "model": driver.name, "prompt": "-", "seed": first}
    order = await resolve_request(http, given, pictures, images, check=resolve, kind=RolloutRequest)
    request = await resolve(order)
    rows, sde = request.rows, request.sde

    async with order.pinned():
        events = order.run(task.flow, [dataclasses.replace(request, image=order.request)])
        [rollout] = [event.item async for event in events if isinstance(event.item, Rollout)]
    # A seed past 2**63 - 1 is the same to torch as its negative twin.
    seeds = np.array([row.seed % 2**64 for row in rows], np.uint64).view(np.int64)
    order.ignored += sorted(general.keys() & ENCODING_FIELDS | (set() if sde else own.keys() & SDE_FIELDS))
    if order.request.guidance <= 1:
        order.ignored += sorted(own.keys() & set(NEGATIVE))
    elif order.fields.guidance_scale is not None and not negatives:
        order.ignored.append(images.guidance_fields[0])
    summary = order.summary() | {"algorithm": fields.algorithm, "seed": rows[0].seed}
    headers = order.headers | ignoring(order.ignored) | {"x-seed": str(rows[0].seed)}
    body = await asyncio.to_thread(_save, rollout.tensors | {"seeds": seeds}, summary)
    return Response(body, media_type="application/octet-stream", headers=headers)


def _refuse_lossy(order: ImageGeneration) -> None:
    """A trainer recomputes log-probabilities with the whole model, and would not get these."""
    if order.versions and order.versions.options.quantization:
        raise BadRequest("logprobs", "cannot go with this server's quantization")
    if order.versions and order.versions.options.cache and not order.request.lossless:
        raise BadRequest("logprobs", 'cannot go with this server\'s step cache; send quality: "lossless"')


def _save(tensors: dict[str, Any], summary: dict[str, Any]) -> bytes:
    metadata = {name: value if isinstance(value, str) else json.dumps(value) for name, value in summary.items()}
    return safetensors.numpy.save({name: np.ascontiguousarray(each) for name, each in tensors.items()}, metadata)
