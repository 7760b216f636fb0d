"""The WebSocket of `/v1/realtime`: it carries a session's events, and ends the session at its limits."""

import asyncio
import contextlib
import time
from typing import Any

from fastapi import APIRouter, WebSocket

from graph.api.common.context import request_context
from graph.api.common.errors import explain
from graph.api.common.websocket import Closed, Connection
from graph.api.realtime.client_events import handle
from stages.tasks.realtime.configure import first_settings
from stages.tasks.realtime.events import Events, Json, SessionError, event
from stages.tasks.realtime.session import Session

PROTOCOL = "realtime"  # the subprotocol that browsers offer beside their key
MAX_UNSENT = 16  # events; past this, the client's own wait until it has read some
MAX_WAITING = 128 * 2**20  # bytes of the client's events; 15 minutes at 48 kHz, which a program may send at once
CODES = {400: "invalid_value", 429: "rate_limit_exceeded"}
router = APIRouter()


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    offered = socket.scope.get("subprotocols") or [None]  # a browser hangs up unless one of them is chosen
    await socket.accept(PROTOCOL if PROTOCOL in offered else offered[0])
    connection, events = Connection(socket, socket.app.state.sockets, _error_event, MAX_WAITING), Events(_describe)
    await connection.run(_converse(connection, events), _send(connection, events))


async def _converse(connection: Connection, events: Events) -> None:
    context, query = request_context(connection.socket), connection.socket.query_params
    settings = first_settings(context, query.get("model"), transcribes=query.get("intent") == "transcription")
    session = Session(context, events, settings)
    watching = asyncio.create_task(_watch(connection, session))
    try:
        await session.open()
        async with asyncio.timeout(session.expires_at - time.time()):
            while True:
                await _handle_next(connection, session)
    except TimeoutError:
        raise Closed(SessionError(None, "the session has reached its expires_at", "session_expired")) from None
    finally:
        watching.cancel()
        await session.close()


async def _handle_next(connection: Connection, session: Session) -> None:
    given: Json = {}
    try:
        await handle(session, given := await connection.receive(may_idle=True))
    except Exception as error:
        session.events.unsent.put_nowait(_error_event(error, given.get("event_id")))
    session.changed.set()
    if session.events.unsent.qsize() > MAX_UNSENT:
        await session.events.sent()


async def _send(connection: Connection, events: Events) -> None:
    while True:
        await connection.send(await events.unsent.get())
        events.unsent.task_done()


async def _watch(connection: Connection, session: Session) -> None:
    """Counts the session's memory, and lets a server that shuts down close it between two turns."""
    while True:
        was_busy = session.is_busy
        with contextlib.nullcontext() if was_busy else connection.socket.app.state.drain.idle():
            while session.is_busy == was_busy:
                await session.changed.wait()
                session.changed.clear()
                connection.set_session_bytes(session.nbytes)


def _describe(error: Exception) -> Json:
    """Clients refuse a code that is not a string."""
    status, body = explain(error)
    code = error.code if isinstance(error, SessionError) else body["error"]["code"]
    return {**body["error"], "code": code if isinstance(code, str) else CODES.get(status, body["error"]["type"])}


def _error_event(error: Exception, client_event_id: Any = None) -> Json:
    cause = client_event_id[:512] if isinstance(client_event_id, str) else None
    return event("error", error=_describe(error) | {"event_id": cause})
