"""Large outputs, which stay in their replica until another process fetches them through Ray's object store.

Ray's own object references cannot do this. Serve's gRPC replies cannot carry them, and they would not keep a replica
that is being scaled down alive. Here the call that made a value stays open for as long as the value is held.
"""

import asyncio
import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import ray
from ray import serve
from ray.exceptions import ActorDiedError, ActorUnavailableError, ObjectLostError

from graph.runtime.references import ArrayLost, ArrayRef
from graph.serve.packets import Packet
from graph.serve.ray_internals import REPLICA_NAMESPACE


class Location(NamedTuple):
    actor: str
    key: int


class HeldValues:
    """The replica's end."""

    def __init__(self, actor: str) -> None:
        self.actor, self.values = actor, dict[int, Any]()
        self.keys = itertools.count()

    @contextlib.contextmanager
    def open(self, *, by_reference: bool) -> Iterator["CallValues"]:
        call = CallValues(self, by_reference=by_reference)
        try:
            yield call
        finally:
            for key in call.keys:
                self.values.pop(key, None)

    async def resolve(self, packet: Packet) -> Packet:
        """Replaces the references in a call's message with their arrays."""
        for index, part in enumerate(packet.parts):
            if isinstance(part, ArrayRef):
                assert isinstance(part.location, Location)
                here = part.location.actor == self.actor and part.location.key in self.values
                packet.parts[index] = self.values[part.location.key] if here else await fetch(part.location, keep=True)
        return packet


class CallValues:
    """What the replica holds for one call."""

    def __init__(self, held: HeldValues, *, by_reference: bool) -> None:
        self.held, self.by_reference, self.keys = held, by_reference, list[int]()
        self._positions = itertools.count()

    async def withhold(self, packet: Packet) -> Packet:
        """Replaces arrays with references if the flow asked for that, and what gRPC should not carry with locations."""
        for index, part in enumerate(packet.parts):
            if self.by_reference and isinstance(part, np.ndarray):
                digest = await asyncio.to_thread(_digest, part)
                packet.parts[index] = ArrayRef(part.shape, part.dtype, digest, next(self._positions), self._hold(part))
        if packet.is_large:
            packet.parts = [part if isinstance(part, ArrayRef) else self._hold(part) for part in packet.parts]
        return packet

    def _hold(self, value: Any) -> Location:
        self.keys.append(key := next(self.held.keys))
        self.held.values[key] = value
        return Location(self.held.actor, key)


def _digest(array: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()


def _give(_actor: Any, key: int, keep: bool) -> Any:
    """Runs in the replica that holds the value."""
    replica: Any = serve.get_replica_context().servable_object
    return replica.held.values.get(key) if keep else replica.held.values.pop(key, None)


async def fetch(location: Location, *, keep: bool) -> Any:
    """With `keep`, the replica goes on holding the value, for a retry or another stage."""
    try:
        actor = await asyncio.to_thread(ray.get_actor, location.actor, REPLICA_NAMESPACE)
        value = await actor.__ray_call__.remote(_give, location.key, keep)
    except (ValueError, ActorDiedError, ActorUnavailableError, ObjectLostError):  # the first: no actor has the name
        value = None
    if value is None:
        raise ArrayLost(location.actor, location)
    return value
