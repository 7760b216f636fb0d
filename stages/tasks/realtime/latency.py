"""Where the time went between the end of a user's turn and the first audio of the answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from stages.outputs import Event
from stages.requests.overlap import covered_s
from stages.speech.sentences import SentenceSplitter
from stages.tasks.realtime.events import Json


@dataclass
class Latency:
    """Its times are those of `time.time()`, by which the stages also report."""

    began_at: float
    recognizer_reports: Sequence[Event] = ()
    first_audio_at: float | None = None
    text_deltas: list[str] = field(default_factory=list)  # up to the first audio

    def summary(
        self, text_reports: Sequence[Event], voice_reports: Sequence[Event], splitter: SentenceSplitter
    ) -> Json:
        """A stage's time includes its queue. The rest of the total was spent in the ingress and between processes."""
        if self.first_audio_at is None:
            return {}
        seconds = self._before_first_audio(self.recognizer_reports)
        # The chat model goes on writing while the voice speaks, so it counts only up to the voice's first text.
        deltas = next((at for at, text in enumerate(self.text_deltas) if splitter.feed(text)), len(self.text_deltas))
        for report in text_reports[-1:]:
            timing = report.item.timing
            seconds[str(report.stage)] = (timing.first_token_ms + sum(timing.gaps_ms[:deltas])) / 1000
        seconds |= self._before_first_audio(voice_reports)
        stages = {stage: round(1000 * each, 1) for stage, each in seconds.items() if each}
        return {"first_audio_ms": round(1000 * (self.first_audio_at - self.began_at), 1), "first_audio_stages": stages}

    def _before_first_audio(self, reports: Sequence[Event]) -> dict[str, float]:
        """For the stages of one model, up to the last call that the first audio can have waited for.

        While two stages work at once, the time counts for the later one, which has what it needs from the other.
        """
        spans, audio_at = dict[str, list[tuple[float, float]]](), self.first_audio_at or 0
        for start, end, stage in sorted(map(_span, reports)):
            if start < audio_at and end > self.began_at:
                spans.setdefault(stage, []).append((max(start, self.began_at), end))
        last_calls: list[tuple[float, float]] = next(reversed(spans.values()), [])
        until = max((end for _, end in last_calls if end <= audio_at), default=audio_at)
        seconds: dict[str, float] = {}
        for stage in reversed(spans):
            together = covered_s((start, min(end, until)) for each in (*seconds, stage) for start, end in spans[each])
            seconds[stage] = together - sum(seconds.values())
        return {stage: seconds[stage] for stage in spans}


def _span(event: Event) -> tuple[float, float, str]:
    report, end = event.item, event.item.ended_at or 0.0
    return end - report.run_s - report.queued_s, end, str(event.stage)
