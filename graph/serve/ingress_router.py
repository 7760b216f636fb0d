"""Serve's router for the ingress, which runs in the HTTP proxy. It keeps a burst of requests from delaying /health."""

import asyncio
import collections
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID

from graph.serve.ray_internals import GatedRouter

WINDOW = 8  # requests on their way to the ingress, for each lane
GIVE_UP_S = 1.0  # after which a request that no replica has accepted no longer counts
HEALTH_ROUTE = "/health"


class IngressRouter(GatedRouter):
    """Left alone, the proxy hands over a whole burst at once, and the ingress works through it in order of arrival.

    Here the burst waits in the proxy, and goes on as fast as the ingress accepts it. Health checks have their own lane.
    """

    def initialize_state(self, **_: Any) -> None:
        self.lanes = collections.defaultdict[bool, asyncio.Semaphore](lambda: asyncio.Semaphore(WINDOW))
        self.in_transit: dict[int, tuple[asyncio.Semaphore, asyncio.TimerHandle]] = {}

    @contextlib.asynccontextmanager
    async def gate(self, request: PendingRequest) -> AsyncIterator[None]:
        self._release(key := id(request))  # if this is a retry
        await (lane := self.lanes[request.metadata.route == HEALTH_ROUTE]).acquire()
        self.in_transit[key] = lane, asyncio.get_running_loop().call_later(GIVE_UP_S, self._release, key)
        try:
            yield
        except BaseException:
            self._release(key)
            raise

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._release(id(pending_request))

    def _release(self, key: int) -> None:
        if held := self.in_transit.pop(key, None):
            held[0].release()
            held[1].cancel()
