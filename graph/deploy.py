"""The only file that knows Ray Serve: one deployment for each stage, and the ingress with the driver."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncGenerator
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.handle import DeploymentHandle

from graph.api import create_app
from graph.config import Config, StageConfig
from graph.driver import Driver, ReplicaState, StageLost
from graph.placement import count_gpus, in_words, place
from stages.batching import StepLoop, load_stage
from stages.contract import Model, StageOptions, StageSpec
from stages.errors import BadRequest, BadSetup
from stages.families import DEMO_NAME, open_model

STATUS_TIMEOUT_S = 3.0
# Requests wait in each stage's own loop, where they can be batched, ordered and counted.
COMMON: dict[str, Any] = {"max_ongoing_requests": 10_000, "logging_config": {"enable_access_log": False}}
log = logging.getLogger("ray.serve")


class StageReplica:
    async def __init__(self, spec: StageSpec, options: StageOptions) -> None:  # type: ignore[misc]
        # Read when torch loads. Ray would allow one thread, and spinning ones would starve the other stages.
        os.environ["OMP_NUM_THREADS"] = str(min(_cores(), 4 if options.gpu else 16))
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        self.loop = StepLoop(lambda: load_stage(spec, options))
        await asyncio.wrap_future(self.loop.ready)
        self.device = self.loop.stage.device_name
        if self.device != "cpu":
            self.device += ":" + ",".join(map(str, ray.get_gpu_ids()))
        log.info("Stage %s is ready on %s", spec.name, self.device)

    async def submit(self, message: Any) -> AsyncGenerator[Any, None]:
        try:
            async with contextlib.aclosing(self.loop.submit(message)) as items:
                async for item in items:
                    yield item
        except BadRequest as refusal:  # sent as a value, since Serve would log it as a fault
            yield refusal

    async def state(self) -> ReplicaState:
        self.loop.check_health()
        return ReplicaState(os.getpid(), ray.get_runtime_context().get_node_id(), self.device, *self.loop.load())

    async def check_health(self) -> None:
        self.loop.check_health()


class ServeLink:
    """The driver's link to a stage that is a deployment."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self.handle, self.streaming = handle, handle.options(stream=True, method_name="submit")

    async def submit(self, message: Any) -> AsyncGenerator[Any, None]:
        response: Any = self.streaming.remote(message)
        try:
            async for item in response:
                if isinstance(item, BadRequest):
                    raise item
                yield item
        except (asyncio.CancelledError, GeneratorExit):
            response.cancel()
            raise
        except RayTaskError as error:
            raise RuntimeError(f"stage {self.handle.deployment_name} failed: {type(error.cause).__name__}") from error
        except RayActorError as error:
            raise StageLost(self.handle.deployment_name) from error

    async def replicas(self) -> list[ReplicaState]:
        try:
            answers = self.handle.broadcast("state").results_async(timeout_s=STATUS_TIMEOUT_S, return_exceptions=True)
            return [state for state in await answers if isinstance(state, ReplicaState)]
        except Exception:  # whatever the cause, no replica can be shown to serve
            return []


@serve.ingress()
class Ingress:
    def __init__(self, config: Config, model: Model, handles: dict[str, DeploymentHandle]) -> None:
        links = {name: ServeLink(handle) for name, handle in handles.items()}
        self.api = create_app(Driver(served_name(config), model, links), config)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self.api


def build(config: Config) -> serve.Application:
    model = open_model(config.model, dummy=config.load_format == "dummy")
    configs = _stage_configs(config, model)
    shares = place(model.stages, configs, count_gpus() if config.num_gpus is None else config.num_gpus)
    log.info("Serving %s%s", served_name(config), " with random weights" * model.checkpoint.dummy)
    log.info("Placement: %s", ", ".join(f"{name} on {in_words(share)}" for name, share in shares.items()))
    if model.about:
        log.info("%s", model.about)
    handles = {}
    for spec in model.stages:
        stage, share = configs[spec.name], shares[spec.name]
        keys = {"enforce_eager", *spec.settings}
        given = config.model_dump(include=keys, exclude_none=True) | stage.model_dump(include=keys, exclude_none=True)
        options = StageOptions(model.checkpoint, gpu=share > 0, **given)
        handles[spec.name] = serve.deployment(
            name=spec.name,
            num_replicas=stage.num_replicas,
            ray_actor_options={"num_cpus": 0, "num_gpus": share},
            **COMMON,
        )(StageReplica).bind(spec, options)
    ingress = serve.deployment(name="ingress", ray_actor_options={"num_cpus": 0}, **COMMON)(Ingress)
    return ingress.bind(config, model, handles)


def served_name(config: Config) -> str:
    return config.served_model_name or config.model or DEMO_NAME


def _stage_configs(config: Config, model: Model) -> dict[str, StageConfig]:
    specs = {spec.name: spec for spec in model.stages}
    for name, stage in config.stages.items():
        if name not in specs:
            raise BadSetup(f"stages.{name}: this model has no such stage; its stages are {', '.join(specs)}")
        for key in sorted(
            stage.model_fields_set - {"num_replicas", "num_gpus", "enforce_eager", *specs[name].settings}
        ):
            raise BadSetup(f"stages.{name}.{key}: this stage has no such setting")
    return {name: config.stages.get(name, StageConfig()) for name in specs}


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
