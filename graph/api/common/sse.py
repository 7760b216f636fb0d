"""Streamed replies. A refusal still gets its own status, and a failure ends an event stream with an error."""

import asyncio
import contextlib
import json
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any, Self

from fastapi.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from graph.api.common.backpressure import paced
from graph.api.common.errors import explain

DONE = "data: [DONE]\n\n"
STALL_S = 600  # that a client may take nothing for
GRACE_S = 3  # past a deadline, for the error event to leave


class StalledError(Exception):
    """The client has stopped reading."""


def data(payload: Mapping[str, Any], *, named: bool = False) -> str:
    return (f"event: {payload['type']}\n" if named else "") + f"data: {json.dumps(payload)}\n\n"


def comment(payload: Mapping[str, Any]) -> str:
    """A line that clients skip, but that shows in curl and keeps proxies from closing the stream."""
    return f": {json.dumps(payload)}\n\n"


class Stream(StreamingResponse):
    """Bytes have no way to tell of a failure, so one breaks the connection off."""

    def __init__(self, first: Any, rest: AsyncGenerator[Any, None], headers: Mapping[str, str]) -> None:
        self.rest = rest
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no", **headers}
        super().__init__(self._pieces(first), headers=headers)

    @classmethod
    async def open(
        cls, pieces: AsyncGenerator[Any, None], headers: Mapping[str, str] | Callable[[], Mapping[str, str]]
    ) -> Self:
        """Waits for the first piece, which comes no sooner than the first stage has accepted the request."""
        first = await anext(pieces)
        return cls(first, pieces, headers() if callable(headers) else headers)

    async def _pieces(self, first: Any) -> AsyncIterator[Any]:
        yield first
        async for piece in self.rest:
            yield piece

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, paced_send = asyncio.get_running_loop(), paced(scope, send)

        async def send_in_time(message: Message) -> None:
            left_s = max((scope.get("deadline") or math.inf) - loop.time(), 0)
            try:
                async with asyncio.timeout(min(STALL_S, left_s + GRACE_S)):
                    await paced_send(message)
            except TimeoutError:
                raise StalledError from None

        try:
            with contextlib.suppress(StalledError):  # a reply that is left unfinished has its connection closed
                await super().__call__(scope, receive, send_in_time)
        finally:
            await self.rest.aclose()


class EventStream(Stream):
    media_type = "text/event-stream"

    def failure(self, error: dict[str, Any]) -> str:
        return data({"type": "error", "error": error})

    async def _pieces(self, first: Any) -> AsyncIterator[Any]:
        try:
            async for line in super()._pieces(first):
                yield line
        except Exception as error:
            yield self.failure(explain(error)[1]["error"])
