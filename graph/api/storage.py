"""The store as the routes see it: opened when it is first needed, called off the event loop, and swept."""

import asyncio
import contextlib
import contextvars
import errno
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from fastapi import HTTPException

from graph.config import Config
from graph.lineup import Lineup
from graph.service_config import data_folder
from graph.storage.place import take_folder
from stages.errors import BadSetup, Unavailable

if TYPE_CHECKING:
    from graph.storage.store import Store

SWEEP_S = 60
T = TypeVar("T")
log = logging.getLogger("ray.serve")


class Full(HTTPException):
    def __init__(self) -> None:
        super().__init__(507, "the server's disk for jobs and results is full; delete some, or wait until some expire")


class Storage:
    def __init__(self, config: Config, lineup: Lineup) -> None:
        self.config, self.lineup, self.root = config, lineup, data_folder() / "jobs"
        self.for_jobs = any(model.video for model in lineup.models.values())
        self._store: Store | None = None
        self._opening, self._closing = threading.Lock(), contextlib.ExitStack()
        self._threads = ThreadPoolExecutor(8, "storage")
        self._untidy = asyncio.Event()
        if self.for_jobs or config.database or config.results_store:
            self._open()

    async def use(self, action: Callable[["Store"], T]) -> T:
        call = self._threads.submit(contextvars.copy_context().run, lambda: action(self._open()))
        try:
            return await asyncio.wrap_future(call)
        except Exception as error:
            cause = getattr(error, "orig", error)
            log.warning("The store of jobs and results failed with %s: %s", type(cause).__name__, cause)
            if _is_full(error):
                raise Full from None
            raise Unavailable("the store of jobs and results does not answer; the server's log says why") from None

    def tidy(self) -> None:
        """Sweeps now, and not at the next turn."""
        self._untidy.set()

    async def keep_tidy(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SWEEP_S):
                    await self._untidy.wait()
            self._untidy.clear()
            if self._store or (self.root / "shared/jobs.sqlite").exists():
                with contextlib.suppress(Full, Unavailable):
                    await self.use(lambda store: store.sweep())

    def close(self) -> None:
        self._closing.close()

    def _open(self) -> "Store":
        with self._opening:
            if self._store is None:
                from graph.storage.store import Store  # SQLAlchemy is slow to import

                database, folder = self.config.database, self.root / "shared"  # pictures need not be kept apart
                if self.for_jobs and not database:
                    try:
                        folder, hold = take_folder(self.root, self.lineup)
                    except OSError as error:
                        raise BadSetup(f"database: {error}; set database and results_store, or XDG_DATA_HOME") from None
                    self._closing.enter_context(hold)
                    log.info("Jobs are kept in %s", folder)
                address = database.get_secret_value() if database else str(folder / "jobs.sqlite")
                self._store = Store(address, self.config.results_store or str(folder / "files"))
                self._closing.callback(self._store.engine.dispose)
            return self._store


def check(config: Config) -> None:
    """Tries what the operator named, so that a fault in it stops the start before any model loads."""
    if config.database:
        from graph.storage.database import connect

        connect(config.database.get_secret_value())
    if config.results_store:
        from graph.storage.files import Files

        Files(config.results_store)


def _is_full(error: BaseException | None) -> bool:
    """As the system, SQLite or PostgreSQL says it, anywhere among the error's causes."""
    return error is not None and (
        getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        or getattr(error, "sqlite_errorname", None) == "SQLITE_FULL"
        or getattr(error, "sqlstate", None) == "53100"
        or _is_full(error.__cause__ or error.__context__)
    )
