"""Cutting at pauses, and the guards around a recogniser, with a scripted one that misreads in known ways.

Here a recording is a row of words. Each is a constant level that names it, and the voice detector hears any level.
"""

import asyncio
import itertools

import numpy as np
import pytest

from stages.outputs import AUDIO_SECONDS
from stages.requests.speech import Samples
from stages.requests.transcription import Recognizer, Segment, WindowDelta, WindowEnd, WindowRequest
from stages.speech.transcribing import cutting, flow
from stages.speech.transcribing.cutting import Cutting
from stages.speech.transcribing.window import runs
from stages.speech.vad import FRAME, RATE
from stages.tasks.transcription import SampleRecording

WORD_S = 0.5


@pytest.fixture(autouse=True)
def detector(monkeypatch):
    monkeypatch.setattr(cutting.VoiceDetector, "feed", lambda _, wave: wave.reshape(-1, FRAME).any(1).astype("f"))


def recording(pauses, names=None):
    """A word after each pause, and the time at which each begins."""
    pieces, starts = [], np.cumsum(pauses) + WORD_S * np.arange(len(pauses))
    for pause, name in zip(pauses, names or itertools.count(), strict=False):
        pieces += [np.zeros(round(pause * RATE)), np.full(round(WORD_S * RATE), 0.2 + name / 4096)]
    return np.concatenate(pieces, dtype=np.float32), starts


def words_in(wave):
    """A word that a cut has split appears in both windows."""
    return [
        Segment(f" w{round((wave[start] - 0.2) * 4096)}", start / RATE, stop / RATE, (1,))
        for start, stop in runs(wave != 0)
    ]


def faithful(words, window):
    return words, WindowEnd(-0.1, 0)


def transcribe(wave, misread=faithful, cut=Cutting(), **settings):  # noqa: B008
    """The outputs, and the windows that the recogniser was given."""
    windows = []

    async def read(window, stages):
        windows.append(window)
        segments, end = misread(words_in(window.wave), window)
        language = window.language or ("de" if len(segments) > 5 else "nn")
        await asyncio.sleep(0.001 * (len(windows) % 3))
        for segment in segments:
            yield WindowDelta(language, segment.text, segment.tokens, segments=(segment,) * window.segment_times)
        yield WindowDelta(language, end=end)

    async def run():
        recognizer, window = Recognizer(read, None, {}, True, False), WindowRequest(np.empty(0), **settings)
        request = flow.TranscriptionRequest(SampleRecording(Samples(wave, RATE)), recognizer, window, cut)
        return [output async for output in flow.transcribe(request, None)]

    return asyncio.run(run()), windows


def text_of(outputs):
    return "".join(output.text for output in outputs)


def counting(count):
    return " ".join(f"w{name}" for name in range(count))


@pytest.mark.parametrize("seed", range(3))
def test_every_word_is_read_once_at_its_time_and_no_silence_is(seed):
    pauses = np.random.default_rng(seed).choice([0.1, 0.3, 1, 2.6, 45], 500, p=[0.7, 0.2, 0.07, 0.02, 0.01])
    wave, starts = recording(pauses)
    outputs, windows = transcribe(wave)
    assert text_of(outputs) == counting(500)
    np.testing.assert_allclose([output.meta["segment"].start_s for output in outputs[:-1]], starts, atol=0.002)
    assert sum(output.meta[AUDIO_SECONDS] for output in outputs) == pytest.approx(len(wave) / RATE)
    assert max(len(window.wave) for window in windows) <= 30 * RATE
    assert max(np.diff(runs(window.wave == 0)).max() for window in windows) < 2.6 * RATE
    assert len(windows) <= (pauses > 2.5).sum() + (WORD_S + pauses[pauses < 2.5]).sum() / 15


def test_speech_with_no_pause_is_cut_where_it_is_quietest_and_none_is_lost():
    wave = np.full(70 * RATE + 7, 0.5, np.float32)
    wave[21 * RATE : 21 * RATE + 3 * FRAME] = 0.2
    _, windows = transcribe(wave, language="en")
    assert len(windows[0].wave) / RATE == pytest.approx(21.05, abs=0.05)
    np.testing.assert_array_equal(np.concatenate([window.wave for window in windows]), wave)


