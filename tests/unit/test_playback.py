"""Streams of speech must not run dry. Every clock here is simulated, or every margin is minutes wide."""

import asyncio
import contextlib
import random
import time
from dataclasses import dataclass

import numpy as np
import pytest

from stages.core.outbox import Outbox
from stages.core.playback import PlaybackScheduler
from stages.core.step_loop import StepLoop
from stages.messages import Playback, Streamed
from stages.requests.speech import Samples, SpeechParams
from stages.speech.flow import SpeechRequest, preroll, speak, talk
from stages.speech.passage import PassageEnd
from stages.speech.sentences import read
from tests.support.stages.counting import Counter, drain, until


@dataclass(eq=False)
class Stream:
    arrives: float = 0.0
    steps: int = 1
    playback: Playback | None = Playback()  # noqa: RUF009
    started: float | None = None
    first_audio: float | None = None
    ran_dry: bool = False


def simulate(streams, *, max_batch, start_s, step_s, audio_s, scheduled=True):
    """Runs a stage whose starts and steps take fixed times, and returns its batch sizes."""
    scheduler, now, left, sizes = PlaybackScheduler(), 1.0, list(streams), []
    scheduler.started(start_s)
    scheduler.stepped(step_s, audio_s)
    while left:
        now = max(now, min(each.arrives for each in left))
        ready = [each for each in left if each.arrives <= now]
        batch = (scheduler.order(ready, max_batch, now) if scheduled else ready)[:max_batch]
        for each in batch:
            if each.started is None:
                each.started, now = now, now + start_s
        now += step_s
        for each in batch:
            each.ran_dry |= now > (each.playback.dry_at or now)
            each.playback, each.first_audio = each.playback.plus(audio_s, now), each.first_audio or now
            each.steps -= 1
        left = [each for each in left if each.steps]
        sizes.append(len(batch))
    return sizes


def test_a_burst_of_prefills_starves_no_stream_of_a_batching_stage():
    def run(scheduled):
        streams = [Stream(1.0, 60), *(Stream(1.01, 60) for _ in range(99))]
        sizes = simulate(streams, max_batch=64, start_s=0.005, step_s=0.01, audio_s=0.08, scheduled=scheduled)
        return sum(each.ran_dry for each in streams), max(sizes), max(each.first_audio for each in streams)

    dry, fullest, last_first_audio = run(scheduled=True)
    assert (dry, fullest) == (0, 64)
    assert last_first_audio < 1.9  # the streams beyond a batch take turns, and do not wait for one to end
    assert run(scheduled=False)[0] > 0


def test_an_overloaded_stage_holds_new_streams_back_and_serves_them_in_the_end():
    rng = random.Random(0)
    streams = [Stream(1 + index / 4, rng.randint(20, 200)) for index in range(40)]
    simulate(streams, max_batch=1, start_s=0.05, step_s=0.15, audio_s=1.0)
    assert not any(each.ran_dry for each in streams)
    assert [each.first_audio - each.arrives < 1 for each in streams[:5]] == [True] * 4 + [False]
    assert sorted(streams, key=lambda each: each.first_audio) == streams


def test_a_long_prefill_waits_until_a_young_stream_has_audio_to_spare():
    young, new = Stream(1.0, 60), Stream(1.01, 60)
    simulate([young, new], max_batch=64, start_s=0.2, step_s=0.01, audio_s=0.08)
    assert not young.ran_dry
    assert new.started < young.first_audio + 0.05


def test_calls_with_no_deadline_come_between_the_urgent_streams_and_the_others():
    far, soon, sooner = (Stream(playback=Playback(at)) for at in (130.0, 100.6, 100.5))
    file, new = Stream(playback=None), Stream()
    assert PlaybackScheduler().order([far, file, soon, new, sooner], 1, 100.0) == [sooner, soon, file, new, far]


def test_whole_files_hold_nothing_back_on_a_stage_that_is_slower_than_real_time():
    scheduler, calls = PlaybackScheduler(), [Stream(playback=None, started=1.0), Stream(), Stream(playback=None)]
    scheduler.stepped(2.0, 1.0)
    assert scheduler.order(calls, 8, 100.0) == calls


def test_playback_pauses_when_it_is_dry_and_follows_the_tempo():
    assert Playback().plus(0, 10).dry_at is None
    assert Playback(tempo=2).plus(4, 10).plus(2, 11).dry_at == 13
    assert Playback().plus(1, 10).plus(1, 20).dry_at == 21


def test_the_step_loop_always_steps_the_stream_that_is_nearest_to_silence():
    class Talker(Counter):
        def step(self, jobs):
            super().step(jobs)
            jobs[0].audio_s += 1000

    async def scenario():
        stage, now = Talker(permits=0), time.time()
        with contextlib.closing(StepLoop(lambda: stage)) as loop:
            calls = [asyncio.create_task(drain(loop.submit(1)))]
            await until(lambda: stage.batches)
            for steps, dry_in_s in ((2, 2500), (4, 1000)):
                calls.append(asyncio.create_task(drain(loop.submit(Streamed(steps, Playback(now + dry_in_s))))))
            await until(lambda: sum(loop.load()) == 3)
            stage.permits.release(7)
            await asyncio.gather(*calls)
        assert stage.batches[1:] == [[4], [4], [2], [4], [2], [4]]

    asyncio.run(scenario())


@pytest.mark.parametrize("streamed", [True, False])
def test_the_flow_tells_both_stages_when_its_listener_runs_dry(streamed):
    class Stages:
        def delegate(self, flow, request, *_):
            return flow(request, self)

        async def stream(self, stage, message):
            calls.append((stage, message))
            for output in [1, 2] if stage == "talker" else [Samples(np.zeros(1000, np.float32), 1)]:
                yield output

    calls, now = [], time.time()
    asyncio.run(
        drain(speak(SpeechRequest(talk, SpeechParams(), read("One. Two."), rate=1, streamed=streamed), Stages()))
    )
    assert [stage for stage, _ in calls] == ["talker", "code2wav", "code2wav"] * 2
    if streamed:
        times = [message.playback.dry_at for _, message in calls]
        assert [at and round(at - now, -3) for at in times] == [None, None, 1000, 2000, 2000, 3000]
    else:
        assert not any(isinstance(message, Streamed) for _, message in calls)


@pytest.mark.parametrize(("gap_s", "made_first"), [(0.03, 1), (0.05, 2), (5, 3)])
def test_a_slow_first_chunk_is_held_until_more_audio_has_come(gap_s, made_first):
    made = []

    async def chunks():
        for item in (*(np.zeros(samples) for samples in (8, 16, 32, 64)), PassageEnd(truncated=False)):
            made.append(item)
            yield item

    async def listen():
        return [len(made) async for _ in preroll(chunks(), 100, lambda: gap_s * len(made))]

    assert asyncio.run(listen()) == [max(made_first, count) for count in range(1, 6)]


def test_the_results_of_a_step_wake_their_event_loop_once(monkeypatch):
    async def scenario():
        loop, outbox, queues, wakes = asyncio.get_running_loop(), Outbox(), [asyncio.Queue(), asyncio.Queue()], []
        with monkeypatch.context() as patch, outbox.batched():
            patch.setattr(loop, "call_soon_threadsafe", lambda *call: wakes.append(loop.call_soon(*call)))
            for item in range(4):
                outbox.send(loop, queues[item % 2], item)
        assert ([await queue.get() for queue in queues * 2], len(wakes)) == ([0, 1, 2, 3], 1)

    asyncio.run(scenario())
