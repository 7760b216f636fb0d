"""Decides which weights a model's requests run on, and changes them between requests."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Mapping

from graph.driver import Driver
from stages.contract import StageOptions
from stages.errors import Conflict, StageLost, Unavailable
from stages.messages import Weights
from stages.weights.commands import Adopt, Describe, Sleep, Wake
from stages.weights.names import Names, Scaling
from stages.weights.store import Entry, Manifest, Store

DRAIN_S = 600
log = logging.getLogger("ray.serve")


class Keeper:
    """Every message to the denoiser names its version, and a replica that holds another one catches up first.

    So a replica that missed a commit, or took part in one that failed, still cannot give a wrong result.
    """

    def __init__(self, driver: Driver, stage: str, options: StageOptions) -> None:
        self.driver, self.stage, self.options = driver, stage, options
        self.store = Store(options.store or "")
        self.current = self.store.current() if options.store else Manifest()
        self.asleep = False
        self._names: Names | None = None
        self._door, self._idle, self._running = asyncio.Lock(), asyncio.Event(), 0
        self._idle.set()

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[Weights]:
        async with self._door:
            if self.asleep:
                raise Unavailable("the model is asleep; POST /v1/wake wakes it")
            self._running += 1
            self._idle.clear()
        try:
            yield Weights(self.current.version, self.current.name)
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def names(self) -> Names:
        if self._names is None:
            if not (answers := await self.driver.links[self.stage].command(Describe())):
                raise StageLost(self.stage)
            self._names = Names(answers[0])
        return self._names

    async def commit(self, entries: Mapping[str, Entry], scaling: Scaling, *, remove_lora: bool) -> int:
        """Makes the entries part of the next version, and gives its number. If it fails, their files are removed."""
        lora = {name: entry for name, entry in entries.items() if ":" in name}
        unused = {entry.file for entry in entries.values()}
        try:
            async with self._drained():
                old = self.current
                changes = {"lora": lora, "scaling": scaling} if lora or remove_lora else {}
                weights = old.weights | {name: entries[name] for name in entries.keys() - lora.keys()}
                new = self.store.write(
                    old.model_copy(update={"version": old.version + 1, "weights": weights, **changes})
                )
                unused = new.files - old.files
                await self.driver.links[self.stage].command(Adopt(Weights(new.version, new.name)))
                self.store.make_current(new)
                self.current, unused = new, old.files - new.files
        finally:
            asyncio.get_running_loop().run_in_executor(None, self.store.drop, unused)
        log.info("Model %s now has weights version %d", self.driver.name, new.version)
        return new.version

    async def sleep(self) -> None:
        async with self._drained():
            self.asleep = True  # first: if a stage fails to sleep, the others still need waking
            await asyncio.gather(*(self.driver.links[stage].command(Sleep()) for stage in self.driver.stages))

    async def wake(self) -> None:
        async with self._door:
            await asyncio.gather(*(self.driver.links[stage].command(Wake()) for stage in self.driver.stages))
            await self.driver.links[self.stage].command(Adopt(Weights(self.current.version, self.current.name)))
            self.asleep = False

    @contextlib.asynccontextmanager
    async def _drained(self) -> AsyncIterator[None]:
        """New requests wait, and those in flight end."""
        async with self._door:
            try:
                await asyncio.wait_for(self._idle.wait(), DRAIN_S)
            except TimeoutError:
                raise Conflict(f"requests were still running after {DRAIN_S} s, so nothing was changed") from None
            yield
