"""The HTTP server of a direct ingress, which takes its requests from clients itself, with no Serve proxy in between.

It gives the app what the proxy would: a request id, cancellation when the client leaves, and buffered HTTP replies.
"""

import asyncio
import contextlib
import logging
import os
import socket
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any, cast

import uvicorn
from fastapi import APIRouter, FastAPI
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from graph.api.common.backpressure import PEER_KEY
from graph.api.middleware.telemetry import HEADER

KEEP_ALIVE_S = 90  # as in Serve's proxy
HEALTH_ROUTE = "/health"
log = logging.getLogger("ray.serve")


class BufferingProtocol(HttpToolsProtocol):
    def pause_writing(self) -> None:
        """A client that does not read must not keep its request open. `backpressure` paces the replies that stream."""


class DirectApp:
    def __init__(self, app: ASGIApp, name: str, set_request_id: Callable[[str], None]) -> None:
        trusted = os.environ.get("FORWARDED_ALLOW_IPS", "127.0.0.1")  # uvicorn's own setting and default
        self.app = cast(ASGIApp, ProxyHeadersMiddleware(cast(Any, app), trusted))
        self.set_request_id, self.turn = set_request_id, asyncio.Lock()
        self.proxy_routes = {"/-/healthz": PlainTextResponse("success"), "/-/routes": JSONResponse({"/": name})}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = MutableHeaders(scope=scope).setdefault(HEADER, str(uuid.uuid4()))
        self.set_request_id(request_id)
        scope[PEER_KEY] = scope.get("client")
        try:
            if scope["type"] != "http":
                await self.app(scope, receive, send)
            elif reply := self.proxy_routes.get(scope["path"]):
                await reply(scope, receive, send)
            else:
                await self._serve_until_disconnect(scope, receive, send, request_id)
        except Exception:
            log.exception("The request failed")

    async def _serve_until_disconnect(self, scope: Scope, receive: Receive, send: Send, request_id: str) -> None:
        received, finished = asyncio.Queue[Message](1), False

        async def listen(cancellation: asyncio.Timeout) -> None:
            while (message := await receive())["type"] != "http.disconnect":
                await received.put(message)
            if not finished:  # uvicorn also reports the end of a reply as a disconnect
                cancellation.reschedule(0)

        async def sending(message: Message) -> None:
            nonlocal finished
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[HEADER] = request_id
            finished = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            async with asyncio.timeout(None) as cancellation:
                listener = asyncio.create_task(listen(cancellation))
                try:
                    await self._take_turn(scope)
                    await self.app(scope, received.get, sending)
                finally:
                    listener.cancel()
        except TimeoutError:
            if not cancellation.expired():
                raise

    async def _take_turn(self, scope: Scope) -> None:
        """One request begins in each pass of the event loop, so a burst delays neither /health nor open streams."""
        if scope["path"] != HEALTH_ROUTE:
            async with self.turn:
                await asyncio.sleep(0)


def install(
    app: FastAPI, host: str, port: int, name: str, set_request_id: Callable[[str], None], *, shared: bool = False
) -> None:
    """The app then listens on that address during its lifespan, and drains at the end of it.

    `name` is that of its Serve application. With `shared`, other replicas can listen on the same port.
    """

    @contextlib.asynccontextmanager
    async def listening(_: FastAPI) -> AsyncIterator[None]:
        config = uvicorn.Config(
            DirectApp(app, name, set_request_id),
            http=BufferingProtocol,
            lifespan="off",
            timeout_keep_alive=KEEP_ALIVE_S,
            proxy_headers=False,
            timeout_graceful_shutdown=1,  # after the drain
            log_config=None,
            log_level="critical",
            access_log=False,
        )
        server, family = uvicorn.Server(config), socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family, reuse_port=shared) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            try:
                yield
            finally:
                for accepting in server.servers if server.started else ():
                    accepting.close()  # new connections go to the other replicas, or to this one's replacement
                app.state.drain.start()
                await app.state.drain.wait()
                server.should_exit = True
                await serving

    app.include_router(APIRouter(lifespan=listening))
