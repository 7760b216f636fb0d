"""A Serve graph that makes the calls of one image request and does nothing else, to show Serve's own cost.

Its replicas have the same environment as stagegraph's, and each call is a stream over gRPC, as a call to a stage is.
"""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request
from ray import serve
from ray.serve.handle import DeploymentHandle

from graph.serve import local_ray, ray_internals


class Echo:
    def __init__(self) -> None:
        ray_internals.keep_replica_on_loopback()

    async def submit(self, message: Any) -> AsyncIterator[Any]:
        yield message


@serve.ingress()
class Ingress:
    def __init__(self, *handles: DeploymentHandle) -> None:
        ray_internals.keep_replica_on_loopback()
        streams = [each.options(stream=True, method_name="submit") for each in handles]
        self.stages: list[Any] = [ray_internals.with_transport(each, grpc=True) for each in streams]
        self.api = FastAPI()
        self.api.get("/health")(lambda: "healthy")
        self.api.post("/v1/images/generations")(self.generate)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self.api

    async def generate(self, http: Request) -> Any:
        message = await http.json()
        for stage in self.stages:
            [message] = [item async for item in stage.remote(message)]
        return message


def app(_args: dict[str, Any]) -> serve.Application:
    from graph.deploy.builder import COMMON
    from graph.serve.environment import replica_environment

    local_ray.start_for_serve_run()
    options = {"ray_actor_options": {"num_cpus": 0, "runtime_env": {"env_vars": replica_environment()}}, **COMMON}
    stages = [serve.deployment(name=name, **options)(Echo).bind() for name in ("ar", "dit", "vae")]
    application: serve.Application = serve.deployment(name="ingress", **options)(Ingress).bind(*stages)
    return application
