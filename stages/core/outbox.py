"""Hands results from a step loop's thread to its callers' event loops."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

Delivery = tuple[asyncio.Queue[Any], Any]


class Outbox(threading.local):
    _held: dict[asyncio.AbstractEventLoop, list[Delivery]] | None = None

    def send(self, loop: asyncio.AbstractEventLoop, queue: asyncio.Queue[Any], item: Any) -> None:
        if self._held is None:
            _wake(loop, [(queue, item)])
        else:
            self._held.setdefault(loop, []).append((queue, item))

    @contextlib.contextmanager
    def batched(self) -> Iterator[None]:
        """What this thread sends inside is delivered at the end, with one wake-up for each event loop."""
        self._held = held = dict[asyncio.AbstractEventLoop, list[Delivery]]()
        try:
            yield
        finally:
            self._held = None
            for loop, deliveries in held.items():
                _wake(loop, deliveries)


def _wake(loop: asyncio.AbstractEventLoop, deliveries: Sequence[Delivery]) -> None:
    with contextlib.suppress(RuntimeError):  # the caller's event loop has closed
        loop.call_soon_threadsafe(_deliver, deliveries)


def _deliver(deliveries: Sequence[Delivery]) -> None:
    for queue, item in deliveries:
        queue.put_nowait(item)
