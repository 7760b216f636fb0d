"""Handles to stages that run in this process, each on a thread of its own."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence

from prometheus_client import Metric

from graph.deploy.plan import Plan
from stages.core.host import StageHost
from stages.core.step_loop import load_stage
from stages.errors import BadSetup
from stages.messages import ReplicaState


class LocalStageHandle(StageHost):
    """The `StageHandle` of a stage whose one replica is this host."""

    async def replicas(self) -> list[ReplicaState]:
        return [self.state()] if self.ready.done() and not self.loop.stopped.done() else []

    async def metrics(self) -> list[tuple[str, list[Metric]]]:
        return [(str(os.getpid()), self.collect_metrics()) for _ in await self.replicas()]

    async def can_wake(self) -> bool:
        return False


@contextlib.contextmanager
def local_handles(plans: Sequence[Plan]) -> Iterator[dict[str, LocalStageHandle]]:
    """By address. There is one copy of each stage, whatever its number of replicas."""
    for each in plans:
        if each.options.ranks > 1:
            raise BadSetup(f"stages.{each.spec.name}: several ranks need a server; use stagegraph serve")
    handles: dict[str, LocalStageHandle] = {}

    async def replicas_of(address: str) -> list[ReplicaState]:
        return await handles[address].replicas()

    with contextlib.ExitStack() as stack:
        for each in plans:  # one at a time, since loading a model changes torch's defaults for a moment
            build = functools.partial(load_stage, each.spec, each.options)
            next_stage = functools.partial(replicas_of, each.holds_for) if each.holds_for else None
            handle = LocalStageHandle(
                each.address, each.spec, build, each.options.step_timeout_s, next_stage=next_stage
            )
            handle.ready.result()
            handles[each.address] = stack.enter_context(contextlib.closing(handle))
        yield handles
