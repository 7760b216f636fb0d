"""Keeps GPUs for one stage's replicas, by holding all of each but their slots."""

from collections.abc import Sequence
from typing import Any

import ray
from ray.serve.config import DeploymentActorConfig

from graph.serve.ray_internals import HEAD_NODE_RESOURCE


@ray.remote
class GpuReservation:
    def __init__(self, shares: Sequence[float]) -> None:
        self.group = ray.util.placement_group([{"GPU": share} for share in shares])  # it ends with this actor
        while not self.group.wait(60):
            pass


def reserving(shares: Sequence[float]) -> dict[str, Any]:
    """A deployment's options. Serve starts its replicas once the actor is ready, and ends the actor after them."""
    actor = DeploymentActorConfig(
        name="gpu_reservation",
        actor_class=GpuReservation,
        init_args=(tuple(shares),),
        # On the head, or it would end with a worker that holds none of these GPUs.
        actor_options={"num_cpus": 0, "resources": {HEAD_NODE_RESOURCE: 0.001}},
    )
    # A new version's reservation waits for the old one's GPUs, so all the old replicas must stop at once.
    return {"deployment_actors": [actor], "rolling_update_percentage": 1.0}
