"""A memory budget that the requests of one ingress share. They wait for it in order of arrival."""

import asyncio
import collections


class Pool:
    def __init__(self, size: int) -> None:
        self.size, self.used = size, 0
        self.waiting: collections.deque[Reservation] = collections.deque()

    def grant(self) -> None:
        while self.waiting and self.used + self.waiting[0].size <= self.size:
            reservation = self.waiting.popleft()
            self.used += reservation.size
            reservation.granted.set()


class Reservation:
    """Its bytes may be used once `granted` is set. One that is larger than its pool waits to have all of it."""

    def __init__(self, pool: Pool, size: int) -> None:
        self.pool, self.size, self.granted = pool, min(size, pool.size), asyncio.Event()
        pool.waiting.append(self)
        pool.grant()

    def shrink(self, size: int) -> None:
        size = min(size, self.size)
        self.pool.used -= self.size - size
        self.size = size
        self.pool.grant()

    def release(self) -> None:
        if self.granted.is_set():
            self.shrink(0)
        elif self in self.pool.waiting:
            self.pool.waiting.remove(self)
            self.pool.grant()


class MemoryBudget:
    """A quarter is set aside for small reservations, so that they never wait behind large ones."""

    def __init__(self, size: int) -> None:
        self.small, self.large = Pool(size // 4), Pool(size - size // 4)

    @property
    def used(self) -> int:
        return self.small.used + self.large.used

    def reserve(self, size: int) -> Reservation:
        """A request reserves all that it needs at once: two that each held a part could wait for each other."""
        return Reservation(self.small if size <= self.small.size // 4 else self.large, size)
