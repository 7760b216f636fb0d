"""Large whole replies, encoded and sent without holding up the event loop."""

import asyncio
import json
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stages.requests.task import Generation

PIECE_BYTES = 4 * 2**20
ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))


async def respond(generation: Generation[Any], body: Any) -> Response:
    """`body` is what the generation's `reply` gave."""
    if isinstance(body, bytes):
        return Response(body, headers=generation.headers, media_type=generation.media_type)
    if generation.has_small_reply:
        return Response(ENCODER.encode(body), headers=generation.headers, media_type="application/json")
    return await json_reply(lambda: body, generation.headers)


async def json_reply(build: Callable[[], Any], headers: Mapping[str, str]) -> Response:
    """Builds and encodes the content on a thread. Unlike `dumps`, `iterencode` frees the GIL between values."""
    body = await asyncio.to_thread(lambda: b"".join(part.encode() for part in ENCODER.iterencode(build())))
    return Response(body, headers=headers, media_type="application/json")


class ChunkedReplyMiddleware:
    """Serve copies each message several times on the event loops of the ingress and the proxy."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_pieces(message: Message) -> None:
            if len(body := message.get("body", b"")) <= PIECE_BYTES:
                return await send(message)
            for start in range(0, len(body), PIECE_BYTES):
                more = message.get("more_body", False) or start + PIECE_BYTES < len(body)
                await send({**message, "body": body[start : start + PIECE_BYTES], "more_body": more})
                await asyncio.sleep(0.001)

        await self.app(scope, receive, send_in_pieces)
