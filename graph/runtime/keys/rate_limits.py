"""Each API key's limits on requests a minute and in flight. They hold for the server as a whole."""

import asyncio
import collections
import contextlib
import contextvars
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field, replace

from graph.config.api_keys import ApiKey
from graph.runtime.peers import Peers
from stages.errors import RateLimited

WINDOW_S = 60.0
GRACE_S = 0.1  # a client may have the end of one reply, and send its next request, before the first has ended here
PEERS_TIMEOUT_S = 3.0
PAUSE_S = 0.01  # between two turns of one ingress at a key's lock, so that the others get theirs
ALLOWANCE_S = 1.0
# An allowance is this part of the room under each limit. The first is small, so that low counts in headers are exact.
MINUTE_SHARE, IN_FLIGHT_SHARE = 1 / 200, 1 / 4
HANDLER = "key_tally"
Headers = dict[str, str]
log = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Tally:
    """One key's requests on one ingress. It has durations and no times, since the clocks of nodes may differ."""

    in_flight: int = 0
    recent: int = 0  # those that began within the window
    first_expiry_s: float = math.inf
    last_expiry_s: float = 0.0
    allowance: int = 0


@dataclass
class Allowance:
    """Requests that one ingress may accept with no further exchange, because the others count them as taken."""

    key: ApiKey | None = None
    others: Sequence[Tally] = ()
    requests: int = 0
    until: float = 0.0

    def left(self, now: float) -> int:
        return self.requests if now < self.until else 0


@dataclass
class KeyRequests:
    in_flight: int = 0
    began: collections.deque[float] = field(default_factory=collections.deque)
    waiting: list[tuple[ApiKey, asyncio.Future[Headers]]] = field(default_factory=list)  # for the others' tallies
    deciding: asyncio.Task[None] | None = None
    allowance: Allowance = field(default_factory=Allowance)


