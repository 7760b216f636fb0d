"""The stored video jobs, as the request's key may see them."""

import re
import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from fastapi import HTTPException

from graph.api.middleware.auth import API_KEY
from graph.storage.service import Storage

if TYPE_CHECKING:
    from graph.storage.store import Store

LIFETIME_S = 24 * 3600  # from a job's end
# For each key. A job holds no connection, so nothing else would bound these.
MAX_UNFINISHED = 1000
MAX_SOURCE_GIB = 4
ID = r"video_[0-9a-f]{48}"
Record = dict[str, Any]  # the job as its routes give it
T = TypeVar("T")


def new_id() -> str:
    """Ids sort by age, so a page can follow one that has since been deleted."""
    return f"video_{time.time_ns():016x}{secrets.token_hex(16)}"


class VideoStore:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    async def check_backlog(self, source_bytes: int = 0) -> None:
        key = API_KEY.get()
        count, size = await self.storage.use_jobs(lambda jobs: jobs.store.backlog(jobs.owners[key]))
        if count >= MAX_UNFINISHED or size + source_bytes > MAX_SOURCE_GIB * 2**30:
            limit = f"{MAX_UNFINISHED} unfinished videos, with {MAX_SOURCE_GIB} GiB of sources"
            raise HTTPException(429, f"a client may have at most {limit}; try again when some have finished")

    async def add(self, request: dict[str, Any], record: Record, source: bytes | None) -> None:
        key, storage = API_KEY.get(), self.storage
        await self.check_backlog(len(source or b""))
        # No job is accepted whose result could not be kept.
        await storage.use(lambda store: store.probe_database())
        await storage.use(lambda store: store.files.own.probe())
        await storage.use_jobs(lambda jobs: jobs.add(key, storage.address, request, record, source))

    async def get(self, name: str) -> Record | None:
        job = await self._by_id(name, lambda store, owner: store.job(owner, name))
        return job.record if job else None

    async def read(self, name: str) -> bytes | None:
        """A completed job's file."""
        return await self._by_id(name, lambda store, owner: store.video(owner, name))

    async def page(self, after: str | None, limit: int, *, newest_first: bool) -> list[Record]:
        key, address = API_KEY.get(), self.storage.address
        return await self.storage.use_jobs(
            lambda jobs: jobs.page(key, address, after, limit, newest_first=newest_first)
        )

    async def delete(self, name: str) -> None:
        await self._by_id(name, lambda store, owner: store.delete(owner, name))
        self.storage.tidy()

    async def _by_id(self, name: str, action: Callable[["Store", str], T]) -> T | None:
        if not re.fullmatch(ID, name):
            return None
        return await self.storage.use_jobs(lambda jobs: action(jobs.store, jobs.owner_for(API_KEY.get(), name)))
