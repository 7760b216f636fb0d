"""Delta, cumulative and final-only outputs, speech segments, token timings and aborts, as vLLM-Omni defines them."""

import asyncio
import contextlib
import random

import numpy as np
import pytest

from graph.runtime.driver import Driver
from stages.messages import Report
from stages.metering import Meter, Timing
from stages.outputs import Modality, Output, OutputAccumulator, OutputKind
from stages.requests.speech import Samples, SpeechParams, Truncated
from stages.requests.timings import stage_metrics
from stages.speech.audio import StreamingResampler
from stages.speech.flow import CHUNKS_AHEAD, SpeechRequest, speak, talk
from stages.speech.sentences import read
from stages.tasks.align import AlignTask
from stages.tasks.speech import SpeechTask
from tests.support.scripted import ScriptedStage, scripted_runtime

AUDIO, TEXT = Modality.AUDIO, Modality.TEXT
CHUNK = 800


def audio_output(*values, **more):
    data = {"audio": np.array(values), **more.pop("data", {})}
    return Output(AUDIO, data=data, **more)


def rows(count, value=0):
    return np.full((count, 2), value)


def accumulate(view, *deltas):
    fold = OutputAccumulator(deltas[0].modality, view)
    return [fold.add(delta) for delta in deltas]


def test_a_new_accumulator_is_empty_and_its_modality_prints_as_its_name():
    accumulate(OutputKind.CUMULATIVE, audio_output(1, tokens=(1,), text="a"))
    fresh = OutputAccumulator(AUDIO, OutputKind.CUMULATIVE).whole()
    assert (f"{fresh.modality}", fresh.data, fresh.text, fresh.all_tokens) == ("audio", {}, "", ())


def test_delta_gives_audio_once_and_keeps_latents_in_a_list():
    first, second = accumulate(
        OutputKind.DELTA, audio_output(1, 2, data={"latent": rows(1, 7)}), audio_output(3, data={"latent": rows(1, 8)})
    )
    assert (first.data["audio"].tolist(), second.data["audio"].tolist()) == ([1, 2], [3])
    assert [piece.tolist() for piece in second.data["latent"]] == [[[7, 7]], [[8, 8]]]
    assert len(first.data["latent"]) == 1


def test_cumulative_audio_keeps_its_channel_axis():
    chunks = (Output(AUDIO, data={"audio": np.zeros((1, size))}) for size in (500, 300))
    assert [output.data["audio"].shape for output in accumulate(OutputKind.CUMULATIVE, *chunks)] == [(1, 500), (1, 800)]


@pytest.mark.parametrize("view", OutputKind)
def test_latents_are_one_array_at_the_finish(view):
    first = Output(Modality.LATENT, data={"latent": rows(5, 1)})
    last = Output(Modality.LATENT, data={"latent": rows(3, 2)}, finish_reason="stop")
    assert accumulate(view, first, last)[-1].data["latent"][:, 0].tolist() == [1] * 5 + [2] * 3


def test_a_finish_in_delta_clears_the_audio_and_nothing_else():
    deltas = audio_output(1, data={"hidden": rows(2)}, finish_reason="stop"), audio_output(2, data={"hidden": rows(1)})
    after = accumulate(OutputKind.DELTA, *deltas)[-1]
    assert (after.data["audio"].tolist(), [len(piece) for piece in after.data["hidden"]]) == ([2], [2, 1])


def test_in_delta_metadata_belongs_to_its_chunk():
    metas = [{"text": "naïve 你好", "segment": 0, "turn": 3}, {"segment": 1}, {}]
    assert [
        output.meta for output in accumulate(OutputKind.DELTA, *(audio_output(1, meta=meta) for meta in metas))
    ] == metas


def test_in_cumulative_the_newest_metadata_replaces_the_old():
    deltas = audio_output(1, meta={"text": "one", "old": 1}, last=False), audio_output(2, meta={"text": "two"})
    early, late = accumulate(OutputKind.CUMULATIVE, *deltas)
    assert (late.data["audio"].tolist(), late.meta, early.last, late.last) == ([1, 2], {"text": "two"}, False, True)


