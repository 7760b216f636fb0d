"""Lets the parts of a flow run at the same time."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TypeVar

T = TypeVar("T")


async def merge(*sources: AsyncIterator[T], ahead: int = 1) -> AsyncGenerator[T, None]:
    """The sources' items as they come. Each runs as a task, and waits once `ahead` of its items are unread.

    A source's failure follows its earlier items. It, or closing the stream, ends all the sources.
    """
    items = asyncio.Queue[tuple[T, asyncio.Semaphore] | asyncio.Task[None]]()

    async def pump(source: AsyncIterator[T]) -> None:
        room = asyncio.Semaphore(ahead - 1)
        async with closing(source):
            async for item in source:
                items.put_nowait((item, room))
                await room.acquire()

    tasks = [asyncio.create_task(pump(source)) for source in sources]
    for task in tasks:
        task.add_done_callback(items.put_nowait)
    try:
        for _ in tasks:
            while isinstance(entry := await items.get(), tuple):
                entry[1].release()
                yield entry[0]
            entry.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def started(source: AsyncIterator[T]) -> AsyncIterator[AsyncIterator[T]]:
    """Runs the source from now on, and keeps its items until they are read. The end of the block ends it."""
    items = merge(source, ahead=sys.maxsize)
    first = asyncio.ensure_future(anext(items))

    async def read() -> AsyncIterator[T]:
        with contextlib.suppress(StopAsyncIteration):
            yield await first
        async for item in items:
            yield item

    try:
        yield read()
    finally:
        first.cancel()
        await asyncio.gather(first, return_exceptions=True)
        await items.aclose()


def closing(source: AsyncIterator[T]) -> contextlib.AbstractAsyncContextManager[AsyncIterator[T]]:
    return contextlib.aclosing(source) if isinstance(source, AsyncGenerator) else contextlib.nullcontext(source)
