"""A flow's calls to its stages. A call is retried if its replica is lost or its batch runs out of memory."""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from graph.runtime.sent_inputs import SentInputs
from graph.runtime.sent_outputs import Diverged, SentOutputs
from graph.runtime.stage_table import StageHandle
from stages.contract import Model
from stages.errors import BatchOOMError, OutOfMemory, RetriesExhaustedError, StageLost, Unavailable
from stages.messages import CallContext, Progress, Report, address
from stages.outputs import Event
from stages.requests.context import Flow, RequestContext

MAX_OOM_RETRIES = 10  # each halves the stage's batches
PAUSE_S = 0.2
log = logging.getLogger("ray.serve")


@dataclass(frozen=True)
class Retries:
    """One model's rules for retrying, which all its requests share."""

    max_retries: int = 0
    opted_out: frozenset[str] = frozenset()  # the stages whose calls are never made twice
    # By stage. Last tries run one at a time, so that a request that kills replicas takes no other's last try with it.
    last_try_locks: dict[str, asyncio.Lock] = field(default_factory=lambda: collections.defaultdict(asyncio.Lock))

    @classmethod
    def of(cls, model: Model, max_retries: int) -> Self:
        return cls(max_retries, frozenset(spec.name for spec in model.stages if not spec.retry))


class StageClient:
    """One sample's `Stages`. Progress and reports bypass the flow, and go straight to the request's stream."""

    def __init__(
        self,
        handles: Mapping[str, StageHandle],
        sample: int,
        emit: Callable[[Event], None],
        retries: Retries | None = None,
        context: RequestContext | None = None,
    ) -> None:
        self.handles, self.sample, self.emit, self.retries = handles, sample, emit, retries or Retries()
        self.context = context
        self._streams: list[AsyncGenerator[Any, None]] = []

    async def stream(self, stage: str, message: Any, inputs: AsyncIterable[Any] | None = None) -> AsyncIterator[Any]:
        """A retry must begin with the outputs that were passed on, and the stream goes on from there.

        Text is first sampled again from its start, which on a batch-invariant engine keeps the seed's result.
        If its tokens differ, the stage is asked to continue from those that were sent.
        """
        self._streams.append(items := self._outputs(stage, message, inputs, SentOutputs()))
        async for item in items:
            yield item
        if items in self._streams:
            self._streams.remove(items)

    async def call(self, stage: str, message: Any, inputs: AsyncIterable[Any] | None = None) -> Any:
        last = collections.deque[Any](maxlen=1)
        async for item in self._outputs(stage, message, inputs, None):
            last.append(item)
        return last[-1]

    def delegate(self, flow: Flow, request: Any, *stages: str) -> AsyncIterator[Any]:
        return flow(request, self)

    async def aclose(self) -> None:
        """Stops every stage that still works for this sample. Oldest first, as a stream may be reading a later one."""
        while self._streams:
            await self._streams.pop(0).aclose()

    def _outputs(
        self, stage: str, message: Any, inputs: AsyncIterable[Any] | None, sent: SentOutputs | None
    ) -> AsyncGenerator[Any, None]:
        if stage in self.retries.opted_out:
            return self._without_retries(stage, message, inputs)
        return self._with_retries(stage, message, inputs, sent)

    async def _without_retries(
        self, stage: str, message: Any, inputs: AsyncIterable[Any] | None
    ) -> AsyncGenerator[Any, None]:
        try:
            async with contextlib.aclosing(self._try(stage, message, inputs)) as outputs:
                async for output in outputs:
                    yield output
        except BatchOOMError:
            raise Unavailable(f"stage {stage} ran out of memory on a batch, and does not retry") from None
        except StageLost:
            raise StageLost(stage) from None

    async def _with_retries(
        self, stage: str, message: Any, inputs: AsyncIterable[Any] | None, sent: SentOutputs | None
    ) -> AsyncGenerator[Any, None]:
        """The outputs of every try, less those that `sent` has seen."""
        losses = ooms = 0
        async with contextlib.nullcontext() if inputs is None else contextlib.aclosing(SentInputs(inputs)) as replayed:
            while True:
                if sent:
                    sent.begin_try()
                # A call that takes input may last for a whole session, so no other is made to wait for it.
                alone = 1 < losses == self.retries.max_retries and inputs is None
                try:
                    async with contextlib.aclosing(self._try(stage, message, replayed, alone=alone)) as outputs:
                        async for output in outputs:
                            for new in sent.unsent(output) if sent else [output]:
                                yield new
                    if sent:
                        sent.end_try()
                    return
                except Diverged:
                    if (message := sent and sent.continuation(message)) is None:
                        raise StageLost(stage) from None
                except BatchOOMError:
                    if (ooms := ooms + 1) > MAX_OOM_RETRIES:
                        raise OutOfMemory from None
                except StageLost:
                    if (losses := losses + 1) > self.retries.max_retries:
                        raise (RetriesExhaustedError(stage, losses) if losses > 1 else StageLost(stage)) from None
                    name = address(self.context.model_name, stage) if self.context else stage
                    log.warning("A replica of stage %s was lost; trying again", name)
                    await asyncio.sleep(PAUSE_S)

    async def _try(
        self, stage: str, message: Any, inputs: AsyncIterable[Any] | None, *, alone: bool = False
    ) -> AsyncGenerator[Any, None]:
        async with (
            self.retries.last_try_locks[stage] if alone else contextlib.nullcontext(),
            contextlib.aclosing(self.handles[stage].submit(message, self._call_context(), inputs)) as items,
        ):
            async for item in items:
                if isinstance(item, Progress | Report):
                    self.emit(Event(self.sample, item, stage, self.context.model_name if self.context else None))
                else:
                    yield item

    def _call_context(self) -> CallContext | None:
        if (request := self.context) is None:
            return None
        deadline = request.deadline and request.deadline - asyncio.get_running_loop().time() + time.time()
        return CallContext(request.id, request.key_name, deadline, request.trace)
