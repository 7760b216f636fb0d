"""Runs stored video jobs. Every ingress takes them from the store, and keeps a lease on each while it lives."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fastapi import HTTPException

from graph.api.common.errors import explain
from graph.runtime.context import ServerRuntime
from graph.storage import video_store
from graph.storage.video_store import Record
from stages.errors import StageLost, Unavailable
from stages.outputs import Output
from stages.tasks.video import VideoGeneration

MAX_TRIES = 4
LONE_AFTER = 2  # tries. Then a job runs alone, so that one that kills its server takes no other down with it
POLL_S = 1.0  # for what other replicas have added or deleted
REST_S = 0.05  # between turns, however much news there is
log = logging.getLogger("ray.serve")


@dataclass
class Attempt:
    job: Any  # its row, as it was claimed
    record: Record
    task: asyncio.Task[None] = field(init=False)


class VideoJobs:
    def __init__(self, runtime: ServerRuntime) -> None:
        self.runtime, self.storage, self.lease_s = runtime, runtime.storage, runtime.config.job_lease_s
        self.set_request_id: Callable[[str], None] = lambda _: None  # names a job in the log lines of its task
        self._running: dict[str, Attempt] = {}  # by lease
        self._news = asyncio.Event()

    def wake(self) -> None:
        self._news.set()

    async def work(self) -> None:
        """Until it is cancelled. Then it hands its jobs back."""
        try:
            while self.storage.models:
                self._news.clear()
                with contextlib.suppress(Unavailable):
                    await self._renew()
                    await self._claim()
                await asyncio.sleep(REST_S)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(POLL_S, self.lease_s / 4)):
                        await self._news.wait()
        finally:
            if leases := list(self._running):
                for attempt in self._running.values():
                    attempt.task.cancel()
                with contextlib.suppress(Unavailable):
                    await self.storage.use(lambda store: store.release(leases))

    async def _renew(self) -> None:
        if records := {lease: attempt.record for lease, attempt in self._running.items()}:
            for lease in await self.storage.use(lambda store: store.renew(records, self.lease_s)):
                if attempt := self._running.get(lease):
                    attempt.task.cancel()

    async def _claim(self) -> None:
        """One a turn, so that replicas share a burst, and no lease waits long for its renewal."""
        jobs = [attempt.job for attempt in self._running.values()]
        if len(jobs) >= self.runtime.config.max_running_jobs or any(job.tries > LONE_AFTER for job in jobs):
            return
        names = [job.id for job in jobs]
        if job := await self.storage.use_jobs(lambda store: store.claim(self.lease_s, names, LONE_AFTER)):
            attempt = self._running[job.lease] = Attempt(job, job.record | {"status": "queued", "progress": 0})
            attempt.task = asyncio.create_task(self._run(attempt))
            attempt.task.add_done_callback(lambda _: self._running.pop(job.lease))
            attempt.task.add_done_callback(lambda _: self.wake())
            self.wake()

    async def _run(self, attempt: Attempt) -> None:
        job = attempt.job
        self.set_request_id(job.id)
        try:
            if job.tries > MAX_TRIES:
                raise HTTPException(500, f"the server stopped in all {MAX_TRIES} tries of this job, which may be why")
            await self._end(job, *await self._make(attempt))
        except Exception as failure:
            if isinstance(failure, StageLost | Unavailable) and job.tries < MAX_TRIES:
                log.warning("Job %s was cut short by %r, and runs again when its lease ends", job.id, failure)
                return
            error = explain(failure)[1]["error"]
            failed = {"status": "failed", "error": {**error, "code": str(error["code"])}}
            await self._end(job, attempt.record | failed, None)

    async def _make(self, attempt: Attempt) -> tuple[Record, bytes]:
        job, given = attempt.job, dict(attempt.job.request)
        given["model"] = await self.storage.use_jobs(lambda store: store.model_for(job))
        if job.file:
            if (source := await self.storage.use(lambda store: store.result(job.file))) is None:
                raise HTTPException(500, "the job's source is not in results_store, which all replicas must share")
            given[given.pop("source")] = source
        generation: VideoGeneration = await self.runtime.context(id=job.id, admitted=True).resolve("video", given)
        generation.record, generation.is_job, video = dict(attempt.record), True, b""
        async with contextlib.aclosing(generation.events()) as events:
            async for event in events:
                if isinstance(event.item, Output):
                    video = event.item.file
                else:
                    attempt.record = dict(generation.record)
                    self.wake()
        return generation.record | {"file_name": f"{job.id}.mp4"}, video

    async def _end(self, job: Any, record: Record, video: bytes | None) -> None:
        """Waits for a store that is down or full, for as long as the job is not deleted."""
        while True:
            record.update(completed_at=int(time.time()), expires_at=int(time.time()) + video_store.LIFETIME_S)
            with contextlib.suppress(Unavailable):
                await self.storage.use(lambda store: store.finish(job, record, video))
                return self.storage.request_sweep()
            await asyncio.sleep(POLL_S)
