"""Groups a call's items into few messages, without delaying any output. Serve's cost is mostly for each message."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from graph.serve.packets import Packet
from stages.messages import Report
from stages.outputs import Event
from stages.streams import closing


class Reply(NamedTuple):
    """One message of a call's stream."""

    items: Packet
    holding: bool = False  # the call has ended, and stays open so that the replica keeps its large values


async def in_batches(source: AsyncGenerator[Any, None]) -> AsyncGenerator[tuple[list[Any], bool], None]:
    """All the items that are ready, and whether they are the last. Reports wait for the next item, or for the end.

    A failure is raised after the items that came before it.
    """
    ready, changed = list[Any](), asyncio.Event()

    async def read() -> None:
        try:
            async with closing(source):
                async for item in source:
                    ready.append(item)
                    if not isinstance(item.item if isinstance(item, Event) else item, Report):
                        changed.set()
        finally:
            changed.set()

    reader, ended = asyncio.create_task(read()), False
    try:
        while not ended:
            await changed.wait()
            changed.clear()
            batch, ended = ready.copy(), reader.done()
            ready.clear()
            yield batch, ended and reader.exception() is None
        reader.result()
    finally:
        reader.cancel()
        await asyncio.gather(reader, return_exceptions=True)
