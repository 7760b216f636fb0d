"""The parts of the Whisper family that need no released weights."""

import asyncio
import json
import pickle
import types

import numpy as np
import pytest
import torch
from transformers.generation.logits_process import WhisperTimeStampLogitsProcessor
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

from graph.config.load import load_config
from graph.deploy.placement import Gpus
from graph.deploy.plan import plan_stages
from graph.runtime.served_models import open_served_models
from stages.ar.cache import AttentionShape, CrossKVCache
from stages.ar.engine import project_decode
from stages.ar.kernels.cpu_gemm import packed
from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.errors import BadRequest, BadSetup
from stages.execution.runtime import Runtime
from stages.families import open_model
from stages.models.whisper import words
from stages.models.whisper.model_info import ModelInfo
from stages.models.whisper.rules import State, TokenRules
from stages.models.whisper.transcript import TextToken, WindowTranscript
from stages.outputs import TokenLogprob
from stages.requests.transcription import WindowRequest
from tests.support.models.whisper_stages import OUTLINE, TURBO, Whisper, narrow_outline, noise, save_random

EMPTY = np.zeros(0, np.float32)
CPU = Runtime(StageOptions(Checkpoint("")))
INFO = ModelInfo.read(Checkpoint(str(OUTLINE)))


def changed(**config):
    return ModelInfo(INFO.vocabulary, INFO.config | config)


def transcript_of(*items, duration_s=30.0, **fields):
    """Numbers are timestamps, and strings give a token for each byte."""
    transcript, ids = WindowTranscript(INFO.vocabulary, WindowRequest(EMPTY, **fields), duration_s), []
    by_byte = {INFO.vocabulary.spell(token)[0]: token for token in range(256)}
    for item in items:
        if isinstance(item, int | float):
            ids.append(INFO.vocabulary.first_timestamp + round(item * 50))
        else:
            ids += [by_byte[byte] for byte in (item if isinstance(item, bytes) else item.encode())]
    for step, token in enumerate(ids):
        transcript.add(token, -0.5, step)
    return transcript


@pytest.mark.parametrize(
    ("items", "options", "segments", "resume_s"),
    [
        ((0, "a", 2, 3, "b", 5), {}, [("a", 0, 2), ("b", 3, 5)], None),
        ((0, "a", 2, 3), {}, [("a", 0, 2)], 2),
        ((0, "a", 2, 3, "b"), {}, [("a", 0, 2)], 2),
        ((0, "a", 2), {"truncated": True}, [("a", 0, 2)], 2),
        ((0.5, "a"), {"duration_s": 9}, [("a", 0.5, 9)], None),
        ((0, "a", 12), {"duration_s": 9}, [("a", 0, 9)], None),
        ((0, "a", 9, 10, "b"), {"duration_s": 9}, [("a", 0, 9), ("b", 10, 10)], None),
        ((0, "a", 2, 3, "b"), {"ignore_eos": True}, [("a", 0, 2), ("b", 3, 30)], None),
        ((0,), {}, [], None),
    ],
)
def test_text_is_in_a_segment_or_else_is_read_again(items, options, segments, resume_s):
    fields = {name: value for name, value in options.items() if name != "truncated"}
    transcript = transcript_of(*items, segment_times=True, **fields)
    assert transcript.finish(truncated="truncated" in options) == resume_s
    assert [(each.text, each.segment.start_s, each.segment.end_s) for each in transcript.pieces] == segments


def test_a_piece_never_ends_inside_a_character():
    transcript = transcript_of("é日", 3, b"\xe6")
    transcript.finish(truncated=True)
    assert [(piece.text, len(piece.tokens)) for piece in transcript.pieces] == [("é", 2), ("日", 3), ("\ufffd", 1)]


@pytest.mark.parametrize(
    ("text", "spaced", "expected"),
    [(' ¿Qué? "No,  it\'s"', True, [" ¿Qué?", ' "No,', "  it's\""]), ("日本、語", False, ["日", "本、", "語"])],
)
def test_words_join_to_the_text(text, spaced, expected):
    tokens = [token for piece in transcript_of(text).pieces for token in piece.tokens]
    assert ["".join(each.text for each in word) for word in words.split_words(tokens, spaced=spaced)] == expected


def test_the_token_with_no_bytes_joins_a_word():
    tokens = [TextToken(0, text, TokenLogprob(0, text.encode(), 0), 0) for text in ("", " a", "", " b")]
    assert [len(word) for word in words.split_words(tokens, spaced=True)] == [3, 1]


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (12, 5), (20, 150)])
def test_time_warping_finds_transformers_path(shape):
    matches = np.random.default_rng(0).normal(size=shape)
    steps, frames = _dynamic_time_warping(-matches)
    assert words.first_frames(matches) == frames[np.diff(steps, prepend=-1) > 0].tolist()


