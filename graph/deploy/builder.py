"""Turns plans into Serve deployments, one for each stage, and gives the ingress its options."""

import logging
from collections.abc import Sequence
from typing import Any

from ray import serve
from ray.serve.config import AutoscalingPolicy, RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from graph.config.schema import Config
from graph.deploy.gpus import find_gpus
from graph.deploy.plan import INGRESS, Plan, plan_stages
from graph.runtime.served_models import ServedModels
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


def plan_deployments(config: Config, served: ServedModels, *, local: bool = False) -> list[Plan]:
    """Plans the stages on the GPUs that Ray has or will have, and logs where they go."""
    local_ray.join_for_serve_run()
    gpus = find_gpus(config.stated_gpus, config.devices, local=local or local_ray.serve_run_will_start())
    plans = plan_stages(config, served, gpus)
    for name, model in served.models.items():
        log.info("Serving %s%s. %s", name, " with random weights" * model.checkpoint.dummy, model.about or "")
    for task, why in served.missing.items():
        log.info("No %s: %s", "speech" if task == "speech" else "word times", why)
    log.info("Placement: %s", "; ".join(f"{each.address} on {each.placement.where}" for each in plans))
    return plans


def bind_stages(plans: Sequence[Plan]) -> dict[str, serve.Application]:
    """By address."""
    stages: dict[str, serve.Application] = {}
    for each in reversed(plans):  # a stage that holds work needs a handle to a later one
        next_stage = stages[each.holds_for] if each.holds_for else None
        stages = {
            each.address: stage_deployment(each).bind(each.address, each.spec, each.options, next_stage),
            **stages,
        }
    return stages


def stage_handle(stage: Plan, handle: DeploymentHandle) -> ServeStageHandle:
    """A queued call that is moved may just have begun, so those of a stage that allows no retry stay where they are."""
    rebalance = stage.config.max_replicas > 1 and stage.spec.retry and not stage.holds_for
    return ServeStageHandle(stage.address, handle, grpc=stage.spec.realtime, rebalance=rebalance)


def ingress_deployment(config: Config, ingress: type) -> serve.Deployment:
    # Left to Ray, an ingress could land on a GPU node, and keep it from being given back.
    node = {config.ingress_resource: 1} if config.ingress_resource else {ray_internals.HEAD_NODE_RESOURCE: 0.001}
    # On one event loop, the ingress accepts requests no faster than it reads them, which its router counts on.
    options: dict[str, Any] = {"ray_actor_options": _actor_options(0, {}, realtime=True) | {"resources": node}}
    options["request_router_config"] = RequestRouterConfig(request_router_class=IngressRouter)  # type: ignore[arg-type]
    options |= {"num_replicas": config.ingress_replicas, "graceful_shutdown_timeout_s": config.drain_timeout_s}
    deployment: serve.Deployment = serve.deployment(name=INGRESS, **options, **COMMON)(ingress)
    return deployment


def _actor_options(gpus: float, env: dict[str, str], *, realtime: bool) -> dict[str, Any]:
    env = (REALTIME if realtime else {}) | env
    return {"num_cpus": 0, "num_gpus": gpus} | ({"runtime_env": {"env_vars": env}} if env else {})


def stage_deployment(stage: Plan) -> serve.Deployment:
    actor, max_replicas = (
        _actor_options(stage.share, stage.config.env, realtime=stage.spec.realtime),
        stage.config.max_replicas,
    )
    options = {"ray_actor_options": actor, "health_check_period_s": max(2, max_replicas / 32), **COMMON}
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
    if max_replicas > 1 or stage.spec.realtime:
        period_s = (
            max(0.5, max_replicas / 32) if max_replicas > 1 else 10
        )  # each report passes through Serve's one controller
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
    deployment: serve.Deployment = serve.deployment(name=stage.deployment, **options)(StageReplica)
    return deployment
