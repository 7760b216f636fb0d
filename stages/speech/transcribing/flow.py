"""Transcribes a recording: several windows are read at once, and their segments leave in order."""

import asyncio
import collections
import contextlib
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, replace

from stages.contract import Stages
from stages.outputs import AUDIO_SECONDS, MILESTONE, Modality, Output
from stages.requests.context import Recording
from stages.requests.transcription import WINDOW_S, Recognizer, WindowRequest
from stages.speech.transcribing.cutting import Cutting, cut
from stages.speech.transcribing.reader import WindowReader
from stages.speech.transcribing.segments import TranscriptSegment
from stages.speech.transcribing.window import Window

SEGMENT = "segment"  # in an output's meta: its `TranscriptSegment`
# The language is detected on the first window with this much speech, or else on the best of the first few.
LANGUAGE_SPEECH_S, LANGUAGE_WINDOWS = 8.0, 8
# The sooner windows come back, the more are sent at once. That fills a GPU's batches, and on a slow device it
# keeps a long recording from queueing minutes of work ahead of other requests.
MIN_IN_FLIGHT, MAX_IN_FLIGHT, QUICK_S, GROWTH = 3, 64, 2.0, 4


@dataclass(frozen=True)
class TranscriptionRequest:
    recording: Recording
    recognizer: Recognizer
    window: WindowRequest  # the settings for every window, with an empty wave
    cutting: Cutting
    with_scores: bool = False


async def transcribe(request: TranscriptionRequest, stages: Stages) -> AsyncIterator[Output]:
    """One output for each segment, and a last one with no text."""
    duration_s, covered_s, started = request.recording.duration_s, 0.0, False
    async with contextlib.aclosing(Scheduler(request, stages).segments()) as segments:
        async for segment in segments:
            end_s = min(max(segment.end_s, covered_s), duration_s)
            meta = {SEGMENT: segment, AUDIO_SECONDS: end_s - covered_s}
            meta |= {MILESTONE: True} if end_s // WINDOW_S > covered_s // WINDOW_S else {}
            text = segment.text if started else segment.text.lstrip()
            yield Output(Modality.TEXT, text, meta=meta, logprobs=segment.logprobs)
            covered_s, started = end_s, True
    yield Output(Modality.TEXT, meta={AUDIO_SECONDS: duration_s - covered_s}, finish_reason="stop")


Results = asyncio.Queue[TranscriptSegment | None]


class Scheduler:
    """Runs one recording's windows."""

    def __init__(self, request: TranscriptionRequest, stages: Stages) -> None:
        self.request, self.stages, self.limit = request, stages, MIN_IN_FLIGHT
        self.running = collections.deque[tuple[asyncio.Task[None], Results]]()
        self.language, self.has_language = request.window.language, asyncio.Event()

    async def segments(self) -> AsyncGenerator[TranscriptSegment, None]:
        windows = cut(self.request.recording.waves(), self.request.cutting)
        try:
            await self._start_first(windows)
            while self.running:
                while len(self.running) < self.limit and (window := await anext(windows, None)):
                    self._start(window)
                task, results = self.running[0]
                while segment := await results.get():
                    yield segment
                await task
                self.running.popleft()
                if not self.running and (window := await anext(windows, None)):
                    self._start(window)
        finally:
            for task, _ in self.running:
                task.cancel()
            await asyncio.gather(*(task for task, _ in self.running), return_exceptions=True)
            await windows.aclose()

    async def _start_first(self, windows: AsyncIterator[Window]) -> None:
        first: list[Window] = []
        while len(first) < LANGUAGE_WINDOWS and (window := await anext(windows, None)):
            first.append(window)
            if self.language or window.speech_s >= LANGUAGE_SPEECH_S:
                break
        best = max(first, key=lambda window: window.speech_s, default=None)
        for window in first:
            self._start(window, detects=window is best)

    def _start(self, window: Window, *, detects: bool = False) -> None:
        results = Results()
        self.running.append((asyncio.create_task(self._read(window, results, detects)), results))

    async def _read(self, window: Window, results: Results, detects: bool) -> None:
        try:
            if not (self.language or detects):
                await self.has_language.wait()
            request, began = self.request, time.monotonic()
            is_awaited = not self.language and request.recording.duration_s > WINDOW_S  # its first delta, by others
            settings = replace(request.window, language=self.language, stream=request.window.stream or is_awaited)
            reader = WindowReader(
                request.recognizer,
                self.stages,
                settings,
                self._set_language,
                with_scores=request.with_scores,
                skips_silence=request.cutting.skips_silence,
            )
            async with contextlib.aclosing(reader.read(window)) as segments:
                async for segment in segments:
                    results.put_nowait(segment)
            spare = QUICK_S / max(time.monotonic() - began, 0.01) - 1
            change = math.ceil(GROWTH * spare) if spare > 0 else -1
            self.limit = min(max(self.limit + change, MIN_IN_FLIGHT), MAX_IN_FLIGHT)
        finally:
            results.put_nowait(None)
            if detects:  # even if it has failed, so that the windows before it end and its error is reached
                self.has_language.set()

    def _set_language(self, language: str) -> None:
        self.language = language
        self.has_language.set()
