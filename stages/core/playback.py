"""Schedules the calls whose output is played as it arrives, so that a stream that has begun does not run dry."""

import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

from stages.messages import Playback

URGENT_S = 1.0  # a stream with less audio than this in hand goes ahead of all that have not begun
RESERVE_STEPS, RESERVE_S = 3, 0.02  # how long a stream may need for its next chunk, through all stages
MAX_STARTS_S = 0.025  # for the starts before one step; a burst of arrivals is spread over several
MAX_LOAD = 0.7  # the share of a stage's time that its streams may need, just to keep up with their listeners
DECAY = 0.97  # of the measured times, with each step or start


class Scheduled(Protocol):
    playback: Playback | None  # None if no listener plays the call's output as it arrives
    started: float | None


C = TypeVar("C", bound=Scheduled)


class Ratio:
    """A ratio of two sums in which older terms count for less. It is zero until something is measured."""

    def __init__(self) -> None:
        self._top = self._bottom = 0.0

    def add(self, top: float, bottom: float = 1.0) -> None:
        self._top, self._bottom = DECAY * self._top + top, DECAY * self._bottom + bottom

    @property
    def value(self) -> float:
        return self._top / self._bottom if self._bottom else 0.0


class PlaybackScheduler:
    """Earliest deadline first, with admission control. A stream's deadline is the time at which it would run dry."""

    def __init__(self) -> None:
        self._start_s, self._step_s, self._real_time_factor = Ratio(), Ratio(), Ratio()

    def started(self, seconds: float) -> None:
        self._start_s.add(seconds)

    def stepped(self, seconds: float, audio_s: float) -> None:
        """`audio_s` is the audio that the step gave to each of its jobs, on average."""
        self._step_s.add(seconds)
        self._real_time_factor.add(seconds, audio_s)

    def order(self, calls: Sequence[C], max_batch: int, now: float) -> Sequence[C]:
        """Returns the calls in the order in which they may fill a batch, less the new ones that must wait.

        The calls that have no deadline keep their order. They follow the urgent streams, and precede the others.
        """
        if not any(call.playback for call in calls):
            return calls
        begun = sorted((call for call in calls if _dry_at(call) < math.inf), key=_dry_at)
        streams = sum(call.playback is not None and not _is_new(call) for call in calls)
        start_s, starts = self._start_s.value, 0
        spare_s = _dry_at(begun[0]) - now - RESERVE_STEPS * self._step_s.value - RESERVE_S if begun else math.inf
        others = []
        for call in calls:
            if _is_new(call):
                if (starts + 1) * start_s > spare_s or starts * start_s > MAX_STARTS_S:
                    continue
                if call.playback and streams and self._load(streams + 1, max_batch) > MAX_LOAD:
                    continue
                starts, streams = starts + 1, streams + (call.playback is not None)
            if _dry_at(call) == math.inf:
                others.append(call)
        urgent = sum(_dry_at(call) < now + URGENT_S for call in begun)
        return [*begun[:urgent], *others, *begun[urgent:]]

    def _load(self, streams: int, max_batch: int) -> float:
        return math.ceil(streams / max_batch) * self._real_time_factor.value


def _dry_at(call: Scheduled) -> float:
    return math.inf if call.playback is None or call.playback.dry_at is None else call.playback.dry_at


def _is_new(call: Scheduled) -> bool:
    """A stream's later passages and chunks are calls of their own, but they are not new."""
    return call.started is None and _dry_at(call) == math.inf
