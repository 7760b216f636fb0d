"""The HTTP server of a direct ingress gives an app what Serve's proxy does."""

import asyncio
import contextlib
import contextvars
import socket

import httpx
import pytest
from fastapi import BackgroundTasks, FastAPI, Request, Response

from graph.api import server
from graph.api.common import backpressure
from graph.api.middleware.draining import Drain, DrainMiddleware
from graph.runtime.tcp_queues import unsent_bytes
from tests.support.servers.ray_serve import free_port

REQUEST_ID = contextvars.ContextVar("request id")


def install(app):
    app.state.drain = Drain(10)
    app.add_middleware(DrainMiddleware, drain=app.state.drain)
    server.install(app, "127.0.0.1", port := free_port(), "default", REQUEST_ID.set)
    return port


def run(app, scenario):
    """`scenario` gets a client, and a function that sends a request's bytes and returns the connection."""
    port = install(app)

    async def main():
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(app.router.lifespan_context(app))
            client = await stack.enter_async_context(httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}"))

            async def send(text):
                _, writer = await asyncio.open_connection("127.0.0.1", port)
                stack.callback(writer.close)
                writer.write(text)
                return writer

            await asyncio.wait_for(scenario(client, send), 10)

    asyncio.run(main())


@pytest.mark.parametrize("body", [b"", b"whole", b"pa"], ids=["no body", "a whole body", "part of its body"])
def test_a_request_is_cancelled_when_its_client_leaves(body):
    app, began, cancelled = FastAPI(), asyncio.Event(), asyncio.Event()

    @app.post("/")
    async def wait():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def scenario(_, send):
        connection = await send(b"POST / HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (5 * bool(body), body))
        await began.wait()
        assert not cancelled.is_set()
        connection.close()
        await cancelled.wait()

    run(app, scenario)


def test_a_large_body_arrives_whole_and_work_after_the_reply_goes_on():
    app, done, body = FastAPI(), asyncio.Event(), bytes(range(256)) * 2**15

    async def later():
        await asyncio.sleep(0.05)
        done.set()

    @app.post("/")
    async def echo(request: Request, tasks: BackgroundTasks):
        tasks.add_task(later)
        return Response(await request.body())

    async def scenario(client, _):
        assert (await client.post("/", content=body)).content == body
        await done.wait()

    run(app, scenario)


def test_a_request_has_its_own_id_or_a_new_one():
    app = FastAPI()

    @app.get("/")
    async def ids(request: Request):
        return [REQUEST_ID.get(), request.headers["x-request-id"]]

    async def scenario(client, _):
        replies = [await client.get("/", headers=headers) for headers in ({"x-request-id": "mine"}, {}, {})]
        given = [reply.headers["x-request-id"] for reply in replies]
        assert [reply.json() for reply in replies] == [[each, each] for each in given]
        assert (given[0], len(set(given))) == ("mine", 3)

    run(app, scenario)


def test_a_client_that_does_not_read_keeps_no_request_open():
    app, sent = FastAPI(), asyncio.Event()

    class Long(Response):
        async def __call__(self, scope, receive, send):
            await send({"type": "http.response.start", "status": 200, "headers": []})
            for more in (True, True, False):
                await send({"type": "http.response.body", "body": bytes(2**24), "more_body": more})
            sent.set()

    app.get("/")(lambda: Long())

    async def scenario(_, send):
        await send(b"GET / HTTP/1.1\r\n\r\n")
        await sent.wait()

    run(app, scenario)


def test_behind_a_reverse_proxy_the_app_sees_the_client_and_paces_by_the_real_socket():
    app = FastAPI()

    @app.get("/")
    async def seen(request: Request):
        await asyncio.sleep(backpressure.PERIOD_S)  # for a new reading of the tables
        return [request.client.host, request.url.scheme, backpressure._connection(request.scope) in unsent_bytes()]

    async def scenario(client, _):
        reply = await client.get("/", headers={"x-forwarded-for": "192.0.2.1", "x-forwarded-proto": "https"})
        assert reply.json() == ["192.0.2.1", "https", True]

    run(app, scenario)


def test_an_ingress_that_is_stopped_frees_its_port_and_finishes_its_requests():
    app, began = FastAPI(), asyncio.Event()
    port = install(app)

    @app.get("/")
    async def slow():
        began.set()
        await asyncio.sleep(1.5)
        socket.create_server(("127.0.0.1", port)).close()
        return "done"

    async def main():
        async with httpx.AsyncClient() as client:
            async with app.router.lifespan_context(app):
                with pytest.raises(OSError, match="in use"):
                    socket.create_server(("127.0.0.1", port), reuse_port=True)
                reply = asyncio.create_task(client.get(f"http://127.0.0.1:{port}/"))
                await began.wait()
            assert (await reply).json() == "done"

    asyncio.run(main())


def test_health_passes_a_burst():
    begun = []

    async def app(scope, receive, send):
        begun.append(scope["path"])

    async def main():
        direct = server.DirectApp(app, "default", REQUEST_ID.set)
        scopes = [{"type": "http", "path": path, "headers": []} for path in ["/work"] * 100 + ["/health"]]
        await asyncio.gather(*(direct(scope, asyncio.Event().wait, None) for scope in scopes))

    asyncio.run(main())
    assert (len(begun), begun.index("/health")) == (101, 0)
