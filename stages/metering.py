"""Times the tokens of one call to a stage. Each segment of a streamed input is a call of its own."""

import itertools
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    first_token_ms: float = 0.0  # from the call's arrival
    gaps_ms: tuple[float, ...] = ()  # inter-token latency: one for each step after the first, however many it made
    per_token_ms: float = 0.0


class Meter:
    def __init__(self, arrived: float) -> None:
        self.arrived, self.tokens = arrived, 0
        self.times: list[float] = []

    def note(self, tokens: int, now: float) -> None:
        """`tokens` counts all so far."""
        if tokens > self.tokens:
            self.tokens = tokens
            self.times.append(now)

    def timing(self, engine_token_s: float = 0.0) -> Timing:
        """An engine that decodes in bursts knows its time per token better, so its figure wins if it has one."""
        if not self.times:
            return Timing()
        gaps = tuple(1000 * (after - before) for before, after in itertools.pairwise(self.times))
        per_token = 1000 * engine_token_s if engine_token_s > 0 else sum(gaps) / max(1, self.tokens - 1)
        return Timing(1000 * (self.times[0] - self.arrived), gaps, per_token)