@pytest.mark.parametrize(("last", "reason"), [(False, None), (True, "stop")])
def test_only_the_last_chunk_carries_the_finish_reason(last, reason):
    [output] = accumulate(OutputKind.DELTA, audio_output(1, finish_reason="stop", last=last))
    assert (output.data["audio"].tolist(), output.finish_reason) == ([1], reason)


@pytest.mark.parametrize("text", ["", "ab"])
def test_final_only_yields_the_whole_output_once(text):
    def chunk(value, **more):
        return audio_output(value, text=text, data={"hidden": rows(1, value)}, **more)

    *early, final = accumulate(
        OutputKind.FINAL_ONLY, chunk(1), chunk(2, finish_reason="stop", last=False), chunk(3, finish_reason="stop")
    )
    assert early == [None, None]
    assert (final.data["audio"].tolist(), final.data["hidden"][:, 0].tolist()) == ([1, 2, 3], [1, 2, 3])
    assert final.text == text * 3


@pytest.mark.parametrize("view", OutputKind)
def test_every_output_has_its_own_copy_of_all_tokens(view):
    outputs = accumulate(view, Output(TEXT, "a", (1, 2)), Output(TEXT, "b", (3,), finish_reason="stop"))
    assert [output.all_tokens for output in outputs if output] == [(1, 2), (1, 2, 3)][view == OutputKind.FINAL_ONLY :]
    assert (outputs[-1].text, outputs[-1].tokens) == (("b", (3,)) if view == OutputKind.DELTA else ("ab", (1, 2, 3)))


def test_an_output_with_no_text_delivers_its_tokens_and_audio_at_once():
    [output] = accumulate(OutputKind.DELTA, audio_output(5, tokens=(9, 9)))
    assert (output.text, output.tokens, output.data["audio"].tolist()) == ("", (9, 9), [5])


@pytest.mark.parametrize(("modality", "axis"), [(AUDIO, -1), (Modality.IMAGE, 0)])
def test_the_views_agree_however_the_data_is_cut(modality, axis):
    rng = random.Random(0)
    for _ in range(20):
        whole = np.arange(12 * 12).reshape(12, 12)
        *pieces, end = np.split(whole, sorted(rng.sample(range(13), rng.randint(0, 5))), axis)
        deltas = [Output(modality, data={modality: piece}) for piece in pieces]
        deltas.append(Output(modality, data={modality: end}, finish_reason="stop"))
        streamed = np.concatenate([output.data[modality] for output in accumulate(OutputKind.DELTA, *deltas)], axis)
        views = (
            accumulate(view, *deltas)[-1].data[modality] for view in (OutputKind.CUMULATIVE, OutputKind.FINAL_ONLY)
        )
        assert all(np.array_equal(each, whole) for each in (streamed, *views))


def token_timings(*marks, engine_token_s=0.0):
    meter = Meter(10.0)
    for tokens, ms in marks:
        meter.note(tokens, 10 + ms / 1000)
    timing = meter.timing(engine_token_s)
    return round(timing.first_token_ms), [round(gap) for gap in timing.gaps_ms], round(timing.per_token_ms)


def test_time_per_token_runs_from_the_first_token():
    assert token_timings((0, 50), (1, 100), (2, 110), (3, 125), (4, 145)) == (100, [10, 15, 20], 15)
    assert token_timings((1, 100)) == (100, [], 0)


def test_tokens_from_one_step_count_as_one_inter_token_latency():
    assert token_timings((1, 5), (1, 20), (4, 35)) == (5, [30], 10)
    assert list(vars(Timing())) == ["first_token_ms", "gaps_ms", "per_token_ms"]


def test_the_engines_time_per_token_wins_only_if_it_has_one():
    assert [token_timings((1, 0), (2, 30), engine_token_s=own)[2] for own in (0.0, 0.012)] == [30, 12]


