"""The stored video jobs, as the request's key may see them."""

import re
import secrets
import time
from typing import Any

from fastapi import HTTPException

from graph.api.access import OWNER
from graph.api.storage import Storage

LIFETIME_S = 24 * 3600  # from a job's end
# For each key. A job holds no connection, so nothing else would bound these.
MAX_UNFINISHED = 1000
MAX_SOURCE_GIB = 4
ID = r"video_[0-9a-f]{48}"
Record = dict[str, Any]  # the job as its routes give it


def new_id() -> str:
    """Ids sort by age, so a page can follow one that has since been deleted."""
    return f"video_{time.time_ns():016x}{secrets.token_hex(16)}"


class VideoStore:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    async def add(self, request: dict[str, Any], record: Record, source: bytes | None) -> None:
        count, size = await self.storage.use(lambda store: store.backlog(OWNER.get()))
        if count >= MAX_UNFINISHED or size + len(source or b"") > MAX_SOURCE_GIB * 2**30:
            limit = f"{MAX_UNFINISHED} unfinished videos, with {MAX_SOURCE_GIB} GiB of sources"
            raise HTTPException(429, f"a client may have at most {limit}; try again when some have finished")
        await self.storage.use(lambda store: store.add(OWNER.get(), request, record, source))

    async def get(self, name: str) -> Record | None:
        job = await self.storage.use(lambda store: store.job(OWNER.get(), name)) if re.fullmatch(ID, name) else None
        return job.record if job else None

    async def read(self, name: str) -> bytes | None:
        """A completed job's file."""
        return await self.storage.use(lambda store: store.video(OWNER.get(), name)) if re.fullmatch(ID, name) else None

    async def page(self, after: str | None, limit: int, *, newest_first: bool) -> list[Record]:
        return await self.storage.use(lambda store: store.page(OWNER.get(), after, limit, newest_first=newest_first))

    async def delete(self, name: str) -> None:
        await self.storage.use(lambda store: store.delete(OWNER.get(), name))
        self.storage.tidy()
