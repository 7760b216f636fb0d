"""Tells the job store where this server listens. Serve reveals that to a replica only with a request."""

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from graph.storage.service import Storage


def install(app: FastAPI) -> None:
    app.add_middleware(AddressMiddleware, storage=app.state.runtime.storage)


class AddressMiddleware:
    def __init__(self, app: ASGIApp, storage: Storage) -> None:
        self.app, self.storage = app, storage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.storage.address and scope["type"] != "lifespan":
            host, port = scope.get("server") or ("", None)
            self.storage.set_address(f"{port or host}{scope.get('root_path', '')}")
        await self.app(scope, receive, send)