class ScriptedSpeechModel:
    """The real flow over stages that make a chunk of audio for each word. A chunk's samples count up."""

    def __init__(self):
        def codes(passage):
            cut = [Truncated()] * ("forever" in passage.text)
            return [100 * passage.index + index for index in range(len(passage.words))] + cut

        self.talker = ScriptedStage(codes)
        self.code2wav = ScriptedStage(lambda code: [Samples(np.float32(code * CHUNK + np.arange(CHUNK)), 24_000)])
        self.aligner = ScriptedStage(
            lambda asked: [np.int32([[30 * i, 30 * i + 999] for i in range(len(asked.words))])]
        )
        tasks = {"speech": SpeechTask(talk, None, {}), "align": AlignTask(24_000, lambda *_: None)}
        self.runtime = scripted_runtime({"voice": (tasks, dict(vars(self)))})
        [self.driver] = self.runtime.catalog.drivers

    def run(self, text, view=OutputKind.DELTA, *, aligned=False, joined=0, **more):
        sentences = read(text) if isinstance(text, str) else text
        params = SpeechParams(max_tokens=9)
        request = SpeechRequest(talk, params, sentences, passage_characters=joined, word_times=aligned, **more)
        return contextlib.aclosing(self.runtime.context().bind("speech").run(speak, [request], view))

    def all(self, *args, **more):
        async def collect():
            async with self.run(*args, **more) as events:
                return [event async for event in events]

        return asyncio.run(collect())


async def drain(queue):
    while (item := await queue.get()) is not None:
        yield item


def outputs_of(events):
    return [event.item for event in events if isinstance(event.item, Output)]


def reports_of(events, stage):
    return [event.item for event in events if isinstance(event.item, Report) and event.stage == stage]


