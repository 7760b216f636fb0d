"""The inputs of one call to a stage, kept so that a retry can send them again."""

import asyncio
import itertools
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from stages.streams import closing


class SentInputs:
    """Each iteration starts at the first input. The source is read in a task, so a lost try does not interrupt it."""

    def __init__(self, source: AsyncIterable[Any]) -> None:
        self._items: list[Any] = []
        self._changed = asyncio.Event()
        self._reader = asyncio.create_task(self._read(aiter(source)))
        self._reader.add_done_callback(lambda _: self._changed.set())

    async def __aiter__(self) -> AsyncIterator[Any]:
        for position in itertools.count():
            while position == len(self._items):
                if self._reader.done():
                    self._reader.result()  # raises what the source raised
                    return
                self._changed.clear()
                await self._changed.wait()
            yield self._items[position]

    async def aclose(self) -> None:
        self._reader.cancel()
        await asyncio.gather(self._reader, return_exceptions=True)

    async def _read(self, source: AsyncIterator[Any]) -> None:
        async with closing(source):
            async for item in source:
                self._items.append(item)
                self._changed.set()
