"""The stages that run in this process, each on a thread of its own: those of a Serve replica, or of a `Pipeline`."""

import dataclasses
import functools
import os
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import Metric

from graph.runtime.references import References
from stages.contract import Stage, StageOptions, StageSpec
from stages.core.host import StageHost
from stages.core.step_loop import load_stage
from stages.messages import CallContext, ReplicaState

Survey = Callable[[], Awaitable[Sequence[ReplicaState]]]


@dataclass(frozen=True)
class HostedStage:
    address: str
    spec: StageSpec
    options: StageOptions
    holds_for: str | None = None  # the address of the stage during whose backlog this one holds new work


class LocalStageHandle(StageHost):
    """The `StageHandle` of a stage whose one replica is this host."""

    colocated = frozenset[str]()  # its caller is in this process already, so no flow needs to move

    def submit(
        self,
        message: Any,
        context: CallContext | None = None,
        inputs: AsyncIterable[Any] | None = None,
        references: References | None = None,
    ) -> AsyncGenerator[Any, None]:
        return super().submit(message, context, inputs)

    async def replicas(self) -> list[ReplicaState]:
        return [self.state()] if self.ready.done() and not self.loop.stopped.done() else []

    async def metrics(self) -> list[tuple[str, list[Metric]]]:
        return [(str(os.getpid()), self.collect_metrics()) for _ in await self.replicas()]

    async def can_wake(self) -> bool:
        return False


def start_stages(
    stages: Sequence[HostedStage],
    *,
    kind: type[LocalStageHandle] = LocalStageHandle,
    load: Callable[[StageSpec, StageOptions], Stage[Any]] = load_stage,
    elsewhere: Mapping[str, Survey] | None = None,
    node: str | None = None,
    gpus: Sequence[str] = (),
) -> Iterator[LocalStageHandle]:
    """Starts one stage at a time. Wait until it is `ready`, since loading and compiling change torch's global state.

    `elsewhere` gives the replicas of those stages in `holds_for` that are not in this process.
    """
    surveys = dict(elsewhere or {})

    async def replicas_of(address: str) -> Sequence[ReplicaState]:
        return await surveys[address]()

    for stage in stages:
        options = dataclasses.replace(stage.options, colocated=len(stages) > 1)
        same_memory = [each.spec.weight for each in stages if each.options.gpu == options.gpu]
        handle = kind(
            stage.address,
            stage.spec,
            functools.partial(load, stage.spec, options),
            options.step_timeout_s,
            next_stage=functools.partial(replicas_of, stage.holds_for) if stage.holds_for else None,
            node=node,
            gpus=gpus if options.gpu else (),
            memory_share=stage.spec.weight / sum(same_memory) if sum(same_memory) else 1 / len(same_memory),
        )
        surveys[stage.address] = handle.replicas
        yield handle
