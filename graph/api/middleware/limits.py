"""Installs the limits on each request. Its deadline is the server's, or an earlier one from `x-request-timeout`."""

import asyncio
import math

from fastapi import FastAPI
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from graph.api.common.body_limits import BodyLimitMiddleware
from graph.api.common.errors import explain
from graph.api.common.replies import ChunkedReplyMiddleware
from stages.errors import BadRequest

HEADER = "x-request-timeout"


def install(app: FastAPI) -> None:
    app.add_middleware(ChunkedReplyMiddleware)
    app.add_middleware(BodyLimitMiddleware, max_body_mb=app.state.config.max_body_mb)
    app.add_middleware(DeadlineMiddleware, max_s=app.state.config.deadline_s or math.inf)


class DeadlineMiddleware:
    def __init__(self, app: ASGIApp, max_s: float) -> None:
        self.app, self.max_s = app, max_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        try:
            seconds = float(Headers(scope=scope).get(HEADER, "inf"))
        except ValueError:
            seconds = 0
        if not seconds > 0:
            status, body = explain(BadRequest(HEADER, "must be a number of seconds above 0"))
            return await JSONResponse(body, status)(scope, receive, send)
        seconds = min(seconds, self.max_s)
        scope["deadline"] = asyncio.get_running_loop().time() + seconds if seconds < 1e9 else None
        await self.app(scope, receive, send)
