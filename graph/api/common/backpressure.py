"""Makes a reply wait for a client that reads slowly.

Serve's proxy takes all that a replica sends, and holds what the client has not read. So the replica looks at the
proxy's socket, which Linux shows if both are on one machine. Elsewhere the reply does not wait.
"""

import asyncio
import contextlib
import functools
import ipaddress
import math
import sys
import time
from pathlib import Path

from starlette.types import Message, Scope, Send

LOOK_EVERY = 256 * 2**10  # bytes sent
BEHIND = 32 * 2**10  # bytes that the client's machine has not taken
PERIOD_S, LONGEST_PERIOD_S = 0.1, 2


def paced(scope: Scope, send: Send) -> Send:
    sent = 0

    async def send_in_turn(message: Message) -> None:
        nonlocal sent
        if sent >= LOOK_EVERY:
            sent = 0
            await _caught_up(_connection(scope), scope.get("deadline") or math.inf)
        sent += len(message.get("body") or message.get("bytes") or message.get("text") or "")
        await send(message)

    return send_in_turn


async def _caught_up(connection: str, deadline: float) -> None:
    """Waits no longer than the request's deadline, so that the reply can go on to its error."""
    loop = asyncio.get_running_loop()
    began = loop.time()
    while loop.time() < deadline:
        if (await asyncio.to_thread(_unsent, time.monotonic() // PERIOD_S)).get(connection, 0) <= BEHIND:
            return
        # The longer a client has stalled, the less often it is looked at, so that many cost little.
        await asyncio.sleep(min(max(PERIOD_S, (loop.time() - began) / 10), LONGEST_PERIOD_S))


def unsent_connections(port: int) -> set[str]:
    """This machine's connections from that port whose client has yet to take all that was sent."""
    sizes = _unsent(time.monotonic() // PERIOD_S)
    return {name for name, size in sizes.items() if size and name.split()[0].endswith(f":{port:04X}")}


def _connection(scope: Scope) -> str:
    """Both ends as the kernel prints them, or nothing that it would."""
    try:
        return " ".join(_end(*scope[side]) for side in ("server", "client"))
    except (KeyError, TypeError, ValueError):
        return ""


def _end(host: str, port: int) -> str:
    packed = ipaddress.ip_address(host).packed
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"


@functools.lru_cache(maxsize=1)
def _unsent(period: float) -> dict[str, int]:
    """Bytes by connection. All replies share one reading a period."""
    rows: list[list[str]] = []
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            rows += map(str.split, Path("/proc/net", table).read_text().splitlines()[1:])
    return {f"{row[1]} {row[2]}": int(row[4].partition(":")[0], 16) for row in rows}
