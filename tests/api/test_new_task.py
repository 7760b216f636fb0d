"""A new kind of task and its route, written here with no edit to the package."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar

import pytest
from fastapi import APIRouter, Request
from pydantic import Field

from graph.api.common.body import read_fields
from graph.api.common.context import request_context
from graph.api.common.describe import describe_route
from graph.api.common.replies import respond
from stages.contract import Job, Model, Stage, StageSpec
from stages.errors import BadSetup
from stages.outputs import Modality, Output
from stages.requests.fields import Fields, Seed, seed_of
from stages.requests.task import Generation, Task
from tests.support.api_client import wait_until
from tests.support.servers.in_process import serve_in_process

ROUTE = "/v1/rotations"
HELD, RELEASED = threading.Event(), threading.Event()


class RotationFields(Fields):
    ALIASES: ClassVar = {**Fields.ALIASES, "input": "text"}
    REFUSED: ClassVar = {"alphabet": ("latin",)}

    text: str
    shift: int | None = Field(None, ge=0, le=25)
    seed: Seed | None = None


@dataclass(kw_only=True, eq=False)
class RotationJob(Job):
    text: str
    shift: int


class RotationStage(Stage):
    def __init__(self, options):
        pass

    def open(self, message):
        return RotationJob(text=message["text"], shift=message["shift"])

    def step(self, jobs):
        for job in jobs:
            if job.text == "hold":
                HELD.set()
                RELEASED.wait(60)
            job.outputs.append("".join(chr((ord(letter) - 97 + job.shift) % 26 + 97) for letter in job.text))
            job.done = 1


async def rotate(request, stages):
    if request["text"] == "chain":
        other = await stages.context.resolve("rotation", {"model": "second", "text": "a"})
        async for item in other.subflow():
            yield item
        return
    yield Output(Modality.TEXT, await stages.call("rotor", request), finish_reason="stop")


class Rotation(Generation):
    async def reply(self):
        [final] = await self.results()
        if self.fields.text == "chain":
            return self.metrics(detailed=True)
        return {"text": final[Modality.TEXT].text, "seed": self.samples[0]["seed"], "request": self.context.id}


@dataclass(frozen=True)
class RotationTask(Task):
    fields = RotationFields

    shift: int = 13

    async def resolve(self, given, context):
        fields, ignored = self.fields.parse(given)
        values = {"shift": self.shift} | fields.model_dump(exclude_none=True)
        return Rotation(context, fields, rotate, [values | {"seed": seed_of(values)}], ignored)

    def abilities(self):
        return {"defaults": {"shift": self.shift}, "limits": self.fields.limits("shift")}

    def default_names(self):
        return {"shift"}

    def with_defaults(self, values):
        return dataclasses.replace(self, **values)


NAME = "rotor"
router = APIRouter()


def recognises(checkpoint):
    return NAME in checkpoint.read("config.json", required=False)


def describe(checkpoint):
    return Model(checkpoint, (StageSpec("rotor", f"{__name__}:RotationStage", 1),), rotation=RotationTask())


@router.post(ROUTE, **describe_route(RotationFields))
async def rotations(http: Request):
    generation = await request_context(http).resolve("rotation", await read_fields(http))
    return await respond(generation, await generation.reply())


@pytest.fixture
def serve(tmp_path, monkeypatch):
    (info := tmp_path / "rotor-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: rotor\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[stagegraph.families]\nrotor = {__name__}\n[stagegraph.routes]\nrotations = {__name__}:router\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "config.json").write_text('{"rotor": true}')
    return lambda **settings: serve_in_process(model=str(tmp_path), **settings)


def test_it_is_served_with_the_shared_rules_for_fields(serve):
    with serve() as api:
        reply = api.post(ROUTE, json={"input": "abz", "seed": 0, "colour": 1}, headers={"x-request-id": "r1"})
        assert reply.json() == {"text": "nom", "seed": 0, "request": "r1"}
        assert reply.headers["x-ignored-fields"] == "colour"
        nested = {"extra_body": {"text": "abz", "shift": 5, "alphabet": "latin"}, "extra_params": {"shift": 1}}
        assert api.post(ROUTE, json=nested).json()["text"] == "bca"
        for field, value in {"shift": 26, "alphabet": "greek", "input": "b", "model": "other"}.items():
            refusal = api.post(ROUTE, json={"text": "a", field: value})
            assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, field)
        assert api.post("/v1/images/generations", json={"prompt": "a"}).status_code == 400


def test_config_defaults_the_playground_and_openapi_follow_from_its_declaration(serve):
    with serve(defaults={"rotation": {"shift": "2"}}) as api:
        assert api.post(ROUTE, json={"text": "abz"}).json()["text"] == "cdb"
        [model] = api.get("/v1/playground").json()["models"]
        assert model["rotation"] == {"defaults": {"shift": 2}, "limits": {"shift": [0, 25]}}
        body = api.get("/openapi.json").json()["paths"][ROUTE]["post"]["requestBody"]["content"]["application/json"]
        assert (list(body["schema"]["properties"]), body["schema"]["required"]) == (["text", "shift", "seed"], ["text"])
    with pytest.raises(BadSetup, match=r"defaults\.shift: .*25"), serve(defaults={"shift": 26}):
        pass


def test_admission_and_the_deadline_hold_for_it(serve):
    with serve(max_requests=1) as api, ThreadPoolExecutor() as pool:
        held = pool.submit(api.post, ROUTE, json={"text": "hold"})
        try:
            wait_until(HELD.is_set)
            assert api.post(ROUTE, json={"text": "a"}).status_code == 429
        finally:
            RELEASED.set()
        assert held.result().json()["text"] == "ubyq"
        RELEASED.clear()
        try:
            assert api.post(ROUTE, json={"text": "hold"}, headers={"x-request-timeout": "0.2"}).status_code == 504
        finally:
            RELEASED.set()


def test_the_metrics_name_another_models_stage_by_its_address(serve, tmp_path):
    with serve(served_model_name="first", models=[{"model": str(tmp_path), "served_model_name": "second"}]) as api:
        metrics = api.post(ROUTE, json={"model": "first", "text": "chain"}).json()
    assert list(metrics["stage_durations"]) == ["rotor", "second/rotor", "queue_wait_ms"]
    assert metrics["stage_durations"]["rotor"] == 0
