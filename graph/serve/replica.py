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

from graph.runtime.driver import ReplicaState
from graph.runtime.stage_metrics import StageMetrics
from graph.serve import ray_internals
from graph.serve.autoscaling import Load
from graph.serve.handle import Queued, ServeStageHandle
from stages.contract import Stage, StageOptions, StageSpec
from stages.core.pacing import Pacer
from stages.core.step_loop import StepLoop, load_stage
from stages.errors import TOLD, StageLost
from stages.messages import Backlog, Command, Progress, Report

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
    async def __init__(self, spec: StageSpec, options: StageOptions, fed: DeploymentHandle | None) -> None:  # type: ignore[misc]
        ray_internals.keep_replica_on_loopback()
        _set_threads(options)
        logging.getLogger("stages").handlers = log.handlers  # which name the replica and the request
        logging.getLogger("stages").propagate = False
        build, ranks = _start_ranks(spec, options) if options.ranks > 1 else (lambda: load_stage(spec, options), [])
        self.spec, self.loop = spec, StepLoop(build, options.step_timeout_s)
        self.watchers = [asyncio.create_task(self._watch(rank)) for rank in ranks]
        await asyncio.wrap_future(self.loop.ready)
        self.fed = fed and ServeStageHandle(fed)
        self.pacer = Pacer(self._backlogs, self.loop.stage.max_batch)
        self.device = self.loop.stage.device_name
        self.gpus = self.loop.stage.rank_gpus or [str(each) for each in ray.get_gpu_ids()]
        if self.device != "cpu":
            self.device += ":" + ",".join(map(str, ray.get_gpu_ids()))
        self.load, self.gauges = Load(self.loop.stage.max_batch), StageMetrics(self.device)
        self.loop.on_step = self._stepped
        self.loop.stopped.add_done_callback(self._die)
        gc.freeze()  # or a full collection would walk all that torch has loaded, and stall every stream
        log.info("Stage %s is ready on %s", spec.name, self.device)

    async def submit(self, message: Any) -> AsyncGenerator[Any, None]:
        feeds, steps = self.spec.feeds, 0
        try:
            with self.pacer.hold(feeds.cost(message)) if self.fed and feeds else contextlib.nullcontext() as go:
                async with contextlib.aclosing(self.loop.submit(message, go)) as items:
                    async for item in items:
                        if isinstance(item, Progress):
                            if not steps and sum(self.loop.load()) > self.loop.stage.max_batch:
                                item = Queued(item.done, item.total)
                            steps = item.total
                        elif isinstance(item, Report):
                            self._finished(item, steps)
                        if not (self.spec.realtime and isinstance(item, Progress)):
                            yield item
        except TOLD as refusal:  # sent as a value, since Serve would log it as a fault
            yield refusal
        except Exception as error:
            self.gauges.failures.inc()
            raise self._plain(error) from error

    async def command(self, command: Command) -> Any:
        try:
            return (await self.loop.command(command))[0]
        except StageLost as loss:
            return loss
        except Exception as error:
            raise self._plain(error) from error

    async def state(self) -> ReplicaState:
        loop, node = self.loop, ray.get_runtime_context().get_node_id()
        loop.check_health()
        ranks = loop.stage.rank_pids, self.gpus
        return ReplicaState(os.getpid(), node, self.device, *loop.load(), loop.backlog(), *ranks)

    async def metrics(self) -> tuple[str, list[Metric]]:
        name = serve.get_replica_context().replica_id.unique_id
        return name, self.gauges.collect(self.loop.backlog(), self.loop.stage.peak_memory_mb())

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self.load.for_scaling(self.loop.backlog(), sum(self.loop.load()))

    async def record_routing_stats(self) -> dict[str, float]:
        return self.load.for_routing(self.loop.backlog(), sum(self.loop.load()))

    async def check_health(self) -> None:
        self.loop.check_health()

    def _stepped(self, batch: int, seconds: float) -> None:
        self.load.stepped(batch, seconds)
        self.gauges.stepped(batch, seconds)

    def _finished(self, report: Report, steps: int) -> None:
        self.pacer.lead_s = report.run_s
        self.load.finished(report.run_s)
        self.gauges.finished(report, steps)
        if not self.spec.realtime:
            log.info("Stage %s ran for %.3f s, after %.3f s in line", self.spec.name, report.run_s, report.queued_s)

    def _die(self, stopped: "Future[BaseException]") -> None:
        """Until a replica is dead, Serve keeps sending it calls, and among them the retries of its own."""
        log.error("Stage %s can no longer serve: %r", self.spec.name, stopped.result())
        os._exit(1)

    def _plain(self, error: Exception) -> RuntimeError:
        """The error's own class might import torch where it lands."""
        return RuntimeError(f"stage {self.spec.name} failed: {type(error).__name__}")

    async def _backlogs(self) -> list[Backlog]:
        return [state.backlog for state in await self.fed.replicas()] if self.fed else []

    async def _watch(self, rank: Any) -> None:
        """A rank that ends fails the replica, which Serve then replaces with all its ranks."""
        try:
            await rank
        except RayError as error:
            log.error("A rank of stage %s has stopped: %s", self.spec.name, error)
        self.loop.fail(StageLost(self.spec.name))
