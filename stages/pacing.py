"""Holds a stage's new work while the next stage has a backlog, so that it runs as one batch.

A token stage reads all its weights for each token, however many requests share the read. On a card
that it shares with a denoiser, every request that it runs alone takes that whole time from the denoiser.
"""

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence

from stages.batching import PASSING_RATIO
from stages.messages import Backlog

POLL_S = 0.25


def wait_s(backlogs: Sequence[Backlog], cost: float) -> float:
    """How long a job of this cost would wait on the next stage's freest replica."""
    waits = (each.unit_s * sum(work for work in each.work if work <= PASSING_RATIO * cost) for each in backlogs)
    return min(waits, default=0.0)


class Pacer:
    def __init__(self, survey: Callable[[], Awaitable[Sequence[Backlog]]], max_batch: int) -> None:
        self.survey, self.max_batch = survey, max_batch
        self.lead_s = 0.0  # how long this stage last took, and so how early held work must start
        self._held: dict[threading.Event, float] = {}
        self._watcher: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def hold(self, cost: float) -> Iterator[threading.Event]:
        """An event that is set when work of this cost to the next stage should begin here."""
        go = threading.Event()
        self._held[go] = cost
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        try:
            yield go
        finally:
            self._held.pop(go, None)

    async def _watch(self) -> None:
        while self._held:
            backlogs = await self.survey()
            due = any(wait_s(backlogs, cost) <= self.lead_s for cost in self._held.values())
            if due or len(self._held) >= self.max_batch:  # once one goes, the rest ride along for nothing
                while self._held:
                    self._held.popitem()[0].set()
            else:
                await asyncio.sleep(POLL_S)
