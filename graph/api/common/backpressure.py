"""Makes a reply wait for a client that reads slowly.

The HTTP server takes all that the app sends, and holds what the client has not read. So the app checks the server's
socket, which Linux shows unless it is that of a Serve proxy on another machine. Then the reply does not wait.
"""

import asyncio
import math

from starlette.types import Message, Scope, Send

from graph.runtime.tcp_queues import PERIOD_S, connection_name, unsent_bytes

CHECK_EVERY_BYTES = 256 * 2**10
MAX_UNSENT_BYTES = 32 * 2**10
LONGEST_PERIOD_S = 2
PEER_KEY = "stagegraph.peer"  # in a scope: the socket's other end, since `X-Forwarded-For` replaces `client`


def paced(scope: Scope, send: Send) -> Send:
    sent = 0

    async def paced_send(message: Message) -> None:
        nonlocal sent
        if sent >= CHECK_EVERY_BYTES:
            sent = 0
            await _caught_up(_connection(scope), scope.get("deadline") or math.inf)
        sent += len(message.get("body") or message.get("bytes") or message.get("text") or "")
        await send(message)

    return paced_send


async def _caught_up(connection: str, deadline: float) -> None:
    """Waits no longer than the request's deadline, so that the reply can go on to its error."""
    loop = asyncio.get_running_loop()
    began = loop.time()
    while loop.time() < deadline:
        if (await asyncio.to_thread(unsent_bytes)).get(connection, 0) <= MAX_UNSENT_BYTES:
            return
        # The longer a client has stalled, the less often it is checked, so that many cost little.
        await asyncio.sleep(min(max(PERIOD_S, (loop.time() - began) / 10), LONGEST_PERIOD_S))


def _connection(scope: Scope) -> str:
    """Empty if the request did not come over TCP."""
    try:
        return connection_name(scope["server"], scope.get(PEER_KEY) or scope["client"])
    except (KeyError, TypeError, ValueError):
        return ""