def test_speech_arrives_as_audio_outputs_with_no_tokens_and_one_finish_reason():
    outputs = outputs_of(ScriptedSpeechModel().all("One two. Three."))
    assert {(output.modality, tuple(output.data), output.tokens) for output in outputs} == {(AUDIO, ("audio",), ())}
    assert [(len(output.data["audio"]) // CHUNK, output.last, output.finish_reason) for output in outputs] == [
        *[(1, True, None), (1, True, None), (0, False, None)],
        *[(1, True, None), (0, False, None), (0, True, "stop")],
    ]
    assert [output.meta["text"] for output in outputs[:-1]] == ["One two."] * 3 + ["Three."] * 2


def test_overlapping_passages_give_the_same_audio_and_run_only_one_ahead():
    text = "One two three four five six seven eight nine ten eleven twelve. Two. Three four. Five."

    async def passages_begun(**more):
        voice = ScriptedSpeechModel()
        async with voice.run(text, **more) as events:
            await anext(event async for event in events if isinstance(event.item, Output))
            await asyncio.sleep(0.05)
            begun = len(voice.talker.messages)
        await asyncio.sleep(0.01)
        assert len(asyncio.all_tasks()) == 1
        return begun

    assert [asyncio.run(passages_begun(overlaps=overlaps)) for overlaps in (False, True)] == [1, 2]
    plain, overlapped = (outputs_of(ScriptedSpeechModel().all(text, overlaps=overlaps)) for overlaps in (False, True))
    assert [(each.meta, each.data["audio"].tolist()) for each in plain] == [
        (each.meta, each.data["audio"].tolist()) for each in overlapped
    ]


def test_segments_keep_the_request_alive_and_are_timed_apart():
    async def scenario():
        voice, sentences, seen = ScriptedSpeechModel(), asyncio.Queue(), []
        first, second = read("One two three. Four five.")
        sentences.put_nowait(first)
        async with voice.run(drain(sentences)) as events:
            async for event in events:
                seen.append(event)
                if isinstance(event.item, Output) and event.item.meta.get("ends_segment"):
                    assert len(voice.driver.runs) == 1
                    sentences.put_nowait(second if event.item.meta["segment"] == 0 else None)
        assert voice.driver.runs == {}
        metrics = stage_metrics({"talker": reports_of(seen, "talker")})["0"]
        assert metrics["segment_tokens_out"] == [3, 2]
        assert len(metrics["vllm_itls_ms"]) == 2 + 1  # none across the pause

    asyncio.run(scenario())


def test_a_stage_that_outputs_only_audio_reports_token_metrics():
    metrics = stage_metrics({"code2wav": reports_of(ScriptedSpeechModel().all("One two."), "code2wav")})["0"]
    assert (metrics["num_tokens_in"], metrics["num_tokens_out"], metrics["finish_reason"]) == (14, 2, "stop")
    assert metrics["vllm_ttft_ms"] > 0


def test_the_aligner_gets_each_passage_once_and_whole():
    voice = ScriptedSpeechModel()
    audio, times = outputs_of(voice.all("One two three. No no.", OutputKind.FINAL_ONLY, aligned=True))
    assert [asked.wave.tolist() for asked in voice.aligner.messages] == [
        list(range(2400)),
        list(range(100 * CHUNK, 102 * CHUNK)),
    ]
    assert (audio.meta["sample_rate"], len(audio.data["audio"]), audio.text) == (24_000, 4000, "One two three. No no.")
    assert times.data["timestamps"].tolist() == [  # 2400 samples are 100 ms
        *[("One", 0, 100), ("two", 30, 100), ("three", 60, 100)],
        *[("No", 100, 166), ("no", 130, 166)],
    ]


def test_the_aligner_runs_only_if_asked_and_sentences_are_joined_only_if_it_is_not():
    voice = ScriptedSpeechModel()
    voice.all("One. Two. Three is longer.", joined=12)
    assert ([passage.text for passage in voice.talker.messages], voice.aligner.messages) == (
        ["One. Two.", "Three is longer."],
        [],
    )
    voice.all("One. Two.", joined=12, aligned=True)
    assert len(voice.aligner.messages) == 2


def test_one_truncated_passage_gives_the_reply_the_finish_reason_length():
    [audio] = outputs_of(ScriptedSpeechModel().all("On forever. Then this.", OutputKind.FINAL_ONLY))
    assert (audio.finish_reason, len(audio.data["audio"])) == ("length", 4 * CHUNK)


def test_a_slow_listener_holds_up_its_own_request_and_no_other():
    async def scenario():
        voice = ScriptedSpeechModel()
        async with voice.run("One two three. " * 100) as slow:
            while not isinstance((await anext(slow)).item, Output):
                pass
            async with voice.run("Go on now. " * 20) as quick:
                assert len(outputs_of([event async for event in quick])) == 20 * 4 + 1
            assert voice.code2wav.made - 60 <= CHUNKS_AHEAD + 2
            assert len(voice.talker.messages) - 20 <= 4
            assert len(outputs_of([event async for event in slow])) == 100 * 4

    asyncio.run(scenario())


@pytest.mark.parametrize("view", OutputKind)
def test_one_sample_can_be_aborted(view):
    async def flow(word, stages):
        for token in range(2):
            yield Output(TEXT, word, (token,))
        await asyncio.Event().wait()

    async def scenario():
        driver, seen = Driver("m", None, {}), []

        async def listen():
            async for event in driver.run(flow, ["a", "b"], view, "name"):
                seen.append(event)

        listening = asyncio.create_task(listen())
        while "name" not in driver.runs or [run.text for run in driver.runs["name"].abort_outputs(1)] != ["bb"]:
            await asyncio.sleep(0)
        run = driver.runs["name"]
        assert [(each.text, each.finish_reason) for each in run.abort_outputs(1)] == [("bb", "abort")]
        assert list(run.accumulators) == [0, 1]
        run.abort(1)
        await asyncio.sleep(0.01)
        assert (list(run.accumulators), list(driver.runs), listening.done()) == ([0], ["name"], False)
        run.abort(0)
        assert driver.runs == {}
        await listening
        ends = [(event.sample, event.item.text, event.item.all_tokens) for event in seen if event.item.finish_reason]
        assert ends == [(1, "bb", (0, 1)), (0, "aa", (0, 1))]

    asyncio.run(scenario())


@pytest.mark.parametrize("tempo", [0.25, 1, 1.5, 4])
def test_converted_audio_keeps_its_pitch_however_it_is_cut(tempo):
    tone, rng = np.float32(0.5 * np.sin(2 * np.pi * 440 * np.arange(4 * 22_050) / 22_050)), random.Random(1)

    def converted(cuts):
        converter = StreamingResampler(24_000, tempo)
        pieces = [converter.add(Samples(piece, 22_050)) for piece in np.split(tone, cuts)]
        return np.concatenate([*pieces, converter.finish()])

    whole = converted([])
    assert len(whole) == pytest.approx(4 * 24_000 / tempo, rel=0.05)
    assert np.abs(np.fft.rfft(whole)).argmax() * 24_000 / len(whole) == pytest.approx(440, abs=3)
    if tempo == 1:
        np.testing.assert_allclose(converted(sorted(rng.sample(range(len(tone)), 9))), whole, atol=1e-6)
