"""How middleware refuses a request or a WebSocket before any route has seen it."""

from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send


async def refuse(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    """With the reply that a route's error would give. A server that cannot give one to a handshake gives it a 403."""
    if scope["type"] == "websocket":
        await receive()
        if "websocket.http.response" not in scope.get("extensions", {}):
            return await send({"type": "websocket.close", "code": 1008})
    reply = await scope["app"].exception_handlers[Exception](HTTPConnection(scope), error)
    await reply(scope, receive, send)
