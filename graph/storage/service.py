"""The store as the routes see it: opened when it is first needed, called off the event loop, and swept."""

import asyncio
import contextlib
import contextvars
import logging
import threading
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import ray
from fastapi import FastAPI, HTTPException
from ray import serve
from ray.serve.exceptions import RayServeException
from starlette.types import ASGIApp, Receive, Scope, Send

from graph.config.schema import Config
from graph.runtime.served_models import ServedModels
from graph.storage.paths import StorePaths
from graph.storage.space import is_full
from stages.errors import BadSetup, Unavailable

if TYPE_CHECKING:
    from graph.storage.server_store import ServerStore
    from graph.storage.store import Store

SWEEP_S = 60
T = TypeVar("T")
log = logging.getLogger("ray.serve")


class Full(HTTPException):
    def __init__(self) -> None:
        super().__init__(507, "the server's disk for jobs and results is full; delete some, or wait until some expire")


class Storage:
    def __init__(self, config: Config, served: ServedModels) -> None:
        self.config, self.paths = config, StorePaths(config)
        self.models = {name: model.checkpoint for name, model in served.models.items() if model.video}
        self.address = ""  # the server's port and route prefix, which its first request shows
        self._opened: ServerStore | None = None
        self._opening, self._closing = threading.Lock(), contextlib.ExitStack()
        self._threads = ThreadPoolExecutor(8, "storage")
        self._untidy = asyncio.Event()
        self._unreadable: set[Path] = set()  # folders of version 1 that have been warned of
        if self.models or config.database or config.results_store:
            self._open()

    @property
    def store(self) -> "Store | None":
        """None until it has been needed."""
        return self._opened.store if self._opened else None

    async def use(self, action: Callable[["Store"], T]) -> T:
        return await self.use_jobs(lambda jobs: action(jobs.store))

    async def use_jobs(self, action: Callable[["ServerStore"], T]) -> T:
        call = self._threads.submit(contextvars.copy_context().run, lambda: action(self._open()))
        try:
            return await asyncio.wrap_future(call)
        except Exception as error:
            cause = getattr(error, "orig", error)
            log.warning("The store of jobs and results failed with %s: %s", type(cause).__name__, cause)
            if is_full(error):
                raise Full from None
            raise Unavailable("the store of jobs and results does not answer; the server's log says why") from None

    def tidy(self) -> None:
        """Sweeps now, and not at the next turn."""
        self._untidy.set()

    async def keep_tidy(self) -> None:
        if self.models:
            with contextlib.suppress(Full, Unavailable):
                report_orphans("video jobs", await self.use_jobs(lambda jobs: jobs.orphans()))
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SWEEP_S):
                    await self._untidy.wait()
            self._untidy.clear()
            if self._opened is not None or await asyncio.to_thread(self.paths.has_default_store):
                with contextlib.suppress(Full, Unavailable):
                    await self.use_jobs(self._sweep)

    def close(self) -> None:
        self._closing.close()

    def _sweep(self, jobs: "ServerStore") -> None:
        if self.models and self.address:
            jobs.join(self.address)
        self._import_old_folders()
        jobs.sweep()

    def _open(self) -> "ServerStore":
        with self._opening:
            if self._opened is None:
                from sqlalchemy.exc import DBAPIError  # SQLAlchemy is slow to import

                try:
                    self._opened = self._connect()
                except DBAPIError as error:
                    raise BadSetup(f"database: cannot be written: {error.orig}") from error
            return self._opened

    def _connect(self) -> "ServerStore":
        from graph.storage.server_store import ServerStore
        from graph.storage.servers import ServerRegistry
        from graph.storage.store import Store

        paths, registry = self.paths, None
        store = Store(paths.database, paths.results, paths.default_results)
        self._closing.callback(store.engine.dispose)
        self._import_old_folders()
        if paths.is_default and self.models:
            registry = ServerRegistry(store, paths.home, _instance_name())
            self._closing.callback(registry.close)
            log.info("Jobs are kept in %s", paths.home)
        return ServerStore(store, self.models, self.config.api_keys if self.models else (), registry)

    def _import_old_folders(self) -> None:
        from graph.storage.version_1 import import_folders

        for folder, error in (import_folders(self.paths.home) if self.paths.is_default else {}).items():
            if folder not in self._unreadable:
                self._unreadable.add(folder)
                log.warning("The jobs in %s cannot be moved to %s yet: %s", folder, self.paths.home, error)


class AddressMiddleware:
    """Tells the store where this server listens. Serve gives a replica that only with a request."""

    def __init__(self, app: ASGIApp, storage: Storage) -> None:
        self.app, self.storage = app, storage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self.storage.address and scope["type"] != "lifespan":
            host, port = scope.get("server") or ("", None)
            self.storage.address = f"{port or host}{scope.get('root_path', '')}"
            if self.storage.models:
                self.storage.tidy()
        await self.app(scope, receive, send)


def install(app: FastAPI) -> None:
    app.add_middleware(AddressMiddleware, storage=app.state.storage)


def check(config: Config) -> None:
    """Tries what the operator named, so that a fault in it stops the start before any model loads."""
    if config.database:
        from graph.storage.database import connect

        connect(config.database.get_secret_value())
    if config.results_store:
        from graph.storage.files import Files

        Files(config.results_store)


def report_orphans(kind: str, counts: Mapping[str, int]) -> None:
    for owner, count in counts.items():
        log.warning(
            "This server has no key for the owner %s, who has stored %s (%d). If that key is gone for good, run "
            "`stagegraph assign --from %s --to KEY` with this server's settings",
            *(owner, kind, count, owner),
        )


def _instance_name() -> str:
    """A name that only the replicas of one application on one Ray cluster have."""
    try:
        application = serve.get_replica_context().app_name
    except RayServeException:
        return uuid.uuid4().hex
    return uuid.uuid5(uuid.NAMESPACE_URL, f"{ray.get_runtime_context().gcs_address}/{application}").hex
