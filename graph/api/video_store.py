"""Keeps the records of video jobs in memory, and their files in a temporary folder, until they expire."""

import asyncio
import secrets
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

LIFETIME_S = 24 * 3600  # from a job's end
ID = r"video_[0-9a-f]{48}"
Record = dict[str, Any]  # the job as its routes give it


def new_id() -> str:
    """Ids sort by age, so a page can follow one that has since been deleted."""
    return f"video_{time.time_ns():016x}{secrets.token_hex(16)}"


class VideoStore:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="stagegraph-")
        self._records: dict[str, Record] = {}
        self._disk = ThreadPoolExecutor(1)  # so that a file is not removed ahead of its writing

    async def put(self, record: Record, content: bytes | None = None) -> None:
        if content is not None:
            await self._sweep()
            await asyncio.wrap_future(self._disk.submit(self.path(record["id"]).write_bytes, content))
        self._records[record["id"]] = dict(record)

    async def get(self, name: str) -> Record | None:
        record = self._records.get(name)
        return None if record is None or _expired(record) else record

    async def read(self, name: str) -> bytes | None:
        """A completed job's file."""
        if (record := await self.get(name)) is None or record["status"] != "completed":
            return None
        return await asyncio.wrap_future(self._disk.submit(self.path(name).read_bytes))

    async def page(self, after: str | None, limit: int, *, newest_first: bool) -> list[Record]:
        await self._sweep()
        names = sorted(self._records, reverse=newest_first)
        later = [name for name in names if after is None or (name < after if newest_first else name > after)]
        return [self._records[name] for name in later[:limit]]

    async def delete(self, name: str) -> None:
        if self._records.pop(name, None):
            await asyncio.shield(asyncio.wrap_future(self._disk.submit(self.path(name).unlink, missing_ok=True)))

    def path(self, name: str) -> Path:
        return Path(self._folder.name, f"{name}.mp4")

    async def _sweep(self) -> None:
        for name in [name for name, record in self._records.items() if _expired(record)]:
            await self.delete(name)


def _expired(record: Record) -> bool:
    return record["expires_at"] is not None and record["expires_at"] <= time.time()
