"""The Serve replica that hosts a stage."""

import asyncio
import contextlib
import gc
import logging
import os
import pkgutil
import socket
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from typing import Any

import ray
from prometheus_client import Metric
from ray import serve
from ray.exceptions import RayError
from ray.serve.handle import DeploymentHandle
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from graph.serve import ray_internals
from graph.serve.handle import ServeStageHandle
from graph.serve.inputs import InputAddress, InputReceiver
from stages.contract import Stage, StageOptions, StageSpec
from stages.core.host import StageHost
from stages.core.step_loop import load_stage
from stages.errors import FORWARDED_ERRORS, StageLost
from stages.messages import CallContext, Command, ReplicaState

log = logging.getLogger("ray.serve")


def _set_threads(options: StageOptions) -> None:
    """Read when torch loads. Ray would allow one thread, and spinning ones would starve the other stages."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ["OMP_NUM_THREADS"] = str(max(1, min(cores // options.ranks, 4 if options.gpu else 16)))
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@ray.remote(num_cpus=0, max_retries=0, max_calls=1)
def _run_rank(spec: StageSpec, options: StageOptions, rank: int, address: tuple[str, int]) -> None:
    _set_threads(options)
    pkgutil.resolve_name("stages.execution.ranks:follow")(spec, options, rank, address)


def _start_ranks(spec: StageSpec, options: StageOptions) -> tuple[Callable[[], Stage[Any]], list[Any]]:
    """Starts the other ranks in the replica's placement group, and says how to build rank 0."""
    listener = socket.create_server((ray.util.get_node_ip_address(), 0))
    address, group = listener.getsockname()[:2], ray.util.get_current_placement_group()
    assert group is not None
    ranks = [
        _run_rank.options(
            num_gpus=bundle.get("GPU", 0),
            num_cpus=bundle.get("CPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
        ).remote(spec, options, rank, address)
        for rank, bundle in enumerate(group.bundle_specs[1:], 1)
    ]
    return lambda: pkgutil.resolve_name("stages.execution.ranks:Leader")(
        spec, options, address, listener.detach()
    ), ranks


class StageReplica:
    """Wraps a `StageHost` in what only Ray needs: ranks, Serve's hooks, and errors that can cross to the caller."""

    async def __init__(  # type: ignore[misc]
        self, address: str, spec: StageSpec, options: StageOptions, next_stage: DeploymentHandle | None
    ) -> None:
        """`next_stage` is given if this stage holds new work while that one has a backlog."""
        ray_internals.keep_replica_on_loopback()
        _set_threads(options)
        stage_log = logging.getLogger("stages")
        stage_log.handlers, stage_log.propagate = log.handlers, False  # these name the replica and the request
        stage_log.setLevel(log.getEffectiveLevel())
        build, ranks = _start_ranks(spec, options) if options.ranks > 1 else (lambda: load_stage(spec, options), [])
        next_replicas = None
        if next_stage and spec.feeds:
            next_replicas = ServeStageHandle(address.removesuffix(spec.name) + spec.feeds.stage, next_stage).replicas
        runtime = ray.get_runtime_context()
        self.actor_name = runtime.get_actor_name() or ""
        self.host = StageHost(
            address,
            spec,
            build,
            options.step_timeout_s,
            next_stage=next_replicas,
            node=runtime.get_node_id(),
            gpus=[str(each) for each in ray.get_gpu_ids()],
        )
        self.inputs = InputReceiver()
        self.watchers = [asyncio.create_task(self._watch(rank)) for rank in ranks]
        await asyncio.wrap_future(self.host.ready)
        self.host.loop.stopped.add_done_callback(self._exit)
        gc.freeze()  # or a full collection would walk all that torch has loaded, and stall every stream

    async def submit(self, message: Any, context: CallContext | None, takes_input: bool) -> AsyncGenerator[Any, None]:
        try:
            async with contextlib.AsyncExitStack() as stack:
                inputs = None
                if takes_input:
                    call_id, inputs = stack.enter_context(self.inputs.open())
                    yield InputAddress(self.actor_name, call_id)
                items = self.host.submit(message, context, inputs)
                async for item in await stack.enter_async_context(contextlib.aclosing(items)):
                    yield item
        except FORWARDED_ERRORS as refusal:  # sent as a value, since Serve would log it as a fault
            yield refusal
        except Exception as error:
            raise self._plain(error) from error

    async def command(self, command: Command) -> Any:
        try:
            return (await self.host.command(command))[0]
        except StageLost as loss:
            return loss
        except Exception as error:
            raise self._plain(error) from error

    async def state(self) -> ReplicaState:
        return self.host.state()

    async def metrics(self) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_id.unique_id, self.host.collect_metrics()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self.host.scaling_stats()

    async def record_routing_stats(self) -> dict[str, float]:
        return self.host.routing_stats()

    async def check_health(self) -> None:
        self.host.loop.check_health()

    def _exit(self, stopped: "Future[BaseException]") -> None:
        """Until a replica is dead, Serve keeps sending it calls, and among them the retries of its own."""
        log.error("Stage %s can no longer serve: %r", self.host.address, stopped.result())
        os._exit(1)

    def _plain(self, error: Exception) -> RuntimeError:
        """The error's own class might import torch in the caller's process."""
        return RuntimeError(f"stage {self.host.address} failed: {type(error).__name__}")

    async def _watch(self, rank: Any) -> None:
        """A rank that ends fails the replica, which Serve then replaces with all its ranks."""
        try:
            await rank
        except RayError as error:
            log.error("A rank of stage %s has stopped: %s", self.host.address, error)
        self.host.loop.fail(StageLost(self.host.spec.name))
