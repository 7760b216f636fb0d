"""Finds the GPUs that stages can be placed on: this machine's, or those of the cluster that Ray is connected to."""

import logging
import os
from collections.abc import Sequence

import ray

from graph.config.devices import VISIBLE, count_gpus, use_devices
from graph.deploy.placement import Gpus
from graph.serve import ray_internals
from stages.errors import BadSetup

NODE_GROUP_LABEL = "ray.io/node-group"  # on the nodes that KubeRay or Ray's launcher starts
log = logging.getLogger("ray.serve")


def find_gpus(stated: int | None, devices: Sequence[int] = (), *, local: bool = False) -> Gpus:
    """`stated` and `devices` are the config's. `local` says that a Ray will be started on this machine, after this."""
    if ray.is_initialized():
        if devices:
            log.warning("devices: Ray is running already and picks the GPUs, so only their number is used")
        return _of_cluster(stated)
    if devices:
        use_devices(devices)
    present = count_gpus()
    if not local or "RAY_OVERRIDE_RESOURCES" in os.environ:  # Ray may have other GPUs than those that are seen here
        return Gpus(present if stated is None else stated)
    limit = present or (0 if os.environ.get(VISIBLE) == "" else ray_internals.detected_gpus())
    if stated and not limit:
        raise BadSetup(f"num_gpus: is {stated}, and this machine shows no GPU; leave it out to use the CPU")
    if stated and stated > limit:
        log.warning("num_gpus: is %d, and this machine has %d, so the stages are placed on those", stated, limit)
    return Gpus(present if stated is None else min(stated, limit), limit=limit)


def _of_cluster(stated: int | None) -> Gpus:
    """The builder may run on any node, so that node's own GPUs say nothing."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    counts = [count for node in nodes if (count := int(node["Resources"].get("GPU", 0)))]
    present = sum(counts)
    managed = any(NODE_GROUP_LABEL in node["Labels"] for node in nodes)
    # `serve deploy` builds in a task, and is often run before the workers have joined.
    may_grow = managed or ray_internals.is_worker() or (stated or 0) > present
    if (stated or 0) > present:
        log.info("The cluster has %d of the %d GPU(s) in num_gpus. Replicas wait for the others.", present, stated)
    elif may_grow and stated is None:
        log.warning("Placing on the %d GPU(s) that the cluster has now. If more may join, state num_gpus.", present)
    one_node = len(counts) <= 1 and not managed and (stated or 0) <= present
    return Gpus(present if stated is None else stated, one_node, limit=None if may_grow else present)