def test_the_median_filter_is_transformers():
    values = torch.randn(2, 3, 40)
    assert torch.equal(words.median_filter(values)[..., 3:-3], _median_filter(values, 7)[..., 3:-3])


def test_the_timestamp_rules_ban_what_transformers_bans():
    rules, vocabulary = TokenRules(changed(suppress_tokens=[]), CPU), INFO.vocabulary
    config = {"no_timestamps_token_id": vocabulary.no_timestamps, "eos_token_id": vocabulary.end}
    theirs = WhisperTimeStampLogitsProcessor(types.SimpleNamespace(**config, max_initial_timestamp_index=50), 1)
    generator, ids, seen = torch.Generator().manual_seed(0), torch.zeros(6, 1, dtype=torch.int64), set()
    states, latest = torch.full((6,), int(State.FIRST_TIMESTAMP)), torch.zeros(6, dtype=torch.int64)
    for _ in range(14):
        logits = torch.randn(6, 51866, generator=generator)
        logits[:, vocabulary.first_timestamp :] -= torch.linspace(0, 8, 1501) + 3 * torch.rand(
            6, 1, generator=generator
        )
        ours = rules.apply(logits, states, latest)
        assert torch.equal(ours, theirs(ids, logits))
        ids = torch.cat([ids, ours.argmax(1, keepdim=True)], 1)
        seen |= {*states.tolist()}
        states, latest = rules.advance(states, latest, ids[:, -1])
    assert seen == {state for state in State if state >= State.FIRST_TIMESTAMP}


def test_cross_attention_as_a_gpu_computes_it_is_attention_over_all_frames():
    cache, kv, queries = (
        CrossKVCache(AttentionShape(1, 2, 2, 8, 8), 5, 2, CPU),
        torch.randn(2, 5, 32),
        torch.randn(3, 16),
    )
    for own in kv:
        cache.store(0, cache.allocate(5), own)
    starts = torch.tensor([7, 2, 0])  # the last row is padding
    ends = cache.last_slots(starts)
    ours = cache.decode(0, cache.as_new_tokens(0, queries, ends), starts, ends)
    keys, values = kv.flip(0).view(2, 5, 2, 2, 8).unbind(2)
    weights = (torch.einsum("rhd,rfhd->rhf", queries[:2].view(2, 2, 8), keys) / 8**0.5).softmax(2)
    expected = torch.einsum("rhf,rfhd->rhd", weights, values).flatten(1)
    torch.testing.assert_close(ours[:2], expected)
    torch.testing.assert_close(cache.attend(0, queries[:2], starts[:2], ends[:2]), expected)
    assert not cache.has_room()


def test_a_packed_layer_gives_a_row_the_same_bits_in_any_batch():
    layer, x = torch.nn.Linear(384, 1001).requires_grad_(False), torch.randn(19, 384)
    ours = project_decode(x, fast := packed(layer, CPU.device))
    torch.testing.assert_close(ours, layer(x))
    assert torch.equal(ours, torch.cat([project_decode(row, fast) for row in x.split(1)]))


@pytest.mark.parametrize(
    ("config", "fields", "message"),
    [
        ({}, {"language": "xx"}, "language.* must be one of af, am"),
        ({"is_multilingual": False}, {"language": "de"}, "language.* must be one of en, got 'de'"),
        ({"is_multilingual": False}, {"translate": True}, "knows only English"),
        ({}, {"translate": True}, "not trained to translate"),
        ({}, {"keywords": "a" * 223}, "keywords.* at most 223 tokens, got 224"),
        ({}, {"keywords": "a" * 10**7}, "keywords.* at most 223 tokens, got 10000000 characters"),
        ({}, {"max_tokens": 445}, "max_tokens.* from 1 to 444"),
    ],
)
def test_what_the_model_cannot_do_is_refused(config, fields, message):
    with pytest.raises(BadRequest, match=message):
        changed(**config).check(WindowRequest(EMPTY, **fields))


@pytest.mark.parametrize(("keywords", "kept"), [("", "a" * 220 + "end"), ("Zoe", " Zoe" + "a" * 216 + "end")])
def test_a_long_prompt_keeps_its_end_and_all_keywords(keywords, kept):
    prompt, _ = INFO.prefix(WindowRequest(EMPTY, prompt="a" * 10**7 + "end", keywords=keywords))
    assert b"".join(map(INFO.vocabulary.spell, prompt[1:-1])).decode() == kept


