"""Cuts a recording into windows that a recogniser can read, at pauses, and leaves out what has no speech."""

import asyncio
import collections
import os
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from stages.requests.speech import Wave
from stages.requests.transcription import WINDOW_S
from stages.speech.transcribing.window import FRAME_S, Window, frames, runs
from stages.speech.vad import FRAME, VoiceDetector
from stages.streams import closing

MAX_FRAMES = int(WINDOW_S / FRAME_S)
LATEST_CUT_S = 28.5  # Whisper leaves a sentence unread if it ends later than this, which costs a second pass
MIN_SPEECH_S = 0.09  # less than this between two long pauses is a click
BLOCK = 512 * FRAME  # samples for each call to the detector
LEAD_IN = 32 * FRAME  # of the block before, in place of the detector's state, so that blocks can run in parallel
THREADS = min(os.cpu_count() or 1, 8)
DETECTORS = ThreadPoolExecutor(THREADS, "vad")
QUIET_PEAK, USUAL_PEAK, MAX_GAIN = 0.1, 0.5, 300
LEVEL_FRAMES, CLICK_FRAMES = 17, 2  # the detector's gain follows the peak of half a second, less its loudest frames


@dataclass(frozen=True)
class Cutting:
    threshold: float = 0.35  # under Silero's usual 0.5, since speech that it misses would be lost
    padding_s: float = 0.4  # kept before and after speech
    pause_s: float = 2.5  # always ends a window; recognisers skip or invent words after a longer silence
    skips_silence: bool = True


async def cut(waves: AsyncIterator[Wave], cutting: Cutting) -> AsyncGenerator[Window, None]:
    """Windows in order, which never overlap. All speech is in one of them."""
    held: Window | None = None
    async with closing(_detected(waves, cutting.threshold)) as blocks:
        async for block in blocks:
            held = block if held is None else held + block
            while held.duration_s > WINDOW_S:
                window, held = _first_window(held, cutting)
                if window:
                    yield window
    while held:
        window, held = _first_window(held, cutting)
        if window:
            yield window


def at_usual_level(wave: Wave) -> Wave:
    """Models miss very quiet speech, and a file of floats may go far beyond full scale."""
    peak = float(max(wave.max(initial=0), -wave.min(initial=0)))
    return wave if not peak or QUIET_PEAK <= peak <= 1 else wave * np.float32(min(USUAL_PEAK / peak, MAX_GAIN))


def _first_window(held: Window, cutting: Cutting) -> tuple[Window | None, Window]:
    """The window at the start, or None if that is silent, and the rest. It has a full window, or else the end."""
    padding, stop, is_end = frames(cutting.padding_s), len(held), held.duration_s <= WINDOW_S
    if cutting.skips_silence:
        if not len(spoken := runs(held.speech)):
            return None, held[stop if is_end else stop - padding :]
        if spoken[0, 0] > padding:
            return None, held[int(spoken[0, 0]) - padding :]
        pauses = np.append(spoken[1:, 0], stop + MAX_FRAMES * is_end) - spoken[:, 1]
        if len(long := np.flatnonzero(pauses >= max(frames(cutting.pause_s), 1))):
            stop = min(stop, int(spoken[long[0], 1] + min(padding, pauses[long[0]] // 2)))
    if stop > MAX_FRAMES and not is_end:
        stop = held.best_cut(MAX_FRAMES // 2, frames(LATEST_CUT_S))
    window = held[:stop]
    return None if cutting.skips_silence and window.speech_s < MIN_SPEECH_S else window, held[stop:]


async def _detected(waves: AsyncIterator[Wave], threshold: float) -> AsyncGenerator[Window, None]:
    loop, running = asyncio.get_running_loop(), collections.deque[asyncio.Future[Window]]()
    first, lead_in = 0, np.empty(0, np.float32)
    try:
        async with closing(_blocks(waves)) as blocks:
            async for block in blocks:
                running.append(loop.run_in_executor(DETECTORS, _detect, first, lead_in, block, threshold))
                first, lead_in = first + BLOCK // FRAME, block[-LEAD_IN:]
                while running and (running[0].done() or len(running) >= THREADS):
                    yield await running.popleft()
        while running:
            yield await running.popleft()
    finally:
        for future in running:
            future.cancel()


def _detect(first: int, lead_in: Wave, block: Wave, threshold: float) -> Window:
    wave = np.concatenate([lead_in, block, np.zeros(-len(block) % FRAME, np.float32)])
    return Window(first, block, VoiceDetector().feed(_levelled(wave))[len(lead_in) // FRAME :], threshold)


def _levelled(wave: Wave) -> Wave:
    """Whole frames, each with a gain of its own, so that a near speaker or a click does not hide a far speaker."""
    framed = wave.reshape(-1, FRAME)
    peaks = np.pad(np.abs(framed).max(1), LEVEL_FRAMES // 2)
    levels = np.sort(np.lib.stride_tricks.sliding_window_view(peaks, LEVEL_FRAMES))[:, -1 - CLICK_FRAMES]
    levels = np.maximum(levels, QUIET_PEAK / MAX_GAIN)
    levelled = framed * (levels.clip(QUIET_PEAK, 1) / levels)[:, None]
    return levelled.clip(-1, 1, out=levelled).ravel()


async def _blocks(waves: AsyncIterator[Wave]) -> AsyncGenerator[Wave, None]:
    held = np.empty(0, np.float32)
    async with closing(waves):
        async for wave in waves:
            held = np.concatenate([held, wave]) if len(held) else wave
            while len(held) >= BLOCK:
                yield held[:BLOCK]
                held = held[BLOCK:]
    if len(held):
        yield held
