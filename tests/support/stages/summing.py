"""A stage that takes input while it runs. It imports no torch."""

import asyncio
import os
from dataclasses import dataclass

from stages.contract import Job, Stage, StageSpec

SPEC = StageSpec("sum", "tests.support.stages.summing:SummingStage", 1)


@dataclass(kw_only=True, eq=False)
class SumJob(Job):
    sum: int


class SummingStage(Stage):
    """Adds each input to the message, and outputs the sum so far. The input "who" outputs its pid and call context."""

    max_batch = 2

    def __init__(self, options=None):
        self.batches = []

    def open(self, message):
        return SumJob(sum=message, needs_input=True)

    def step(self, jobs):
        self.batches.append(len(jobs))
        for job in jobs:
            item = job.input_queue.popleft() if job.input_queue else "stop"
            if item == "stop":
                job.done = job.total
            elif item == "who":
                job.outputs.append((os.getpid(), job.call_context))
            else:
                try:
                    job.sum += item
                    job.outputs.append(job.sum)
                except Exception as error:
                    job.fail(error)


class Dialogue:
    """One call, whose next input is sent only when the last has been answered."""

    def __init__(self, client, start=0, stage="sum"):
        self.queue = asyncio.Queue()
        self.outputs = client.stream(stage, start, inputs=self._inputs())

    async def _inputs(self):
        while (item := await self.queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            yield item

    async def ask(self, item):
        """None ends the input. The answer is None if the call has ended."""
        self.queue.put_nowait(item)
        async with asyncio.timeout(120):
            return await anext(self.outputs, None)
