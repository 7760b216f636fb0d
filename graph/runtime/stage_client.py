"""A flow's calls to its stages. One whose replica is lost is made again, and nothing else is."""

import asyncio
import collections
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from graph.runtime.sent_outputs import Diverged, SentOutputs
from stages.errors import BatchOOMError, OutOfMemory, RetriesExhaustedError, StageLost
from stages.messages import Progress, Report
from stages.outputs import Event

MAX_SHRINKS = 10  # each halves the stage's batches
PAUSE_S = 0.2
log = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Retries:
    most: int = 0
    # By stage. Last tries run one at a time, so that a request that kills replicas takes no other's last try with it.
    turns: dict[str, asyncio.Lock] = field(default_factory=lambda: collections.defaultdict(asyncio.Lock))


class StageClient:
    """One sample's `Stages`. Progress and reports go past the flow, straight to the request's stream."""

    def __init__(
        self, links: Mapping[str, Any], sample: int, emit: Callable[[Event], None], retries: Retries | None = None
    ) -> None:
        self.links, self.sample, self.emit, self.retries = links, sample, emit, retries or Retries()
        self._open: set[AsyncGenerator[Any, None]] = set()

    async def stream(self, stage: str, message: Any) -> AsyncIterator[Any]:
        """A second try must begin with what the first has given, and goes on from there.

        An answer is first sampled again from its start, which on a batch-invariant engine keeps the seed's result.
        If its tokens differ, the stage is asked to continue from those that were sent.
        """
        self._open.add(items := self._tries(stage, message, SentOutputs()))
        async for item in items:
            yield item
        self._open.discard(items)

    async def call(self, stage: str, message: Any) -> Any:
        return [item async for item in self._tries(stage, message, None)][-1]

    async def aclose(self) -> None:
        """Stops every stage that still works for this sample."""
        while self._open:
            await self._open.pop().aclose()

    async def _tries(self, stage: str, message: Any, sent: SentOutputs | None) -> AsyncGenerator[Any, None]:
        """The outputs of every try, less those that `sent` has."""
        losses = shrinks = 0
        while True:
            if sent:
                sent.begin_try()
            try:
                async with contextlib.aclosing(self._try(stage, message, alone=1 < losses == self.retries.most)) as run:
                    async for output in run:
                        for new in sent.unsent(output) if sent else [output]:
                            yield new
                return
            except Diverged:
                if (message := sent and sent.continuation(message)) is None:
                    raise StageLost(stage) from None
            except BatchOOMError:
                if (shrinks := shrinks + 1) > MAX_SHRINKS:
                    raise OutOfMemory from None
            except StageLost:
                if (losses := losses + 1) > self.retries.most:
                    raise (RetriesExhaustedError(stage, losses) if losses > 1 else StageLost(stage)) from None
                log.warning("A replica of stage %s was lost; trying again", stage)
                await asyncio.sleep(PAUSE_S)

    async def _try(self, stage: str, message: Any, *, alone: bool) -> AsyncGenerator[Any, None]:
        async with (
            self.retries.turns[stage] if alone else contextlib.nullcontext(),
            contextlib.aclosing(self.links[stage].submit(message)) as items,
        ):
            async for item in items:
                if isinstance(item, Progress | Report):
                    self.emit(Event(self.sample, item, stage))
                else:
                    yield item
