"""Joins the HTTP API to Ray Serve: the ingress deployment, and the application of which it is the entry."""

import os
import uuid
from dataclasses import dataclass, field, replace

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from graph.config.api_keys import digests_by_quick_hash, keys_in_environment
from graph.config.schema import Config
from graph.deploy import builder
from graph.deploy.live_deployer import LiveDeployer
from graph.deploy.placement import Gpus
from graph.deploy.plan import Plan
from graph.runtime.served_models import ServedModels, open_served_models
from graph.runtime.telemetry import tracing
from graph.serve import heap, local_ray, ray_internals
from graph.serve.live.peers import RayPeers


@dataclass(frozen=True)
class Build:
    """What only the process that built the application knows."""

    id: str
    gpus: Gpus
    from_manifest: bool  # Serve's controller had it built from a config, as for `serve deploy` and KubeRay
    # By each secret's SHA-256. Serve stores a deployment's arguments, so only a Ray started for it gets these.
    key_digests: dict[str, str] = field(repr=False)


@serve.ingress()
class Ingress:
    def __init__(
        self,
        config: Config,
        served: ServedModels,
        plans: list[Plan],
        handles: dict[str, DeploymentHandle],
        otel_variables: dict[str, str],
        build: Build,
    ) -> None:
        """`otel_variables` are those of the process that built the application. This node's own win."""
        from graph.api import server  # here, since the builder needs none of the API
        from graph.api.app import create_app

        ray_internals.keep_replica_on_loopback()
        os.environ.update(otel_variables | dict(os.environ))
        table = {
            each.address: builder.stage_handle(each, handles[each.address]) for each in plans if each.address in handles
        }
        name = serve.get_replica_context().app_name
        application = f"{ray.get_runtime_context().gcs_address}/{name}"
        instance = uuid.uuid5(uuid.NAMESPACE_URL, application).hex
        deployer = LiveDeployer(config, name, build.gpus, handles.values(), from_manifest=build.from_manifest)
        self.api = create_app(served, table, config, plans, instance, RayPeers(name, build.id), deployer)
        self.api.state.runtime.keys.remember(build.key_digests | digests_by_quick_hash(keys_in_environment()))
        tracing.share_provider()
        self.api.state.traffic.server_gives_ids = True
        self.api.state.job_runner.set_request_id = ray_internals.set_request_id
        host, port = ray_internals.http_address()
        self.api.state.listen_host = host
        if local_ray.has_direct_ingress():
            server.install(self.api, host, port, name, ray_internals.set_request_id, shared=config.ingress_replicas > 1)
        heap.settle()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self.api

    async def start_draining(self) -> float:
        """Gives the seconds that open requests have to finish."""
        self.api.state.drain.start()
        return float(self.api.state.drain.timeout_s)

    async def wait_until_drained(self) -> None:
        await self.api.state.drain.wait()


def build(config: Config, served: ServedModels | None = None, *, local: bool = False) -> serve.Application:
    """`local` says that the caller will start a Ray on this machine for it."""
    served = served or open_served_models(config)
    plans, gpus = builder.plan_deployments(config, served, local=local)
    key_digests = digests_by_quick_hash(config.api_keys) if local or local_ray.serve_run_will_start() else {}
    about = Build(uuid.uuid4().hex, gpus, from_manifest=ray_internals.is_worker(), key_digests=key_digests)
    removed = set[str]()
    if config.admin_key and not about.from_manifest:
        plans, removed = [each.rescalable() for each in plans], _removed_models(config, served, plans)
    deployed = [each for each in plans if each.model not in removed]
    kept = {name: model for name, model in served.models.items() if name not in removed}
    builder.announce(replace(served, models=kept), deployed)
    stages = builder.bind_stages(deployed)
    return builder.ingress_deployment(config, Ingress).bind(config, served, plans, stages, tracing.variables(), about)


def _removed_models(config: Config, served: ServedModels, plans: list[Plan]) -> set[str]:
    """The first ingress makes the stored changes, but a model that they have removed is not to be loaded at all."""
    from graph.live import models, state, stored

    configured = state.State.of(config, served, plans)
    changes = stored.read_stored(config, stored.server_name(config, configured.models)).changes
    return models.left_out(configured, changes)
