"""Runs a request's samples through their flow, and merges what they yield into one stream."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from stages.contract import Model, Stages
from stages.messages import Backlog, Progress, Report


@dataclass(frozen=True)
class ReplicaState:
    pid: int
    node: str
    device: str
    running: int
    queued: int
    backlog: Backlog
    rank_pids: Sequence[int] = ()


class Link(Protocol):
    def submit(self, message: Any) -> AsyncGenerator[Any, None]:
        """As `StepLoop.submit`, on one of the stage's replicas."""

    async def replicas(self) -> list[ReplicaState]:
        """Those that can serve now."""


@dataclass(frozen=True)
class Event:
    sample: int
    item: Any  # an output of the flow, or a stage's Progress or Report
    stage: str | None = None  # set for the last two


class Calls:
    """One sample's `Stages`. Progress and reports go past the flow, straight to the request's stream."""

    def __init__(self, links: Mapping[str, Link], sample: int, emit: Callable[[Event], None]) -> None:
        self.links, self.sample, self.emit = links, sample, emit
        self.open = contextlib.AsyncExitStack()  # closing it stops every stage that still works for this sample

    async def stream(self, stage: str, message: Any) -> AsyncIterator[Any]:
        async for item in await self.open.enter_async_context(contextlib.aclosing(self.links[stage].submit(message))):
            if isinstance(item, Progress | Report):
                self.emit(Event(self.sample, item, stage))
            else:
                yield item

    async def call(self, stage: str, message: Any) -> Any:
        return [item async for item in self.stream(stage, message)][-1]


@dataclass(frozen=True)
class Driver:
    name: str
    model: Model
    links: Mapping[str, Link]

    async def run(
        self, flow: Callable[[Any, Stages], AsyncIterator[Any]], samples: Sequence[Any]
    ) -> AsyncGenerator[Event, None]:
        """The first failure, or closing the stream, stops all samples."""
        events = asyncio.Queue[Event | asyncio.Task[None]]()

        async def run_sample(index: int) -> None:
            calls = Calls(self.links, index, events.put_nowait)
            async with calls.open:
                async for output in flow(samples[index], calls):
                    events.put_nowait(Event(index, output))

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                task.exception()  # marks it as seen, should another sample's failure be raised first
            events.put_nowait(task)

        tasks = [asyncio.create_task(run_sample(index)) for index in range(len(samples))]
        for task in tasks:
            task.add_done_callback(ended)
        try:
            for _ in tasks:
                while isinstance(event := await events.get(), Event):
                    yield event
                event.result()
        finally:
            for task in tasks:
                task.cancel()

    async def survey(self) -> dict[str, list[ReplicaState]]:
        states = await asyncio.gather(*(link.replicas() for link in self.links.values()))
        return dict(zip(self.links, states, strict=True))
