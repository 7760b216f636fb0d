"""How middleware refuses a request or a WebSocket before any route has seen it."""

from starlette.requests import Request
from starlette.types import Receive, Scope, Send


async def refuse(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    """A request gets the reply that a route's error would give. A WebSocket's handshake gets a 403."""
    if scope["type"] == "websocket":
        await receive()
        return await send({"type": "websocket.close", "code": 1008})
    reply = await scope["app"].exception_handlers[Exception](Request(scope), error)
    await reply(scope, receive, send)
