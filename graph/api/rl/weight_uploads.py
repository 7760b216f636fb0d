"""Weight updates on their way in. Until one is committed, it is only files in the store that nothing names."""

import asyncio
import contextlib
import errno
import inspect
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastapi import HTTPException
from safetensors import SafetensorError

from graph.api.common.body_limits import BatchedWriter
from graph.runtime.peers import PeerLostError, Peers
from graph.runtime.weight_versions import WeightVersionManager
from stages.errors import BadRequest, Conflict, NotFound
from stages.weights.names import Names, Scaling, adapter_config, check_pairs
from stages.weights.store import Entry, Manifest

MAX_BUCKET_MB = 4096
MAX_OPEN = 16
LIFETIME_S = 3600
FIND, CALL = "updates.find", "updates.call"
NOT_OPEN = "no such update is open; one lasts an hour"


@dataclass(frozen=True)
class Bucket:
    entries: dict[str, Entry]
    field: str  # of the request that brought it
    adapter_config: str | bytes | None  # what its file says of the LoRA in it, as JSON

    @property
    def files(self) -> list[str]:
        return [entry.file for entry in self.entries.values()]


class Update:
    def __init__(self, versions: WeightVersionManager) -> None:
        self.versions, self.store, self.open = versions, versions.store, True
        self.buckets: dict[int, Bucket] = {}
        self._committing = False

    async def add(self, index: int, path: Path, field: str) -> int:
        """A bucket that is sent again takes the place of the first."""
        if not (names := await self.versions.names()).shapes:
            raise BadRequest("model", "takes no weight updates, which need an unquantised denoiser from a folder")
        with reporting_full_disk():
            bucket = await asyncio.to_thread(self._import_file, path, names, field)
        if not self.open or self._committing:
            self.versions.drop(bucket.files)
            raise Conflict("the update was committed or dropped while this bucket was arriving")
        if index in self.buckets:
            self.versions.drop(self.buckets[index].files)
        self.buckets[index] = bucket
        return len(bucket.entries)

    async def commit(self, count: int, scaling: Scaling | None, *, remove_lora: bool, base_id: str | None) -> Manifest:
        """An update whose commit is refused or fails stays open, so that it can be completed or committed again."""
        if not self.open or self._committing:
            raise Conflict("the update has ended, or is being committed")
        if len(self.buckets) != count or max(self.buckets, default=-1) != count - 1:
            raise BadRequest("buckets", f"0 to {count - 1} must have arrived, and these have: {sorted(self.buckets)}")
        entries: dict[str, Entry] = {}
        for bucket in self.buckets.values():
            for name in sorted(entries.keys() & bucket.entries.keys()):
                raise BadRequest(name, "is given twice")
            entries |= bucket.entries
        if not entries and not remove_lora:
            raise BadRequest("body", "the update has no tensors")
        check_pairs({name: entry.shape for name, entry in entries.items()})
        scaling = scaling or self._stored_scaling()
        self._committing = True
        try:
            with reporting_full_disk():
                manifest = await self.versions.commit(entries, scaling, remove_lora=remove_lora, base_id=base_id)
            self.open, self.buckets = False, {}
            return manifest
        finally:
            self._committing = False
            if not self.open:
                self.discard()

    def discard(self) -> None:
        """A commit that has begun goes on, and the files are removed only if it fails."""
        self.open = False
        while self.buckets and not self._committing:
            self.versions.drop(self.buckets.popitem()[1].files)

    @contextlib.contextmanager
    def discarding(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.discard()

    def _import_file(self, path: Path, names: Names, field: str) -> Bucket:
        self.versions.retention.make_room(path.stat().st_size)
        entries = self.store.take_in(path, names, field)
        try:
            return Bucket(entries, field, adapter_config(path) if any(":" in name for name in entries) else None)
        except (OSError, SafetensorError) as error:
            self.store.drop(entry.file for entry in entries.values())
            raise BadRequest(field, f"cannot read the adapter config of a LoRA: {error}") from None

    def _stored_scaling(self) -> Scaling:
        """What the files with a LoRA say of it. One that is split over several may say so in only one."""
        found = set()
        for bucket in self.buckets.values():
            try:
                found |= {Scaling.from_json(bucket.adapter_config)} if bucket.adapter_config else set()
            except (ValueError, RecursionError) as error:
                raise BadRequest(bucket.field, f"cannot use the adapter config of a LoRA: {error}") from None
        if len(found) > 1:
            raise BadRequest("lora_alpha", "is needed, since the adapter configs of this update's files disagree")
        return found.pop() if found else Scaling()


@dataclass(frozen=True)
class OpenUpdate:
    """An update as any ingress sees it. Its buckets go to the store, which they share, and the rest to its `owner`."""

    name: str
    versions: WeightVersionManager
    owner: str

    async def receive(self, index: int, body: AsyncIterator[bytes]) -> int:
        with reporting_full_disk():
            path = self.versions.store.new_path()
        try:
            await asyncio.to_thread(self.versions.retention.make_room, MAX_BUCKET_MB * 2**20)
            with reporting_full_disk(), path.open("xb") as file:
                async with BatchedWriter(file) as writer:
                    async for chunk in body:
                        if writer.size + len(chunk) > MAX_BUCKET_MB * 2**20:
                            raise BadRequest("body", f"a bucket may have at most {MAX_BUCKET_MB} MiB")
                        await writer.write(chunk)
            return int(await asyncio.shield(self._call("add", index, path, "body")))
        finally:
            self.versions.drop([path.name])

    async def commit(self, count: int, scaling: Scaling | None, *, remove_lora: bool, base_id: str | None) -> Manifest:
        manifest: Manifest = await self._call("commit", count, scaling, remove_lora=remove_lora, base_id=base_id)
        return manifest

    async def discard(self) -> None:
        await self._call("discard")

    async def _call(self, method: str, *arguments: Any, **options: Any) -> Any:
        peers = self.versions.peers
        if self.owner == peers.name:
            return await peers.handlers[CALL](self.name, method, arguments, options)
        try:
            return await peers.call(self.owner, CALL, self.name, method, arguments, options)
        except PeerLostError:
            raise NotFound(NOT_OPEN) from None


class Updates:
    """Those that were begun on this ingress, and the way to those of the others."""

    def __init__(self, peers: Peers, version_managers: Mapping[str, WeightVersionManager]) -> None:
        self.peers, self.version_managers = peers, version_managers
        self._own: dict[str, Update] = {}
        peers.handlers |= {FIND: self._model_of, CALL: self._call}

    def begin(self, versions: WeightVersionManager) -> str:
        self._own = {name: update for name, update in self._own.items() if update.open}
        if len(self._own) >= MAX_OPEN:
            raise Conflict(f"{MAX_OPEN} updates are open; commit or delete one, or wait an hour for it to expire")
        self._own[name := secrets.token_urlsafe(12)] = update = Update(versions)
        asyncio.get_running_loop().call_later(LIFETIME_S, update.discard)
        return name

    async def find(self, name: str) -> OpenUpdate:
        own = await self._model_of(name)
        for owner, model in ({self.peers.name: own} if own else await self.peers.call_others(FIND, name)).items():
            if model in self.version_managers:
                return OpenUpdate(name, self.version_managers[model], owner)
        raise NotFound(NOT_OPEN)

    async def _model_of(self, name: str) -> str | None:
        if (update := self._own.get(name)) and update.open and update.versions in self.version_managers.values():
            return update.versions.driver.name
        return None

    async def _call(self, name: str, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if name not in self._own:
            raise NotFound(NOT_OPEN)
        result = getattr(self._own[name], method)(*arguments, **options)
        return await result if inspect.isawaitable(result) else result


@contextlib.contextmanager
def reporting_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise HTTPException(507, "weights_store is full, so nothing was changed") from None
        raise
