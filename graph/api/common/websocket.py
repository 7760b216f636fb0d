"""One client's WebSocket: its messages in both directions, within limits that keep it from hurting other clients."""

import asyncio
import collections
import contextlib
import json
import time
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import HTTPException, WebSocket, WebSocketDisconnect

from graph.api.common.backpressure import paced
from graph.api.common.errors import explain
from stages.errors import BadRequest
from stages.requests.fields import without_nulls
from stages.requests.json_limits import from_json

IDLE_S = 300  # that a client may send nothing for when it is awaited, or read nothing for
MAX_SOCKETS = 2048
MAX_WAITING = 16 * 2**20  # bytes of one socket's messages that have arrived and wait to be handled
MAX_SHARED = 256 * 2**20  # bytes that all sockets hold
MESSAGE_BYTES = 64  # what a queued message takes beyond its text
INLINE_BYTES = 16 * 2**10  # a longer message is parsed off the event loop
CLOSE_WAIT_S = 0.5


class Closed(Exception):
    """The session is over. An argument is the error to send first."""


class Connections:
    """An ingress's open sockets. Past a shared limit it closes the socket that holds most, or has been idle longest.

    That is a socket of the API key that has the most of them, or holds the most.
    """

    def __init__(self) -> None:
        self.open: set[Connection] = set()
        self.held = 0

    def add(self, connection: "Connection") -> None:
        if len(self.open) >= MAX_SOCKETS:
            own = self._of_largest_key(lambda _: 1)
            self._evict(min(own, key=lambda each: each.active_at), f"has {MAX_SOCKETS} sockets open")
        self.open.add(connection)

    def remove(self, connection: "Connection") -> None:
        if connection in self.open:
            self.open.remove(connection)
            self.held -= connection.held

    def resize(self, connection: "Connection", change: int) -> None:
        if connection not in self.open:
            return
        connection.held += change
        self.held += change
        while self.held > MAX_SHARED:
            own = self._of_largest_key(lambda each: each.held)
            self._evict(max(own, key=lambda each: each.held), f"holds {MAX_SHARED >> 20} MiB for its sockets")

    def _of_largest_key(self, size: Callable[["Connection"], int]) -> list["Connection"]:
        by_key = collections.defaultdict[str | None, list["Connection"]](list)
        for each in self.open:
            key = each.socket.scope.get("api_key")
            by_key[key.label if key else None].append(each)
        return max(by_key.values(), key=lambda own: sum(map(size, own)))

    def _evict(self, connection: "Connection", cause: str) -> None:
        self.remove(connection)
        connection.end(Closed(HTTPException(429, f"the server {cause}, and has closed this one; connect again")))


class Connection:
    """`describe` gives the message for an error, in the socket's protocol."""

    def __init__(
        self,
        socket: WebSocket,
        connections: Connections,
        describe: Callable[[Exception], dict[str, Any]] | None = None,
        max_waiting: int = MAX_WAITING,
    ) -> None:
        self._describe, self._max_waiting = describe or _error, max_waiting
        self.socket, self.connections, self._send = socket, connections, paced(socket.scope, socket.send)
        self.ended: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.held, self.active_at = 0, time.monotonic()
        self.last_size = 0  # of the message that `receive` gave last
        self._inbox, self._waiting, self._session_bytes = asyncio.Queue[str | bytes](), 0, 0
        self._left = asyncio.Event()
        connections.add(self)

    def end(self, cause: Exception) -> None:
        if not self.ended.done():
            self.ended.set_result(cause)

    async def run(self, *parts: Coroutine[Any, Any, None]) -> None:
        """Runs a session's parts until one of them ends or the client leaves, and then closes the socket."""
        listening, serving = asyncio.create_task(self._listen()), [asyncio.create_task(part) for part in parts]
        try:
            endings: list[asyncio.Future[Any]] = [self.ended, *serving, listening]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            first = next(ending for ending in endings if ending.done())
            cause = first.exception() or first.result()
            await _cancel(*serving)
            if isinstance(cause, Closed):
                await self.close(cause.args[0] if cause.args else None)
            elif isinstance(cause, Exception) and not isinstance(cause, WebSocketDisconnect):
                await self.close(cause)
        finally:
            self.connections.remove(self)
            await _cancel(listening, *serving)

    async def _listen(self) -> None:
        """Reads on while the stages work, so that a client that leaves stops them."""
        while (message := await self.socket.receive())["type"] == "websocket.receive":
            if not self.ended.done():
                self._queue(message.get("text") or message.get("bytes") or "")
            await asyncio.sleep(0)  # messages that are already there would never let another request run
        self._left.set()
        self.end(Closed())

    async def receive(self, *, may_idle: bool = False) -> dict[str, Any]:
        try:
            async with asyncio.timeout(None if may_idle else IDLE_S):
                await asyncio.sleep(0)
                raw = await self._inbox.get()
        except TimeoutError:
            raise Closed(BadRequest(None, f"no message came for {IDLE_S} seconds")) from None
        self.last_size, self.active_at = len(raw), time.monotonic()
        try:
            return _parse(raw) if len(raw) <= INLINE_BYTES else await asyncio.to_thread(_parse, raw)
        finally:
            self._count(-len(raw) - MESSAGE_BYTES)

    def set_session_bytes(self, size: int) -> None:
        """Counts the memory that the session holds, in place of the earlier count."""
        self.connections.resize(self, size - self._session_bytes)
        self._session_bytes = size

    async def send(self, payload: dict[str, Any] | bytes) -> None:
        body = {"bytes": payload} if isinstance(payload, bytes) else {"text": json.dumps(payload)}
        try:
            async with asyncio.timeout(IDLE_S):
                await self._send({"type": "websocket.send", **body})
        except TimeoutError:
            raise Closed(BadRequest(None, f"the client read nothing for {IDLE_S} seconds")) from None
        self.active_at = time.monotonic()

    async def send_error(self, error: Exception, **more: Any) -> None:
        await self.send(self._describe(error) | more)

    async def close(self, error: Exception | None) -> None:
        """Serve's proxy logs a traceback for whatever is sent to a client that has left, a close included.

        So a client that asked for the end has a moment to close first.
        """
        if error is None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._left.wait(), CLOSE_WAIT_S)
        last = error and self._describe(error)
        if self._left.is_set():
            return
        with contextlib.suppress(WebSocketDisconnect, RuntimeError, TimeoutError):  # it has gone, or does not read
            async with asyncio.timeout(10 * CLOSE_WAIT_S):
                if last:
                    await self.socket.send_json(last)
                await self.socket.close()

    def _queue(self, raw: str | bytes) -> None:
        self._inbox.put_nowait(raw)
        self._count(len(raw) + MESSAGE_BYTES)
        if self._waiting > self._max_waiting:
            cause = f"at most {self._max_waiting >> 20} MiB of messages may wait to be handled"
            self.end(Closed(BadRequest(None, cause)))

    def _count(self, change: int) -> None:
        self._waiting += change
        self.connections.resize(self, change)


async def _cancel(*tasks: asyncio.Task[None]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _parse(raw: str | bytes) -> dict[str, Any]:
    return without_nulls(from_json(raw, "message"), "message")


def _error(error: Exception) -> dict[str, Any]:
    return {**explain(error)[1]["error"], "type": "error"}
