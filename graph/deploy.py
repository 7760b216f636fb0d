"""Builds the Serve application: one deployment for each stage, and the ingress with the driver."""

import gc
import logging
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from graph.api import create_app
from graph.config import Config
from graph.lineup import Lineup, open_lineup
from graph.placement import in_words
from graph.plan import Plan, plan_lineup
from graph.replica import ServeLink, StageReplica

# Requests wait in each stage's own loop, where they can be batched, ordered and counted.
COMMON: dict[str, Any] = {"max_ongoing_requests": 10_000, "logging_config": {"enable_access_log": False}}
# For both ends of a realtime stage's calls: one event loop, and room for a recording to clone.
REALTIME = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**28),
}
log = logging.getLogger("ray.serve")


@serve.ingress()
class Ingress:
    def __init__(self, config: Config, lineup: Lineup, plans: list[Plan], handles: dict[str, DeploymentHandle]) -> None:
        links = {each.name: ServeLink(handles[each.name], direct=each.spec.realtime) for each in plans}
        self.api = create_app(lineup, links, config, plans)
        gc.freeze()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self.api


def build(config: Config, lineup: Lineup | None = None) -> serve.Application:
    lineup = lineup or open_lineup(config)
    plans = plan_lineup(config, lineup)
    for name, model in lineup.models.items():
        log.info("Serving %s%s. %s", name, " with random weights" * model.checkpoint.dummy, model.about or "")
    for task, why in lineup.missing.items():
        log.info("No %s: %s", "speech" if task == "speech" else "word times", why)
    places = (f"{each.name} on {in_words(each.share, each.options.ranks)}" for each in plans)
    log.info("Placement: %s", ", ".join(places))
    stages: dict[str, serve.Application] = {}
    for each in reversed(plans):  # a stage that holds work needs a handle to a later one
        fed = stages[lineup.deployment(each.model, each.spec.feeds.stage)] if each.holds and each.spec.feeds else None
        stages = {each.name: _deployment(each).bind(each.spec, each.options, fed), **stages}
    actor = _actor(0, realtime=any(each.spec.realtime for each in plans)) | {
        "resources": {"node:__internal_head__": 0.001}
    }
    ingress = serve.deployment(name="ingress", ray_actor_options=actor, **COMMON)(Ingress)
    return ingress.bind(config, lineup, plans, stages)


def _actor(gpus: float, *, realtime: bool) -> dict[str, Any]:
    return {"num_cpus": 0, "num_gpus": gpus} | ({"runtime_env": {"env_vars": REALTIME}} if realtime else {})


def _deployment(stage: Plan) -> serve.Deployment:
    actor = _actor(stage.share, realtime=stage.spec.realtime)
    options = {"num_replicas": stage.replicas, "ray_actor_options": actor, **COMMON}
    if stage.options.ranks > 1:
        bundle = {"GPU": stage.share} if stage.share else {"CPU": 0.01}  # a bundle may not be empty
        options |= {"placement_group_bundles": [bundle] * stage.options.ranks, "health_check_period_s": 2}
    deployment: serve.Deployment = serve.deployment(name=stage.name, **options)(StageReplica)
    return deployment
