"""Builds the Serve application: one deployment for each stage, and the ingress with the driver."""

import gc
import logging
import uuid
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.config import AutoscalingPolicy, RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from graph.api.app import create_app
from graph.config.schema import Config
from graph.deploy.gpus import find_gpus
from graph.deploy.plan import Plan, plan_stages
from graph.runtime.served_models import ServedModels, open_served_models
from graph.serve import local_ray, ray_internals
from graph.serve.autoscaling import BacklogAutoscalingPolicy
from graph.serve.handle import ServeStageHandle
from graph.serve.ingress_router import IngressRouter
from graph.serve.replica import StageReplica
from graph.serve.reservation import reserving
from graph.serve.router import LeastBacklogRouter

# Requests wait in each stage's own loop, where they can be batched, ordered and counted.
COMMON: dict[str, Any] = {"max_ongoing_requests": 10_000, "logging_config": {"enable_access_log": False}}
# For both ends of a realtime stage's calls: one event loop, and room for a recording to clone.
REALTIME = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**28),
}
DRAIN_S = 3600
log = logging.getLogger("ray.serve")


@serve.ingress()
class Ingress:
    def __init__(
        self, config: Config, served: ServedModels, plans: list[Plan], handles: dict[str, DeploymentHandle]
    ) -> None:
        ray_internals.keep_replica_on_loopback()
        links = {}
        for each in plans:
            moves = each.config.most_replicas > 1 and not _held_for(each, served, plans)
            links[each.name] = ServeStageHandle(
                handles[each.name], grpc=each.spec.realtime, rebalance=moves and each.spec.retry
            )
        application = f"{ray.get_runtime_context().gcs_address}/{serve.get_replica_context().app_name}"
        self.api = create_app(served, links, config, plans, uuid.uuid5(uuid.NAMESPACE_URL, application).hex)
        self.api.state.traffic.proxied = True
        self.api.state.video_jobs.set_request_id = ray_internals.set_request_id
        self.api.state.listen_host, _ = ray_internals.http_address()
        gc.freeze()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self.api

    async def start_draining(self) -> float:
        """Gives the seconds that open requests have to finish."""
        self.api.state.drain.start()
        return float(self.api.state.drain.timeout_s)

    async def wait_until_drained(self) -> None:
        await self.api.state.drain.wait()


def build(config: Config, served: ServedModels | None = None, *, local: bool = False) -> serve.Application:
    served = served or open_served_models(config)
    local_ray.join_for_serve_run()
    gpus = find_gpus(config.stated_gpus, config.devices, local=local or local_ray.serve_run_will_start())
    plans = plan_stages(config, served, gpus)
    for name, model in served.models.items():
        log.info("Serving %s%s. %s", name, " with random weights" * model.checkpoint.dummy, model.about or "")
    for task, why in served.missing.items():
        log.info("No %s: %s", "speech" if task == "speech" else "word times", why)
    log.info("Placement: %s", "; ".join(f"{each.name} on {each.placement.where}" for each in plans))
    stages: dict[str, serve.Application] = {}
    for each in reversed(plans):  # a stage that holds work needs a handle to a later one
        fed = _held_for(each, served, plans)
        stages = {
            each.name: stage_deployment(each).bind(each.name, each.spec, each.options, fed and stages[fed]),
            **stages,
        }
    # Left to Ray, an ingress could land on a GPU node, and keep it from being given back.
    node = {config.ingress_resource: 1} if config.ingress_resource else {ray_internals.HEAD_NODE_RESOURCE: 0.001}
    # On one event loop, the ingress accepts requests no faster than it reads them, which its router counts on.
    options: dict[str, Any] = {"ray_actor_options": _actor(0, {}, realtime=True) | {"resources": node}}
    options["request_router_config"] = RequestRouterConfig(request_router_class=IngressRouter)  # type: ignore[arg-type]
    ingress = serve.deployment(name="ingress", num_replicas=config.ingress_replicas, **options, **COMMON)
    return (
        ingress(Ingress).options(graceful_shutdown_timeout_s=config.drain_timeout_s).bind(config, served, plans, stages)
    )


def _held_for(stage: Plan, served: ServedModels, plans: list[Plan]) -> str | None:
    """The deployment for whose backlog this stage holds new work. That would mislead an autoscaler of either."""
    if not (stage.holds and stage.spec.feeds):
        return None
    fed = served.deployment(stage.model, stage.spec.feeds.stage)
    scales = any(each.config.autoscaling_config for each in plans if each.name in (stage.name, fed))
    return None if scales and not stage.config.hold_for_backlog else fed


def _actor(gpus: float, env: dict[str, str], *, realtime: bool) -> dict[str, Any]:
    env = (REALTIME if realtime else {}) | env
    return {"num_cpus": 0, "num_gpus": gpus} | ({"runtime_env": {"env_vars": env}} if env else {})


def stage_deployment(stage: Plan) -> serve.Deployment:
    actor, most = _actor(stage.share, stage.config.env, realtime=stage.spec.realtime), stage.config.most_replicas
    options = {"ray_actor_options": actor, "health_check_period_s": max(2, most / 32), **COMMON}
    if scaling := stage.config.autoscaling_config:
        policy = AutoscalingPolicy(
            policy_function=BacklogAutoscalingPolicy, policy_kwargs={"target_backlog_s": scaling.target_backlog_s}
        )
        own = {"policy": policy, "metrics_interval_s": min(scaling.look_back_period_s / 3, 10)}
        options["autoscaling_config"] = scaling.model_dump(exclude={"target_backlog_s"}) | own
        options["graceful_shutdown_timeout_s"] = DRAIN_S
    else:
        options["num_replicas"] = stage.replicas
    if stage.config.graceful_shutdown_timeout_s is not None:
        options["graceful_shutdown_timeout_s"] = stage.config.graceful_shutdown_timeout_s
    if most > 1 or stage.spec.realtime:
        period_s = max(0.5, most / 32) if most > 1 else 10  # each report passes through Serve's one controller
        routing: dict[str, Any] = {
            "request_router_class": LeastBacklogRouter,
            "request_router_kwargs": {"period_s": period_s},
        }
        routing["request_routing_stats_period_s"] = period_s
        options["request_router_config"] = RequestRouterConfig(**routing)
    if stage.placement.reserved:
        options |= reserving(stage.placement.reserved)
    if stage.options.ranks > 1:
        bundle = {"GPU": stage.share} if stage.share else {"CPU": 0.01}  # a bundle may not be empty
        options["placement_group_bundles"] = [bundle] * stage.options.ranks
    deployment: serve.Deployment = serve.deployment(name=stage.name, **options)(StageReplica)
    return deployment
