"""Runs video jobs apart from the requests that began them, and keeps their records up to date."""

import asyncio
import contextlib
import contextvars
import time

from fastapi import HTTPException

from graph.api import video_store
from graph.api.errors import explain
from graph.api.video_order import VideoOrder
from graph.api.video_store import Record, VideoStore

# A job holds no connection, so nothing else would bound these.
MAX_UNFINISHED = 1000
MAX_SOURCE_GIB = 4


class VideoJobs:
    def __init__(self, store: VideoStore) -> None:
        self.store = store
        self._running: dict[str, tuple[asyncio.Task[None], int]] = {}  # each with the bytes of its source

    async def start(self, order: VideoOrder) -> Record:
        request, record = order.request, dict(order.record)
        pixels = request.source.frames if request.source else request.first_frame
        held = 0 if pixels is None else pixels.nbytes
        total = held + sum(size for _, size in self._running.values())
        if len(self._running) >= MAX_UNFINISHED or total > MAX_SOURCE_GIB * 2**30:
            limit = f"{MAX_UNFINISHED} unfinished videos, with {MAX_SOURCE_GIB} GiB of decoded sources"
            raise HTTPException(429, f"the server holds at most {limit}; try again when some have finished")
        await self.store.put(record)
        # In the request's context, Serve would cancel the job's calls to its stages along with the request.
        task = asyncio.create_task(self._run(order), context=contextvars.Context())
        self._running[record["id"]] = task, held
        task.add_done_callback(lambda _: self._running.pop(record["id"]))
        return record

    async def delete(self, name: str) -> None:
        if name in self._running:
            self._running[name][0].cancel()
        await self.store.delete(name)

    async def _run(self, order: VideoOrder) -> None:
        try:
            async with contextlib.aclosing(order.run()) as news:
                async for _ in news:
                    await self.store.put(order.record)
            await self.store.put(_ended(order.record), order.video.data)
        except Exception as failure:
            error = explain(failure)[1]["error"]
            failed = {"status": "failed", "file_name": None, "error": {**error, "code": str(error["code"])}}
            await self.store.put(_ended(order.record) | failed)


def _ended(record: Record) -> Record:
    now = int(time.time())
    return {**record, "completed_at": now, "expires_at": now + video_store.LIFETIME_S}
