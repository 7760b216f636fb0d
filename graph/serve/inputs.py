"""Sends input to a job that is running on a Serve replica.

Serve's router cannot do this. It picks any replica, and never one that is draining, though such a replica still runs
its jobs. So the replica answers a call with its actor's name, and the caller sends the inputs straight to that actor.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray.exceptions import ActorDiedError, ActorUnavailableError

from graph.serve.ray_internals import REPLICA_NAMESPACE
from stages.errors import StageLost


@dataclass(frozen=True)
class InputAddress:
    """The first item of a call that takes input."""

    actor: str
    call_id: int


class EndOfInput:
    """Follows the last input."""


class InputReceiver:
    """The replica's end."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._calls: dict[int, Callable[[Any], Any]] = {}

    @contextlib.contextmanager
    def open(self) -> Iterator[tuple[int, AsyncIterator[Any]]]:
        """A new call's id, and its inputs."""
        call_id, queue = next(self._ids), asyncio.Queue[Any]()

        async def inputs() -> AsyncIterator[Any]:
            while not isinstance(item := await queue.get(), EndOfInput):
                yield item

        loop = asyncio.get_running_loop()
        self._calls[call_id] = lambda item: loop.call_soon_threadsafe(queue.put_nowait, item)
        try:
            yield call_id, inputs()
        finally:
            del self._calls[call_id]

    def put(self, call_id: int, item: Any) -> None:
        """For any thread. An input for a call that has ended is dropped."""
        if put := self._calls.get(call_id):
            put(item)


def _receive(_actor: Any, call_id: int, wrapped: tuple[Any]) -> None:
    """Runs in the replica. The input is wrapped, since Ray would resolve a bare object reference."""
    replica: Any = serve.get_replica_context().servable_object
    replica.inputs.put(call_id, wrapped[0])


async def send_inputs(address: InputAddress, inputs: AsyncIterable[Any]) -> AsyncGenerator[Any, None]:
    """The caller's end. It yields nothing, and is a generator so that it can be merged with the call's outputs."""
    try:
        actor = await asyncio.to_thread(ray.get_actor, address.actor, REPLICA_NAMESPACE)
    except ValueError as error:  # no living actor has this name
        raise StageLost(address.actor) from error

    async def send(item: Any) -> None:
        try:
            await actor.__ray_call__.remote(_receive, address.call_id, (item,))  # one at a time, to keep their order
        except (ActorDiedError, ActorUnavailableError) as error:
            raise StageLost(address.actor) from error

    async for item in inputs:
        await send(item)
    await send(EndOfInput())
    return
    yield
