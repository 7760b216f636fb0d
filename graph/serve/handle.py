"""The caller's end of a call to a stage on Ray Serve."""

import asyncio
import contextlib
import contextvars
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterable
from typing import Any

from prometheus_client import Metric
from ray import serve
from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError, RequestCancelledError
from ray.serve.handle import DeploymentHandle

from graph.serve import ray_internals
from graph.serve.inputs import send_inputs
from stages.core.commands import Sleep, Wake
from stages.errors import FORWARDED_ERRORS, StageLost
from stages.messages import CallContext, Command, Queued, ReplicaState, Report
from stages.streams import merge

STATUS_TIMEOUT_S = 3.0
REBALANCE_PERIOD_S = 1.0
LOG_PERIOD_S = 60.0  # between two lines about one kind of failure, since probes repeat it
log = logging.getLogger("ray.serve")


class ServeStageHandle:
    """With `grpc`, calls bypass Ray's object store. With `rebalance`, queued calls are moved to idle replicas."""

    def __init__(self, address: str, handle: DeploymentHandle, *, grpc: bool = False, rebalance: bool = False) -> None:
        self.handle, self.name, self.grpc, self.rebalance = handle, handle.deployment_name, grpc, rebalance
        self.address = address
        self.streaming = ray_internals.with_transport(handle.options(stream=True, method_name="submit"), grpc=grpc)
        self._queued: list[asyncio.Timeout] = []  # oldest first; ending one sends its call again
        self._rebalancer: asyncio.Task[None] | None = None
        self._logged_at: dict[tuple[str, type], float] = {}

    def submit(
        self, message: Any, context: CallContext | None = None, inputs: AsyncIterable[Any] | None = None
    ) -> AsyncGenerator[Any, None]:
        return self._call(message, context, False) if inputs is None else self._call_with(message, context, inputs)

    async def _call_with(
        self, message: Any, context: CallContext | None, inputs: AsyncIterable[Any]
    ) -> AsyncGenerator[Any, None]:
        async with contextlib.aclosing(self._call(message, context, True)) as outputs:
            sending = send_inputs(await anext(outputs), inputs)
            async with contextlib.aclosing(merge(outputs, sending)) as items:
                async for item in items:
                    yield item
                    if isinstance(item, Report):  # the job may finish before its inputs do
                        return

    async def _call(self, message: Any, context: CallContext | None, takes_input: bool) -> AsyncGenerator[Any, None]:
        while True:
            response: Any = self.streaming.remote(message, context, takes_input)
            try:
                item = await anext(response)
                if self.rebalance and isinstance(item, Queued):
                    yield item
                    if (item := await self._wait_in_queue(response)) is None:
                        response.cancel()
                        continue
                while not isinstance(item, FORWARDED_ERRORS):
                    yield item
                    item = await anext(response)
                raise item
            except StopAsyncIteration:
                return
            except (asyncio.CancelledError, RequestCancelledError, GeneratorExit) as error:
                response.cancel()
                task = asyncio.current_task()
                if not self.grpc or isinstance(error, GeneratorExit) or (task and task.cancelling()):
                    raise
                await asyncio.sleep(0.1)  # if Serve ended the call because its client left, this task is next
                raise StageLost(self.name) from None  # the router has hung up on a dead replica
            except RayTaskError as error:
                raise RuntimeError(str(error.cause)) from error
            except (RayActorError, DeploymentUnavailableError) as error:
                raise StageLost(self.name) from error

    async def command(self, command: Command) -> list[Any]:
        """With no replica, it waits for one, unless it only moves weights on or off a GPU."""
        try:
            answers = await self.handle.broadcast("command", command).results_async(return_exceptions=True)
        except DeploymentUnavailableError:
            if isinstance(command, Sleep | Wake):
                return []
            answers = await asyncio.gather(self.handle.command.remote(command), return_exceptions=True)  # type: ignore
        lost = RayActorError | StageLost | DeploymentUnavailableError
        answers = [answer for answer in answers if not isinstance(answer, lost)]
        for error in (answer for answer in answers if isinstance(answer, Exception)):
            raise RuntimeError(str(getattr(error, "cause", error))) from error
        return answers

    async def replicas(self) -> list[ReplicaState]:
        return await self._ask("state")

    async def metrics(self) -> list[tuple[str, list[Metric]]]:
        return await self._ask("metrics")

    async def can_wake(self) -> bool:
        """For a stage that may scale to zero, and has shown no replica: whether it is at rest or starting."""
        try:
            status = await asyncio.wait_for(asyncio.to_thread(serve.status), STATUS_TIMEOUT_S)
            stage = status.applications[self.handle.app_name].deployments[self.name]
        except Exception as error:  # without Serve's controller, nothing wakes
            self._log_failure("Serve's controller for the status", error)
            return False
        if stage.status in ("UNHEALTHY", "DEPLOY_FAILED"):
            return False
        if stage.replica_states.get("RUNNING"):  # type: ignore[call-overload]
            await asyncio.sleep(0.2)  # it has just started, or has died unnoticed
            return bool(await self.replicas())
        return True

    async def _ask(self, method: str) -> list[Any]:
        """The answers that come in time. Serve's own timeout would let one silent replica hide all the others."""
        try:
            calls = await asyncio.wait_for(ray_internals.broadcast(self.handle, method), STATUS_TIMEOUT_S)
        except DeploymentUnavailableError:  # it has no replica, which is usual for a stage that scales to zero
            return []
        except Exception as error:  # whatever the cause, no replica can be shown to serve
            self._log_failure(f"the replicas for the {method}", error)
            return []
        waits = (asyncio.wait_for(call, STATUS_TIMEOUT_S) for call in calls)
        answers = await asyncio.gather(*waits, return_exceptions=True)
        for failure in (each for each in answers if isinstance(each, BaseException)):
            self._log_failure(f"a replica for the {method}", failure)
        return [each for each in answers if not isinstance(each, BaseException)]

    def _log_failure(self, question: str, error: BaseException) -> None:
        kind, now = (question, type(error)), time.monotonic()
        if now - self._logged_at.get(kind, -math.inf) < LOG_PERIOD_S:
            return
        self._logged_at[kind] = now
        cause = f"no answer in {STATUS_TIMEOUT_S:g} s" if isinstance(error, TimeoutError) else repr(error)
        expected = isinstance(error, TimeoutError | RayActorError)
        log.warning(
            "Could not ask %s of stage %s: %s", question, self.address, cause, exc_info=None if expected else error
        )

    async def _wait_in_queue(self, response: Any) -> Any:
        """What the call's first step gives, or None if the call should go elsewhere."""
        if self._rebalancer is None or self._rebalancer.done():
            self._rebalancer = asyncio.create_task(
                self._rebalance(), context=contextvars.Context()
            )  # it outlives this request
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as place:
                self._queued.append(place)
                try:
                    return await anext(response)
                finally:
                    self._queued.remove(place)
        return None

    async def _rebalance(self) -> None:
        """Without this, a replica that was added for a backlog would get none of it."""
        states: list[ReplicaState] = []
        while self._queued:
            before = set(self._queued)
            await asyncio.sleep(REBALANCE_PERIOD_S * max(1, len(states) / 50))
            if before.isdisjoint(self._queued):
                continue
            states = await self.replicas()
            idle = sum(not (state.running or state.queued) for state in states)
            # The newest are last in their queues, and so are the ones that have not begun.
            waiting = min(len(self._queued), sum(state.queued for state in states))
            if count := idle and math.ceil(waiting * idle / len(states)):
                for place in self._queued[-count:]:
                    if not place.expired():
                        place.reschedule(0)
