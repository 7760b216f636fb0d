"""Server-sent events: a refusal still gets its own status, and a failure ends the stream with an error."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from graph.api.errors import explain

DONE = "data: [DONE]\n\n"


def data(payload: Mapping[str, Any], *, named: bool = False) -> str:
    return (f"event: {payload['type']}\n" if named else "") + f"data: {json.dumps(payload)}\n\n"


def comment(payload: Mapping[str, Any]) -> str:
    """A line that clients skip, but that shows in curl and keeps proxies from closing the stream."""
    return f": {json.dumps(payload)}\n\n"


class EventStream(StreamingResponse):
    def __init__(self, first: str, rest: AsyncGenerator[str, None], headers: Mapping[str, str]) -> None:
        self.rest = rest
        headers = {"cache-control": "no-cache", "x-accel-buffering": "no", **headers}
        super().__init__(self._lines(first), headers=headers, media_type="text/event-stream")

    @classmethod
    async def open(cls, lines: AsyncGenerator[str, None], headers: Mapping[str, str]) -> "EventStream":
        """Waits for the first line, which comes as soon as the first stage has accepted the request."""
        return cls(await anext(lines), lines, headers)

    async def _lines(self, first: str) -> AsyncIterator[str]:
        yield first
        try:
            async for line in self.rest:
                yield line
        except Exception as error:
            yield data({"type": "error", **explain(error)[1]})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self.rest.aclose()