class RateLimits:
    """With `peers`, an ingress adds the others' tallies to its own, under a lock that all of them share.

    Each ingress counts only its own requests, so those of one that has died hold no place.
    """

    def __init__(self, peers: Peers | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self.peers, self.clock = peers, clock
        self._requests = collections.defaultdict[str, KeyRequests](KeyRequests)  # by the key's label
        if peers:
            peers.handlers[HANDLER] = self._answer

    async def take(self, key: ApiKey) -> Headers:
        """Counts a new request as in flight until `release`, and gives its reply's headers. Raises `RateLimited`."""
        try:
            return await self._take(key)
        except RateLimited as refusal:
            if refusal.limit != "max_in_flight":
                raise
        await asyncio.sleep(GRACE_S)
        return await self._take(key)

    def resume(self, key: ApiKey) -> None:
        """Counts a request that was taken and released as in flight again. It is never refused halfway."""
        self._requests[key.label].in_flight += 1

    def release(self, key: ApiKey) -> None:
        self._requests[key.label].in_flight -= 1

    async def _take(self, key: ApiKey) -> Headers:
        if self.peers is None or not (key.requests_per_minute or key.max_in_flight):
            return self._decide(key, ())
        own = self._requests[key.label]
        if own.allowance.left(self.clock()) and own.allowance.key == key:
            own.allowance.requests -= 1
            return self._decide(key, own.allowance.others)
        own.waiting.append((key, verdict := asyncio.Future[Headers]()))
        if own.deciding is None or own.deciding.done():
            own.deciding = asyncio.create_task(self._decide_waiting(key.label), context=contextvars.Context())
        try:
            return await verdict
        except asyncio.CancelledError:
            if verdict.done() and not verdict.cancelled() and not verdict.exception():
                self.release(key)
            raise

    async def _decide_waiting(self, label: str) -> None:
        """One exchange with the other ingresses decides all the requests that have come by its end."""
        own = self._requests[label]
        while own.waiting:
            async with self._tallies_of_others(label) as others:
                waiting, own.waiting = own.waiting, []
                for key, verdict in (each for each in waiting if not each[1].cancelled()):
                    try:
                        verdict.set_result(self._decide(key, others))
                    except RateLimited as refusal:
                        verdict.set_exception(refusal)
                key = waiting[-1][0]
                in_minute, in_flight = self._room(key, others)
                requests = max(int(min(in_minute * MINUTE_SHARE, in_flight * IN_FLIGHT_SHARE)), 0)
                own.allowance = Allowance(key, others, requests, self.clock() + ALLOWANCE_S)
            if own.waiting:
                await asyncio.sleep(PAUSE_S)

    @contextlib.asynccontextmanager
    async def _tallies_of_others(self, label: str) -> AsyncIterator[Sequence[Tally]]:
        """Within the block they grow only by their allowances. If none comes, this ingress decides by its own."""
        assert self.peers
        stack, others = contextlib.AsyncExitStack(), {}
        try:
            with contextlib.suppress(TimeoutError):  # without the lock, only requests that come at once can be missed
                async with asyncio.timeout(PEERS_TIMEOUT_S):
                    await stack.enter_async_context(self.peers.lock(f"limits/{label}/"))
            async with asyncio.timeout(PEERS_TIMEOUT_S):
                others = await self.peers.call_others(HANDLER, label, False)
                if self._needs_allowances(label, list(others.values())):
                    others = await self.peers.call_others(HANDLER, label, True)
        except Exception as error:
            log.warning("The limits of key %s count only this ingress, since the others failed with %r", label, error)
        try:
            yield list(others.values())
        finally:
            with contextlib.suppress(Exception):  # this ingress's next turn at the lock mends a failed release
                await stack.aclose()

    def _needs_allowances(self, label: str, others: Sequence[Tally]) -> bool:
        """Whether the waiting requests may need the room that the others have set aside."""
        waiting = self._requests[label].waiting
        is_short = any(min(self._room(key, others)) < len(waiting) for key in {key for key, _ in waiting})
        return is_short and any(each.allowance for each in others)

    def _room(self, key: ApiKey, others: Sequence[Tally]) -> tuple[float, float]:
        """Under the limit for a minute and that in flight, less the others' allowances."""
        tallies, set_aside = [self._tally(key.label), *others], sum(each.allowance for each in others)
        return (
            (key.requests_per_minute or math.inf) - set_aside - sum(each.recent for each in tallies),
            (key.max_in_flight or math.inf) - set_aside - sum(each.in_flight for each in tallies),
        )

    def _decide(self, key: ApiKey, others: Sequence[Tally]) -> Headers:
        own, tallies, limit = self._requests[key.label], [self._tally(key.label), *others], key.requests_per_minute
        recent, reset_s = sum(each.recent for each in tallies), max(each.last_expiry_s for each in tallies)
        if limit and recent >= limit:
            wait_s = min(each.first_expiry_s for each in tallies)
            raise RateLimited(wait_s, key.label, "requests_per_minute", limit, _headers(limit, recent, reset_s))
        if key.max_in_flight and sum(each.in_flight for each in tallies) >= key.max_in_flight:
            raise RateLimited(1, key.label, "max_in_flight", key.max_in_flight, _headers(limit, recent, reset_s))
        own.in_flight += 1
        if limit:
            own.began.append(self.clock())
        return _headers(limit, recent + 1, WINDOW_S)

    def _tally(self, label: str) -> Tally:
        own, start = self._requests[label], self.clock() - WINDOW_S
        while own.began and own.began[0] <= start:
            own.began.popleft()
        if not own.began:
            return Tally(own.in_flight)
        return Tally(own.in_flight, len(own.began), own.began[0] - start, own.began[-1] - start)

    async def _answer(self, label: str, give_up_allowance: bool) -> Tally:
        own = self._requests[label]
        if give_up_allowance:
            own.allowance = Allowance()
        return replace(self._tally(label), allowance=own.allowance.left(self.clock()))


def _headers(limit: int | None, used: int, reset_s: float) -> Headers:
    """OpenAI's. The reset is the time until the key has its whole limit again."""
    if limit is None:
        return {}
    values = {"limit": limit, "remaining": max(limit - used, 0), "reset": f"{round(reset_s, 3):g}s"}
    return {f"x-ratelimit-{name}-requests": str(value) for name, value in values.items()}
