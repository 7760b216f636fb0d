"""The stored video jobs. Each method takes the request's API key, and sees only the jobs of its owner."""

import re
import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from graph.config.api_keys import ApiKey
from graph.storage.service import Storage
from stages.errors import QuotaExceeded

if TYPE_CHECKING:
    from graph.storage.db.store import JobStore

LIFETIME_S = 24 * 3600  # from a job's end
# These limits are for each key. A job holds no connection, so nothing else would bound these.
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

    async def check_backlog(self, key: ApiKey | None, source_bytes: int = 0) -> None:
        count, size = await self.storage.use_jobs(lambda jobs: jobs.store.backlog(jobs.owners[key]))
        if count >= MAX_UNFINISHED or size + source_bytes > MAX_SOURCE_GIB * 2**30:
            limit = f"{MAX_UNFINISHED} unfinished videos, with {MAX_SOURCE_GIB} GiB of sources"
            raise QuotaExceeded(f"a client may have at most {limit}; try again when some have finished")

    async def add(self, key: ApiKey | None, request: dict[str, Any], record: Record, source: bytes | None) -> None:
        storage = self.storage
        await self.check_backlog(key, len(source or b""))
        # No job is accepted whose result could not be kept.
        await storage.use(lambda store: store.probe_database())
        await storage.use(lambda store: store.files.own.probe())
        await storage.use_jobs(lambda jobs: jobs.add(key, storage.address, request, record, source))

    async def get(self, key: ApiKey | None, name: str) -> Record | None:
        job = await self._by_id(key, name, lambda store, owner: store.job(owner, name))
        return job.record if job else None

    async def read(self, key: ApiKey | None, name: str) -> bytes | None:
        """A completed job's file."""
        return await self._by_id(key, name, lambda store, owner: store.video(owner, name))

    async def page(self, key: ApiKey | None, after: str | None, limit: int, *, newest_first: bool) -> list[Record]:
        address = self.storage.address
        return await self.storage.use_jobs(
            lambda jobs: jobs.page(key, address, after, limit, newest_first=newest_first)
        )

    async def delete(self, key: ApiKey | None, name: str) -> None:
        await self._by_id(key, name, lambda store, owner: store.delete(owner, name))
        self.storage.request_sweep()

    async def _by_id(self, key: ApiKey | None, name: str, action: Callable[["JobStore", str], T]) -> T | None:
        if not re.fullmatch(ID, name):
            return None
        return await self.storage.use_jobs(lambda jobs: action(jobs.store, jobs.owner_for(key, name)))
