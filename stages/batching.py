"""The step loop that all stages share: queueing, batching, progress and cancellation."""

import asyncio
import contextlib
import logging
import pkgutil
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from stages.contract import Job, Stage, StageOptions, StageSpec
from stages.errors import BadRequest
from stages.messages import Progress, Report

PROGRESS_PERIOD_S = 0.25
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Ticket:
    """A call's place in the loop."""

    message: Any
    send: Callable[[Any], None]
    job: Job = field(default_factory=Job)
    arrived: float = field(default_factory=time.monotonic)
    started: float | None = None
    reported: float = 0.0
    patience: float = 0.0  # how much later work may still pass this job
    abandoned: bool = False


def enqueue(line: list[Ticket], ticket: Ticket) -> None:
    """First come, first served, except that a job passes those with over twice its work left.

    No job is passed by more work in total than its own, so none starves.
    """
    cost = ticket.patience = ticket.job.remaining
    place = len(line)
    while place and line[place - 1].job.remaining > 2 * cost and line[place - 1].patience >= cost:
        place -= 1
        line[place].patience -= cost
    line.insert(place, ticket)


def load_stage(spec: StageSpec, options: StageOptions) -> Stage[Any]:
    stage: Stage[Any] = pkgutil.resolve_name(spec.target)(options)
    stage.warm_up()
    return stage


class StepLoop:
    """Builds a stage and runs it on a thread of its own. Calls join and leave between steps."""

    stage: Stage[Any]

    def __init__(self, build: Callable[[], Stage[Any]]) -> None:
        self.ready: Future[None] = Future()
        self._arrivals: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._line: list[Ticket] = []
        self._fault: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(build,), name="step-loop", daemon=True)
        self._thread.start()

    async def submit(self, message: Any) -> AsyncGenerator[Any, None]:
        """Yields Progress and the stage's outputs, then a Report. Closing it stops the work."""
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def send(item: Any) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's event loop has closed
                loop.call_soon_threadsafe(inbox.put_nowait, item)

        ticket = Ticket(message, send)
        self._arrivals.put(ticket)
        self.check_health()  # after the put: a dying loop either sees the ticket or is seen here
        try:
            while not isinstance(item := await inbox.get(), Report):
                if isinstance(item, BaseException):
                    raise item
                yield item
            yield item
        finally:
            ticket.abandoned = True

    def load(self) -> tuple[int, int]:
        """How many calls are running, and how many are queued."""
        line = list(self._line)
        running = sum(ticket.started is not None for ticket in line)
        return running, len(line) - running + self._arrivals.qsize()

    def check_health(self) -> None:
        if self._fault is not None:
            raise RuntimeError("the stage has stopped") from self._fault

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()
        if self.ready.exception() is None:
            self.stage.close()

    def _run(self, build: Callable[[], Stage[Any]]) -> None:
        try:
            self.stage = build()
            self.ready.set_result(None)
            while self._admit():
                batch = self._fill_batch()
                if batch:
                    with self._failing(batch):
                        self.stage.step([ticket.job for ticket in batch])
                        self._deliver(batch)
            self._fault = RuntimeError("the stage was closed")
        except BaseException as error:
            self._fault = error
            if not self.ready.done():
                self.ready.set_exception(error)
        for ticket in self._line + [ticket for ticket in self._waiting(block=False) if ticket]:
            ticket.send(self._fault)

    def _waiting(self, *, block: bool) -> Iterator[Ticket | None]:
        if block:
            yield self._arrivals.get()
        for _ in range(self._arrivals.qsize()):
            yield self._arrivals.get()

    def _admit(self) -> bool:
        """Opens the calls that have arrived. False once the loop is closed."""
        for ticket in self._waiting(block=not self._line):
            if ticket is None:
                return False
            with self._failing([ticket]):
                ticket.job = self.stage.open(ticket.message)
                enqueue(self._line, ticket)
                ticket.send(Progress(0, ticket.job.total))
        return True

    def _fill_batch(self) -> list[Ticket]:
        for ticket in [ticket for ticket in self._line if ticket.abandoned]:
            self._remove(ticket)
        batch: list[Ticket] = []
        has_room = True  # once one job must wait for room, later ones may not take it
        for ticket in list(self._line):
            if len(batch) == self.stage.max_batch:
                break
            if ticket.started is not None:
                batch.append(ticket)
            elif not ticket.abandoned and (has_room := has_room and self.stage.has_room(ticket.job)):
                ticket.started = time.monotonic()
                with self._failing([ticket]):
                    self.stage.start(ticket.job)
                    batch.append(ticket)
        return batch

    def _deliver(self, batch: Sequence[Ticket]) -> None:
        now = time.monotonic()
        for ticket in batch:
            job, finished = ticket.job, ticket.job.done >= ticket.job.total
            if finished or now - ticket.reported >= PROGRESS_PERIOD_S:
                ticket.reported = now
                ticket.send(Progress(job.done, job.total))
            for output in job.outputs:
                ticket.send(output)
            job.outputs.clear()
            if finished:
                started = ticket.started or now
                self._remove(ticket)
                ticket.send(Report(started - ticket.arrived, now - started, job.usage, self.stage.peak_memory_mb()))

    def _remove(self, ticket: Ticket) -> None:
        if ticket in self._line:
            self._line.remove(ticket)
            if ticket.started is not None:
                self.stage.release(ticket.job)
        ticket.job, ticket.message = Job(), None  # its tensors go now, not when the last reference does

    @contextlib.contextmanager
    def _failing(self, tickets: Sequence[Ticket]) -> Iterator[None]:
        """An error inside ends these calls and no others."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, BadRequest):
                log.exception("%s failed on %d request(s)", type(self.stage).__name__, len(tickets))
            for ticket in tickets:
                ticket.send(error.with_traceback(None))
                self._remove(ticket)
            if not isinstance(error, BadRequest):
                self.stage.recover()