def test_a_cut_leaves_the_margin_without_which_whisper_needs_a_second_pass():
    def cautious(words, window):
        """Whisper takes speech in a window's last second for a sentence that goes on, and leaves it unread."""
        if words[-1].end_s < 28.6:
            return faithful(words, window)
        return words[:-5], WindowEnd(-0.1, 0, resume_s=words[-6].end_s)

    outputs, windows = transcribe(wave := recording([0.1] * 390)[0], cautious)
    assert text_of(outputs) == counting(390)
    assert (len(windows), sum(len(window.wave) for window in windows)) == (9, len(wave))


def test_thirty_seconds_are_one_window():
    assert [len(window.wave) for window in transcribe(np.full(30 * RATE, 0.5, np.float32))[1]] == [30 * RATE]


def test_silence_is_read_only_if_the_request_asks():
    assert transcribe(silence := np.zeros(100 * RATE, np.float32))[1] == []
    assert sum(len(each.wave) for each in transcribe(silence, cut=Cutting(skips_silence=False))[1]) == len(silence)


def test_the_language_comes_from_a_window_with_enough_speech():
    outputs, windows = transcribe(recording([0.1, 5, *[0.1] * 30, 5, 5])[0])
    assert [window.language for window in windows] == [None, "de", "de", "de"]
    assert text_of(outputs) == counting(34)


def looping(words, window):
    """Falls into a loop at w20, unless the window is short."""
    at = next((index for index, word in enumerate(words) if word.text == " w20"), None)
    if at is None or len(window.wave) < 8 * RATE:
        return faithful(words, window)
    loop = Segment(" again and" * 100, words[at].start_s, len(window.wave) / RATE, (1, 2) * 200)
    return [*words[:at], loop], WindowEnd(-0.1, 0, truncated=True)


MISREADINGS = {
    "loops": looping,
    "skips": lambda words, _: ([*words[:5], *words[15:]] if len(words) > 20 else words, WindowEnd(-0.1, 0)),
    "ends early": lambda words, _: (words[:20], WindowEnd(-0.1, 0)),
    "says nothing": lambda words, _: (words * (len(words) < 30), WindowEnd(-0.1, 0)),
    "runs out of tokens": lambda words, _: (words[:43], WindowEnd(-0.1, 0, truncated=len(words) > 43)),
    "always resumes": lambda words, window: (
        (words[:1], WindowEnd(-0.1, 0, words[0].end_s)) if window.segment_times else faithful(words, window)
    ),
    "speaks past the end": lambda words, _: ([*words, Segment(" Thanks!", 29, 30, (1,))], WindowEnd(-0.1, 0)),
}


@pytest.mark.parametrize("name", MISREADINGS)
def test_what_a_recogniser_misreads_is_read_again(name):
    outputs, windows = transcribe(recording([0.1] * 45)[0], MISREADINGS[name])
    assert text_of(outputs) == counting(45)
    assert {window.temperature for window in windows} == {0}


def test_a_segment_that_repeats_is_read_again_and_true_repetition_stays():
    def stuck(words, window):
        return faithful([Segment(words[min(at, 9)].text, w.start_s, w.end_s, (1,)) for at, w in enumerate(words)], 0)

    assert text_of(transcribe(recording([0.1] * 19)[0], stuck)[0]) == counting(19)
    assert text_of(transcribe(recording([0.1] * 45, [7] * 45)[0])[0]).split() == ["w7"] * 45


def test_a_loop_that_no_shorter_window_escapes_is_cut_off():
    def always(words, window):
        return [Segment(" Oh, no" + ", no" * 99, 0, len(window.wave) / RATE, (1,) * 400)], WindowEnd(0, 0, None, True)

    outputs, windows = transcribe(recording([0.1] * 4)[0], always)
    assert (text_of(outputs), len(windows)) == ("Oh, no,", 2)
    assert len(transcribe(recording([0.1] * 45)[0], always)[1]) < 25


def test_a_noise_that_the_recogniser_doubts_gives_no_words():
    assert text_of(transcribe(recording([1])[0], lambda words, _: (words, WindowEnd(-1.5, 0.9)))[0]) == ""


def test_a_failure_in_one_window_ends_the_request():
    def failing(words, window):
        if len(words) > 5:
            raise RuntimeError("lost")
        return faithful(words, window)

    with pytest.raises(RuntimeError, match="lost"):
        transcribe(recording([0.1, 5, *[0.1] * 30, 5])[0], failing)
