"""Refuses a request that would wait too long, before any stage works on it."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator

from stages.errors import Overloaded

ALWAYS_ADMITTED = 8  # so that a few long requests, or slow listeners, do not shut others out
STALLED_S = 1.0  # of waiting for its client, after which a request no longer counts
FADE = 0.98  # by finished sample


class Admission:
    """For one kind of request. The wait is the samples in flight, times the pace at which samples have lately ended.

    So it needs no word from the stages, and follows their replicas as they come and go.
    """

    def __init__(self, max_requests: float, max_wait_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.max_requests, self.max_wait_s, self.clock = max_requests, max_wait_s, clock
        self.requests = self.samples = 0
        self._busy_s = self._finished = 0.0
        self._counted = clock()

    def check(self) -> None:
        self._count()
        pace_s = self._busy_s / max(self._finished, 1)
        excess_s = self.samples * pace_s - self.max_wait_s
        if self.requests >= self.max_requests or (excess_s > 0 and self.requests >= ALWAYS_ADMITTED):
            raise Overloaded(min(max(math.ceil(max(excess_s, pace_s)), 1), 60))

    @contextlib.contextmanager
    def holding(self, samples: int) -> Iterator[None]:
        self._add(1, samples)
        try:
            yield
        finally:
            self._add(-1, -samples)

    @contextlib.contextmanager
    def waiting_for_client(self, samples: int) -> Iterator[None]:
        """Within `holding`. A request whose client does not read gives the stages no work, and so shuts no one out."""
        stalled = False

        def set_aside() -> None:
            nonlocal stalled
            stalled = True
            self._add(-1, -samples)

        timer = asyncio.get_running_loop().call_later(STALLED_S, set_aside)
        try:
            yield
        finally:
            timer.cancel()
            if stalled:
                self._add(1, samples)

    def finish(self) -> None:
        """One sample has run to its end."""
        self._count()
        self._busy_s, self._finished = FADE * self._busy_s, FADE * (self._finished + 1)

    def _add(self, requests: int, samples: int) -> None:
        self._count()
        self.requests, self.samples = self.requests + requests, self.samples + samples

    def _count(self) -> None:
        now = self.clock()
        self._busy_s, self._counted = self._busy_s + (now - self._counted) * bool(self.requests), now
