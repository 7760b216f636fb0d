"""How many replicas a stage needs, from the load that they report. Serve applies the delays and bounds."""

import math
from typing import Any

from ray.serve.config import AutoscalingContext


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
