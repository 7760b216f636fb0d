"""The step loop that all stages share: queueing, batching, progress and cancellation."""

import asyncio
import contextlib
import contextvars
import dataclasses
import logging
import math
import pkgutil
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from dataclasses import dataclass, field
from typing import Any

from stages.contract import Job, Stage, StageOptions, StageSpec
from stages.errors import BadRequest, BatchOOMError, OutOfMemory, StageLost, is_out_of_memory
from stages.messages import Backlog, Command, Progress, Report, Usage
from stages.metering import Meter
from stages.weights.store import Store

PROGRESS_PERIOD_S = 0.25
PASSING_RATIO = 2
RETRY_S = 0.005  # while there is work that may not run yet
WAKE_POLL_S = 0.2
SHRUNK_S = 300  # for which batches stay small after memory has run out
log = logging.getLogger(__name__)


@dataclass(eq=False)
class Ticket:
    """A call's place in the loop."""

    message: Any
    send: Callable[[Any], None]
    go: threading.Event | None = None  # if given, the job does not start until it is set
    job: Job = field(default_factory=Job)
    meter: Meter = field(default_factory=lambda: Meter(time.monotonic()))
    started: float | None = None
    reported: float = 0.0
    patience: float = 0.0  # how much later work may still pass this job
    abandoned: bool = False
    context: contextvars.Context = field(default_factory=contextvars.copy_context)  # has the request's id, for logs


def enqueue(line: list[Ticket], ticket: Ticket) -> None:
    """First come, first served, except that a job passes those with over twice its work left.

    No job is passed by more work in total than its own, so none starves.
    """
    cost = ticket.patience = ticket.job.remaining
    place = len(line)
    while place and line[place - 1].job.remaining > PASSING_RATIO * cost and line[place - 1].patience >= cost:
        place -= 1
        line[place].patience -= cost
    line.insert(place, ticket)


def load_stage(spec: StageSpec, options: StageOptions) -> Stage[Any]:
    if options.store and (store := Store(options.store)).asleep:
        log.info("Stage %s will load once its model is woken, since a trainer may be using the GPU", spec.name)
        while store.asleep:
            time.sleep(WAKE_POLL_S)
    stage: Stage[Any] = pkgutil.resolve_name(spec.target)(options)
    stage.warm_up()
    return stage


