"""The table from a stage's address, `model/stage`, to the handle that calls it."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from prometheus_client import Metric

from graph.runtime.references import References
from stages.messages import CallContext, Command, ReplicaState, address


class StageHandle(Protocol):
    """Calls one stage, whether it is a Serve deployment or runs in this process."""

    colocated: frozenset[str]  # the stages that share its replicas, itself included; empty if there are no others

    def submit(
        self,
        message: Any,
        context: CallContext | None = None,
        inputs: AsyncIterable[Any] | None = None,
        references: References | None = None,
    ) -> AsyncGenerator[Any, None]:
        """As `StepLoop.submit`, on one of the stage's replicas. Given `references`, it may leave large arrays there."""

    async def command(self, command: Command) -> list[Any]:
        """The answer of each replica that lived to give one."""

    async def replicas(self) -> list[ReplicaState]:
        """Those that can serve now."""

    async def metrics(self) -> list[tuple[str, list[Metric]]]:
        """Each replica's id, with its metrics."""

    async def can_wake(self) -> bool:
        """For a stage that may scale to zero, and has shown no replica: whether a call would get one."""


@dataclass(frozen=True, eq=False)
class ModelStages(Mapping[str, StageHandle]):
    """One model's handles, by stage name. Each lookup reads the table, so a handle can be replaced while serving."""

    table: Mapping[str, StageHandle]  # by address
    model: str

    def __getitem__(self, stage: str) -> StageHandle:
        return self.table[address(self.model, stage)]

    def __iter__(self) -> Iterator[str]:
        parts = (key.rpartition("/") for key in self.table)  # a model's name may have slashes, and a stage's has none
        return (stage for model, _, stage in parts if model == self.model)

    def __len__(self) -> int:
        return sum(1 for _ in self)
