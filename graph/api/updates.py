"""Weight updates on their way in. Until one is committed, it is only files in the store that nothing names."""

import asyncio
import contextlib
import errno
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path

from fastapi import HTTPException

from graph.keeper import Keeper
from stages.errors import BadRequest, Conflict
from stages.weights.names import Scaling, check_pairs
from stages.weights.store import Entry

MAX_BUCKET_MB = 4096
MAX_OPEN = 16
LIFETIME_S = 3600


class Update:
    def __init__(self, keeper: Keeper) -> None:
        self.keeper, self.store, self.open = keeper, keeper.store, True
        self.buckets: dict[int, dict[str, Entry]] = {}

    async def receive(self, index: int, body: AsyncIterator[bytes]) -> int:
        with _needing_room():
            path = self.store.new_path()
        try:
            with _needing_room(), path.open("xb") as file:
                async for chunk in body:
                    if file.tell() + len(chunk) > MAX_BUCKET_MB * 2**20:
                        raise BadRequest("body", f"a bucket may have at most {MAX_BUCKET_MB} MiB")
                    await asyncio.to_thread(file.write, chunk)
            return await asyncio.shield(self.add(index, path, "body"))
        finally:
            path.unlink(missing_ok=True)

    async def add(self, index: int, path: Path, field: str) -> int:
        """A bucket that is sent again takes the place of the first."""
        with _needing_room():
            entries = await asyncio.to_thread(self.store.take_in, path, await self.keeper.names(), field)
        if not self.open:
            self._drop(entries)
            raise Conflict("the update ended while this bucket was arriving")
        self._drop(self.buckets.get(index, {}))
        self.buckets[index] = entries
        return len(entries)

    def stored_scaling(self, files: Sequence[Path]) -> Scaling:
        """What the first file with a LoRA says of it."""
        for index, file in enumerate(files):
            if any(":" in name for name in self.buckets[index]):
                try:
                    return Scaling.stored_with(file)
                except (OSError, ValueError) as error:
                    raise BadRequest("files", f"cannot use the LoRA settings of {file.name}: {error}") from None
        return Scaling()

    async def commit(self, count: int, scaling: Scaling, *, remove_lora: bool) -> int:
        """An update that is refused stays open, so that what is missing can still be sent."""
        if not self.open:
            raise Conflict("the update has ended")
        if len(self.buckets) != count or max(self.buckets, default=-1) != count - 1:
            raise BadRequest("buckets", f"0 to {count - 1} must have arrived, and these have: {sorted(self.buckets)}")
        entries: dict[str, Entry] = {}
        for bucket in self.buckets.values():
            for name in sorted(entries.keys() & bucket.keys()):
                raise BadRequest(name, "is given twice")
            entries |= bucket
        if not entries and not remove_lora:
            raise BadRequest("body", "the update has no tensors")
        check_pairs({name: entry.shape for name, entry in entries.items()})
        self.open, self.buckets = False, {}
        with _needing_room():
            return await self.keeper.commit(entries, scaling, remove_lora=remove_lora)

    def discard(self) -> None:
        self.open = False
        while self.buckets:
            self._drop(self.buckets.popitem()[1])

    @contextlib.contextmanager
    def discarding(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.discard()

    def _drop(self, entries: dict[str, Entry]) -> None:
        asyncio.get_running_loop().run_in_executor(None, self.store.drop, [entry.file for entry in entries.values()])


class Updates:
    def __init__(self) -> None:
        self._all: dict[str, Update] = {}

    def begin(self, keeper: Keeper) -> str:
        self._all = {name: update for name, update in self._all.items() if update.open}
        if len(self._all) >= MAX_OPEN:
            raise Conflict(f"{MAX_OPEN} updates are open; commit or delete one, or wait an hour for it to expire")
        self._all[name := secrets.token_urlsafe(12)] = update = Update(keeper)
        asyncio.get_running_loop().call_later(LIFETIME_S, update.discard)
        return name

    def get(self, name: str) -> Update:
        if name not in self._all or not self._all[name].open:
            raise HTTPException(404, "no such update is open; one lasts an hour")
        return self._all[name]


@contextlib.contextmanager
def _needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise HTTPException(507, "weights_store is full, so nothing was changed") from None
        raise
