"""How loaded one replica of a stage is, as its routers and its autoscaler are told it."""

import time
from collections.abc import Callable

from stages.messages import Backlog


class Load:
    def __init__(self, max_batch: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.max_batch, self.clock = max_batch, clock
        self._used_s, self._batch, self._call_s = 0.0, 1, 0.0
        self._asked, self._counted_s = clock(), 0.0

    def stepped(self, batch: int, seconds: float) -> None:
        """A stage that batches is always stepping, so what counts is how full its steps are."""
        self._batch, self._used_s = batch, self._used_s + seconds * batch / self.max_batch

    def finished(self, run_s: float) -> None:
        self._call_s += (run_s / self._batch - self._call_s) * (0.2 if self._call_s else 1)

    def for_routing(self, backlog: Backlog, calls: int) -> dict[str, float]:
        return {"backlog_s": backlog.unit_s * sum(backlog.work), "calls": calls, "call_s": self._call_s}

    def for_scaling(self, backlog: Backlog, calls: int) -> dict[str, float]:
        """`busy` covers the time since it was last asked. A longer step's excess is counted the next time."""
        now = self.clock()
        period_s = max(now - self._asked, 1e-3)
        counted_s = min(self._used_s, self._counted_s + period_s)
        busy, self._asked, self._counted_s = min(1.0, (counted_s - self._counted_s) / period_s), now, counted_s
        return {"backlog_s": backlog.unit_s * sum(backlog.work), "calls": calls, "busy": busy}