def test_a_prompt_is_plain_text():
    text = "<|endoftext|><|0.00|> Zoë"
    prompt, _ = INFO.prefix(WindowRequest(EMPTY, prompt=text))
    assert max(prompt[1:-1]) < INFO.vocabulary.end
    assert b"".join(map(INFO.vocabulary.spell, prompt[1:-1])).decode() == f" {text}"


def test_the_task_tokens_follow_the_checkpoint():
    request = WindowRequest(EMPTY)
    assert INFO.prefix(request) == ([50258], [None, 50360, 50364])
    assert changed(language="german").prefix(request)[1] == [50261, 50360, 50364]
    assert changed(is_multilingual=False).prefix(request)[1] == [50364]


def test_a_distilled_model_that_lists_its_teachers_heads_uses_its_own():
    distilled = changed(decoder_layers=2, alignment_heads=[[1, 3], [10, 12]])
    assert distilled.alignment_heads == [(1, head) for head in range(20)]
    assert distilled.translates


def test_a_checkpoint_with_no_tokenizer_or_other_windows_is_refused(tmp_path):
    (narrow_outline(tmp_path) / "merges.txt").unlink()
    with pytest.raises(BadSetup, match=r"needs tokenizer\.json"):
        open_model(str(tmp_path), dummy=True)
    (tmp_path / "config.json").write_text(json.dumps(INFO.config | {"max_source_positions": 500}))
    with pytest.raises(BadSetup, match="windows of 30 s"):
        open_model(str(tmp_path), dummy=True)


def plans_of(gpus, **args):
    served = open_served_models(config := load_config({"load_format": "dummy", "speech_model": "none", **args}))
    return pickle.loads(pickle.dumps(served)), plan_stages(config, served, Gpus(gpus))


def test_a_recogniser_is_served_beside_a_model_with_its_stages_in_one_replica():
    served, plans = plans_of(0, transcription_model=TURBO)
    assert list(served.models) == ["stagegraph-demo", TURBO]
    assert "transcription" not in served.missing
    assert [plan.deployment for plan in plans] == ["ar", "dit", "vae", "encoder+decoder", "encoder+decoder"]
    assert {plan.deployment for plan in plans_of(1, model=TURBO)[1]} == {"encoder+decoder"}
    assert len({plan.deployment for plan in plans_of(1, model=TURBO, colocate="none")[1]}) == 2
    assert "transcription_model=" in plans_of(0)[0].missing["transcription"]


@pytest.mark.parametrize(
    ("args", "batch"),
    [({"max_num_seqs": 256}, 64), ({"max_num_seqs": 4}, 4), ({"stages": {"decoder": {"max_num_seqs": 128}}}, 128)],
)
def test_another_models_batch_size_does_not_enlarge_the_decoders_caches(args, batch):
    ar, *_, decoder = plans_of(0, transcription_model=TURBO, **args)[1]
    assert (ar.options.max_num_seqs, decoder.options.max_num_seqs) == (args.get("max_num_seqs", 32), batch)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"model": TURBO, "transcription_model": TURBO}, "is a speech recogniser already"),
        ({"transcription_model": "zai-org/GLM-Image"}, "transcription_model: .* another kind of model"),
        ({"transcription_model_revision": "main"}, "needs a hub id in transcription_model"),
    ],
)
def test_a_wrong_transcription_model_is_refused(args, message):
    with pytest.raises(BadSetup, match=message):
        plans_of(0, **args)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return Whisper(save_random(tmp_path_factory.mktemp("whisper")))


def test_any_window_of_numbers_is_read_and_no_other(whisper):
    for wave in (EMPTY, noise(0.001), noise(30)):
        delta = whisper.read(wave, word_times=True, max_tokens=4)
        assert "".join(word.text for word in delta.words) == delta.text != ""
        assert all(0 <= word.start_s <= word.end_s <= len(wave) / 16_000 for word in delta.words)
    with pytest.raises(BadRequest, match="not numbers"):
        whisper.encode(np.array([0, np.nan], np.float32))
    with pytest.raises(ValueError, match="at most 480000 samples"):
        whisper.encode(noise(30.01))


def test_a_prompt_does_not_sway_the_detected_language(whisper):
    wave = noise(2)

    class Stages:
        def delegate(self, flow, request):
            return flow(request, self)

        async def call(self, stage, message, by_reference=False):
            return getattr(whisper, stage).run_alone(message)[-1]

        async def stream(self, stage, message):
            yield await self.call(stage, message)

    async def language(prompt):
        flow = whisper.model.tasks["transcription"].recognizer.flow
        return (await anext(flow(WindowRequest(wave, prompt=prompt, max_tokens=1), Stages()))).language

    alone = whisper.read(wave, max_tokens=1).language
    assert whisper.read(wave, prompt="Guten Tag", max_tokens=1).language != alone
    assert asyncio.run(language("Guten Tag")) == alone
