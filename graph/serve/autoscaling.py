"""How loaded a replica is, and from that how many replicas its stage needs. Serve applies the delays and bounds."""

import math
import time
from collections.abc import Callable
from typing import Any

from ray.serve.config import AutoscalingContext

from stages.messages import Backlog


class Load:
    """One replica's, as its autoscaler and its routers are told it."""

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
        """`busy` covers the time since it was last asked. What a long step has over that counts the next time."""
        now = self.clock()
        period_s = max(now - self._asked, 1e-3)
        counted_s = min(self._used_s, self._counted_s + period_s)
        busy, self._asked, self._counted_s = min(1.0, (counted_s - self._counted_s) / period_s), now, counted_s
        return {"backlog_s": backlog.unit_s * sum(backlog.work), "calls": calls, "busy": busy}


class BacklogAutoscalingPolicy:
    """Serve's policy for a stage. It ignores Serve's count of running requests, which has the status calls in it."""

    def __init__(self, target_backlog_s: float) -> None:
        self.target_backlog_s = target_backlog_s

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        reported = context.aggregated_metrics or {}
        backlog_s, calls, busy = (sum(reported.get(name, {}).values()) for name in ("backlog_s", "calls", "busy"))
        to_catch_up = min(backlog_s / self.target_backlog_s, calls)  # replicas cannot share one call
        wanted = math.ceil(round(max(to_catch_up, busy), 6))  # with `busy`, those that just keep up are kept
        return max(wanted, int(calls + busy + context.total_queued_requests > 0)), {}
