"""The replica's end of `Stages.delegate`: it runs a flow beside the colocated stages that the flow calls."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

from graph.runtime.stage_client import Delegation, NeedsIngress, StageClient
from graph.runtime.stage_table import StageHandle
from stages.messages import CallContext
from stages.outputs import Event
from stages.requests.context import RequestContext
from stages.streams import closing


class ColocatedStages(StageClient):
    """The `Stages` that a delegated flow gets. Its calls stay in this process."""

    def __init__(self, handles: Mapping[str, StageHandle], emit: Callable[[Event], None], call: CallContext) -> None:
        super().__init__(handles, 0, emit)
        self._call = call

    @property
    def context(self) -> RequestContext:
        raise NeedsIngress

    def _call_context(self) -> CallContext:
        return self._call


async def run_delegated(
    delegation: Delegation, handles: Mapping[str, StageHandle], context: CallContext
) -> AsyncGenerator[Any, None]:
    """The flow's outputs, and among them an `Event` for each progress message and report of its stages."""
    items = asyncio.Queue[Any]()

    async def run() -> None:
        stages = ColocatedStages(handles, items.put_nowait, context)
        async with contextlib.aclosing(stages), closing(delegation.flow(delegation.request, stages)) as outputs:
            async for output in outputs:
                items.put_nowait(output)

    task = asyncio.create_task(run())
    task.add_done_callback(items.put_nowait)
    try:
        while (item := await items.get()) is not task:
            yield item
        task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
