"""A stage that only counts its steps, and the means to wait for it."""

import asyncio
import threading

from stages.contract import Job, Stage
from stages.errors import BadRequest


class Counter(Stage):
    """A message is a number of steps. Each step waits for a permit; a job of 13 fails."""

    def __init__(self, max_batch=1, permits=10**6):
        self.max_batch, self.permits = max_batch, threading.Semaphore(permits)
        self.batches, self.released = [], []

    def open(self, message):
        if message < 1:
            raise BadRequest("steps", "must be positive")
        return Job(total=message)

    def step(self, jobs):
        self.batches.append([job.total for job in jobs])
        assert self.permits.acquire(timeout=20)
        for job in jobs:
            if job.total == 13:
                raise ArithmeticError
            job.done += 1
            job.outputs += [job.total] * (job.done == job.total)

    def release(self, job):
        self.released.append(job.total)


async def drain(items):
    return [item async for item in items]


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)