class StepLoop:
    """Builds a stage and runs it on a thread of its own. Calls join and leave between steps."""

    stage: Stage[Any]

    def __init__(self, build: Callable[[], Stage[Any]], step_timeout_s: float | None = None) -> None:
        self.ready: Future[None] = Future()
        self.stopped: Future[BaseException] = Future()  # why it can serve no more
        self.on_step: Callable[[int, float], None] | None = None  # told each step's batch size and seconds
        self._busy_since = math.inf
        self._fitting, self._shrunk_at = math.inf, 0.0  # the most jobs to step at once, since memory ran out
        self._arrivals: queue.SimpleQueue[Ticket | None] = queue.SimpleQueue()
        self._line: list[Ticket] = []
        self._fault: BaseException | None = None
        self._spent_s = self._work_done = 0.0  # both fade with each step
        self._thread = threading.Thread(target=self._run, args=(build,), name="step-loop", daemon=True)
        self._thread.start()
        if step_timeout_s:
            threading.Thread(target=self._watch, args=(step_timeout_s,), name="watchdog", daemon=True).start()

    async def submit(self, message: Any, go: threading.Event | None = None) -> AsyncGenerator[Any, None]:
        """Yields Progress and the stage's outputs, then a Report. Closing it stops the work."""
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def send(item: Any) -> None:
            with contextlib.suppress(RuntimeError):  # the caller's event loop has closed
                loop.call_soon_threadsafe(inbox.put_nowait, item)

        ticket = Ticket(message, send, go)
        self._arrivals.put(ticket)
        self.check_health()  # after the put: a dying loop either sees the ticket or is seen here
        aside_s = 0.0
        try:
            while not isinstance(item := await inbox.get(), Report):
                if isinstance(item, BaseException):
                    raise item
                if isinstance(item, Future):  # the stage finishes this output on another thread
                    began, item = time.monotonic(), await asyncio.wrap_future(item)
                    aside_s += time.monotonic() - began
                yield item
            yield dataclasses.replace(item, run_s=item.run_s + aside_s)
        finally:
            ticket.abandoned = True

    async def command(self, command: Command) -> list[Any]:
        """The stage's answer, in a list as from a stage with one replica."""
        return [item async for item in self.submit(command) if not isinstance(item, Report)]

    def load(self) -> tuple[int, int]:
        """How many calls are running, and how many are queued."""
        line = list(self._line)
        running = sum(ticket.started is not None for ticket in line)
        return running, len(line) - running + self._arrivals.qsize()

    def backlog(self) -> Backlog:
        work = tuple(ticket.job.remaining for ticket in list(self._line))
        return Backlog(work, self._spent_s / (self._work_done or 1))

    def check_health(self) -> None:
        if isinstance(self._fault, StageLost):
            raise StageLost(*self._fault.args)
        if self._fault is not None:
            raise RuntimeError("the stage has stopped") from self._fault

    def fail(self, fault: BaseException) -> None:
        """Ends every call, and refuses new ones. For any thread, since the loop's own may be stuck."""
        self._fault = fault
        with contextlib.suppress(InvalidStateError):
            self.ready.set_exception(fault)
        with contextlib.suppress(InvalidStateError):
            self.stopped.set_result(fault)
        for ticket in self._line + [ticket for ticket in self._waiting(0) if ticket]:
            ticket.send(fault)

    def close(self) -> None:
        self._arrivals.put(None)
        self._thread.join()
        if self.ready.exception() is None:
            self.stage.close()

    def _run(self, build: Callable[[], Stage[Any]]) -> None:
        try:
            self.stage = build()
            self.ready.set_result(None)
            patience_s: float | None = None
            while self._admit(patience_s):
                patience_s = 0 if self._step() else RETRY_S if self._line else None
            self.fail(RuntimeError("the stage was closed"))
        except BaseException as error:
            self.fail(error)

    def _watch(self, timeout_s: float) -> None:
        while not wait([self.stopped], min(timeout_s / 4, 5)).done:
            if time.monotonic() - self._busy_since > timeout_s:
                log.error("%s is stuck: a step has taken over %g s", type(self.stage).__name__, timeout_s)
                self.fail(StageLost(type(self.stage).__name__))

    def _waiting(self, timeout_s: float | None) -> Iterator[Ticket | None]:
        with contextlib.suppress(queue.Empty):
            yield self._arrivals.get(timeout=timeout_s)
            for _ in range(self._arrivals.qsize()):
                yield self._arrivals.get_nowait()

    def _admit(self, timeout_s: float | None) -> bool:
        """Opens the calls that have arrived. False once the loop is closed."""
        for ticket in self._waiting(timeout_s):
            if ticket is None:
                return False
            with self._failing([ticket]):
                if isinstance(ticket.message, Command):
                    ticket.send(self.stage.handle_command(ticket.message))
                    ticket.send(Report(0, 0, Usage(), 0))
                    continue
                ticket.job = self.stage.open(ticket.message)
                enqueue(self._line, ticket)
                ticket.send(Progress(0, ticket.job.total))
        return True

    def _step(self) -> bool:
        """Runs one step, if any job can take one."""
        for ticket in [ticket for ticket in self._line if ticket.abandoned]:
            self._remove(ticket)
        ready = [ticket for ticket in self._line if ticket.go is None or ticket.go.is_set()]
        if not ready:
            self.stage.rest()
        batch: list[Ticket] = []
        with self._failing(ready):
            batch = self._fill_batch(ready) if ready and self.stage.wake() else []
        if batch:
            with self._failing(batch):
                jobs = [ticket.job for ticket in batch]
                began, before = time.monotonic(), sum(job.remaining for job in jobs)
                self.stage.step(jobs)
                if self.on_step:
                    self.on_step(len(jobs), time.monotonic() - began)
                self._spent_s = 0.95 * self._spent_s + time.monotonic() - began
                self._work_done = 0.95 * self._work_done + before - sum(job.remaining for job in jobs)
                self._deliver(batch)
        return bool(batch)

    def _fill_batch(self, ready: Sequence[Ticket]) -> list[Ticket]:
        if time.monotonic() - self._shrunk_at > SHRUNK_S:
            self._fitting = math.inf
        batch: list[Ticket] = []
        has_room = True  # once one job must wait for room, later ones may not take it
        for ticket in ready:
            if len(batch) >= min(self.stage.max_batch, self._fitting):
                break
            if batch and not self.stage.joins([each.job for each in batch], ticket.job):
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
            ticket.meter.note(job.usage.output, now)
            if finished or now - ticket.reported >= PROGRESS_PERIOD_S:
                ticket.reported = now
                ticket.send(Progress(job.done, job.total))
            for output in job.outputs:
                ticket.send(output)
            job.outputs.clear()
            if finished:
                started = ticket.started or now
                self._remove(ticket)
                memory, timing = self.stage.peak_memory_mb(), ticket.meter.timing(job.token_s)
                queued_s = started - ticket.meter.arrived
                ticket.send(Report(queued_s, now - started, job.usage, memory, job.skipped, timing))

    def _remove(self, ticket: Ticket) -> None:
        if ticket in self._line:
            self._line.remove(ticket)
            if ticket.started is not None:
                self.stage.release(ticket.job)
        ticket.job, ticket.message = Job(), None  # its tensors go now, not when the last reference does

    @contextlib.contextmanager
    def _failing(self, tickets: Sequence[Ticket]) -> Iterator[None]:
        """An error inside ends these calls and no others. If memory ran out in company, they may be sent again."""
        self._busy_since, failure = time.monotonic(), None
        try:
            yield
        except Exception as error:
            if not isinstance(error, BadRequest):
                context = tickets[0].context if tickets else contextvars.copy_context()
                context.run(log.exception, "%s failed on %d request(s)", type(self.stage).__name__, len(tickets))
            error.__cause__ = error.__context__ = None
            failure = error.with_traceback(None)
        finally:
            self._busy_since = math.inf
        if failure is None:
            return
        if is_out_of_memory(failure):
            started = sum(ticket.started is not None for ticket in self._line)
            self._fitting, self._shrunk_at = max(1, min(started, self._fitting) // 2), time.monotonic()
            failure = BatchOOMError() if started > 1 else OutOfMemory()
        for ticket in tickets:
            self._remove(ticket)
        try:
            if not isinstance(failure, BadRequest):
                self.stage.recover()
        except Exception:
            failure = StageLost(type(self.stage).__name__)
            raise
        finally:
            for ticket in tickets:
                ticket.send(failure)
