"""Qwen3-TTS on tiny checkpoints: against the authors' package, in company, and on what it must refuse."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerate import init_empty_weights

from stages.ar.cache import PADDING_SLOTS
from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.core.step_loop import StepLoop, load_stage
from stages.errors import BadRequest, BadSetup
from stages.messages import Usage
from stages.models import qwen3_tts
from stages.models.qwen3_tts import cloning
from stages.models.qwen3_tts.chunks import Chunk, Chunker, receptive_field
from stages.models.qwen3_tts.codec import CodecDecoder
from stages.models.qwen3_tts.model_info import ModelInfo
from stages.models.qwen3_tts.network import Talker
from stages.requests.speech import Passage, Reference, SpeechParams, Truncated, Word
from tests.support.models import qwen3_tts_cases as golden
from tests.support.models.glm_stages import run_together
from tests.support.models.tiny_speech import CODEBOOK, GROUPS, WIDTH, save_qwen3_tts

SPEECH_PARAMS = {field.name for field in dataclasses.fields(SpeechParams)}


class Speaker:
    def __init__(self, folder, *, dummy=False, **options):
        self.model = qwen3_tts.describe(Checkpoint(str(folder), dummy=dummy))
        self.task, self.options = self.model.tasks["speech"], StageOptions(self.model.checkpoint, **options)
        self.talker, self.code2wav = (load_stage(spec, self.options) for spec in self.model.stages)

    def passage(self, text=golden.TEXT, words=(), index=0, **fields):
        options = self.task.defaults | {name: fields.pop(name) for name in fields.keys() - SPEECH_PARAMS}
        params = SpeechParams(**fields, options=options)
        self.task.check(params, words)
        return Passage(text, words, params, index)

    def talk(self, *arguments, **fields):
        return self.talker.run_alone(self.passage(*arguments, **fields))

    def wave(self, outputs):
        return np.concatenate([self.code2wav.run_alone(chunk)[0].wave for chunk in chunks(outputs)])


def chunks(outputs):
    return [output for output in outputs if isinstance(output, Chunk)]


def codes(outputs):
    return np.concatenate([chunk.codes[-chunk.new :] for chunk in chunks(outputs)]).tolist()


def random_codes(frames):
    return np.random.default_rng(frames).integers(CODEBOOK, size=(frames, GROUPS), dtype=np.int16)


def edited(folder, copy, name="config.json", **values):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    (copy / name).write_text(json.dumps(json.loads((copy / name).read_text()) | values))
    return copy


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: save_qwen3_tts(tmp_path_factory.mktemp(name), variant, endless=endless)
        for name, (variant, endless) in golden.CHECKPOINTS.items()
    }


@pytest.fixture(scope="module")
def speakers(folders):
    return {name: Speaker(folder) for name, folder in folders.items()}


@pytest.mark.parametrize("case", golden.CASES)
def test_codes_and_samples_are_those_of_the_authors(speakers, case):
    checkpoint, arguments = golden.CASES[case]
    names = {"speaker": "voice", "instruct": "instructions"}
    speaker, fields = speakers[checkpoint], {names.get(name, name): value for name, value in arguments.items()}
    if speaker.task.reference_rate:
        fields["reference"] = Reference(golden.recording(), fields.pop("ref_text", None))
    outputs, theirs = speaker.talk(**fields, temperature=0, max_tokens=golden.FRAMES), np.load(golden.FILE)
    continues = "ref_text" in arguments and "x_vector_only_mode" not in arguments
    recorded = speaker.talker.cloner.codes(fields["reference"]).tolist() if continues else []
    assert recorded + codes(outputs) == theirs[f"{case}: codes"].tolist()
    wave = speaker.wave(outputs)[:: -golden.STRIDE]
    np.testing.assert_allclose(wave, theirs[f"{case}: wave"][: len(wave)], atol=1e-4, rtol=0)
    assert isinstance(outputs[-1], Truncated) == (len(codes(outputs)) == golden.FRAMES)


def test_a_speaker_embedding_stands_in_for_its_recording(speakers):
    speaker, embedding = speakers["base"], np.load(golden.FILE)["embedding"]
    heard, given = Reference(golden.recording()), Reference(embedding=embedding)
    np.testing.assert_allclose(speaker.talker.cloner.embedding(heard), embedding, atol=1e-5)
    same, other = (codes(speaker.talk(reference=each)) for each in (given, Reference(embedding=-embedding)))
    assert same == codes(speaker.talk(reference=heard)) != other


def test_recordings_are_encoded_once_and_few_are_kept(speakers, monkeypatch):
    speaker, runs = speakers["base"], []
    monkeypatch.setattr(cloning, "CACHE_ENTRIES", 4)
    speaker.talker.cloner.cache.clear()
    with speaker.talker.cloner.encoder.register_forward_hook(lambda *_: runs.append(seed)):
        for seed in (1, 2, 1, 3, 1, 2):
            speaker.talk(reference=Reference(golden.recording(seed), "Ah."), max_tokens=1)
    assert runs == [1, 2, 3, 2]


@pytest.mark.parametrize("padded", [False, True])
def test_the_batch_changes_nothing(speakers, monkeypatch, padded):
    speaker = speakers["custom"]
    passages = [
        speaker.passage("One.", voice="ryan", seed=1),
        speaker.passage("Two, at length.", voice="eric", seed=-(2**63), top_k=3, subtalker_top_p=0.5),
        speaker.passage("Three!", voice="vivian", instructions="Sing. " * 50, temperature=0, max_tokens=20),
        speaker.passage("Four?", voice="sohee", non_streaming_mode=False, repetition_penalty=2, subtalker_top_k=0),
        speaker.passage("Five", initial_codec_chunk_frames=3),
    ]
    alone = [speaker.talker.run_alone(passage) for passage in passages]
    monkeypatch.setattr(speaker.talker.engine, "padded", padded)
    for job, solo in zip(run_together(speaker.talker, passages, random.Random(0)), alone, strict=True):
        assert codes(job.outputs) == codes(solo)
        assert np.array_equal(speaker.wave(job.outputs), speaker.wave(solo))


def test_each_seed_passage_and_sampling_option_has_its_own_samples(speakers):
    changes = [{}, {"seed": 1}, {"seed": -1}, {"index": 1}, {"repetition_penalty": 0.2}]
    changes += [{"do_sample": False}, {"subtalker_dosample": False}]
    for prefix in ("", "subtalker_"):
        changes += [{f"{prefix}temperature": 2}, {f"{prefix}top_k": 3}, {f"{prefix}top_p": 0.6}]
    talk = functools.partial(speakers["custom"].talk, max_tokens=12)
    assert len({str(codes(talk(**change))) for change in changes}) == len(changes)
    assert codes(talk(temperature=0, seed=5)) == codes(talk(top_k=1, subtalker_top_k=1))


@pytest.mark.parametrize(("first", "sizes"), [(1, [1, 2, 4, 8, 16, 9]), (5, [5, 10, 16, 9]), (0, [16, 16, 8])])
def test_chunks_start_short_and_grow(speakers, first, sizes):
    fields = {"reference": Reference(golden.recording()), "initial_codec_chunk_frames": first, "max_tokens": 40}
    assert [chunk.new for chunk in chunks(speakers["endless"].talk(**fields))] == sizes


@pytest.mark.parametrize("padded", [False, True])
def test_chunks_sound_as_the_whole_does(speakers, monkeypatch, padded):
    stage, frames = speakers["custom"].code2wav, random_codes(90)
    monkeypatch.setattr(stage, "padded", padded)
    monkeypatch.setattr(stage, "max_batch", 8 if padded else 1)
    chunker, pieces = Chunker(1, receptive_field(stage.info.decoder)), []
    for count, frame in enumerate(frames, 1):
        chunker.frames.append(frame)
        pieces += chunker.take(final=count == len(frames))
    jobs = run_together(stage, pieces, random.Random(1))
    sums = F.embedding(torch.from_numpy(frames) + stage.codebook_offsets, stage.vectors).sum(1)
    whole = stage.codec.samples(stage.codec.latents(sums[None]))[0]
    np.testing.assert_allclose(np.concatenate([job.outputs[0].wave for job in jobs]), whole, atol=1e-5, rtol=0)
    assert max(len(piece.codes) for piece in pieces) < 40


def test_both_stages_tell_the_scheduler_how_much_audio_they_have_sent(speakers):
    speaker = speakers["endless"]
    job = speaker.talker.open(speaker.passage(reference=Reference(golden.recording(), "Ah."), max_tokens=9))
    speaker.talker.start(job)
    sent = [speaker.talker.step([job]) or job.audio_s for _ in range(4)]
    speaker.talker.release(job)
    assert sent == pytest.approx([0.08, 0.08, 0.24, 0.24])
    [decoded] = run_together(speaker.code2wav, job.outputs[1:], random.Random(0))
    assert decoded.audio_s == pytest.approx(len(decoded.outputs[0].wave) / 24_000)


def test_a_frame_reaches_exactly_as_far_as_chunks_assume(speakers):
    stage = speakers["custom"].code2wav
    sums = torch.randn(1, 30, stage.vectors.shape[1], requires_grad=True)
    stage.codec.samples(stage.codec.latents(sums))[0, -stage.info.hop :].sum().backward()
    assert sums.grad[0].any(1).sum() == 1 + receptive_field(stage.info.decoder)


def test_a_model_that_never_stops_is_cut_by_the_length_of_its_text(speakers, folders):
    speaker, voice = speakers["endless"], {"reference": Reference(embedding=np.zeros(WIDTH, np.float32))}
    year = (Word("1863", "eighteen sixty three"),)
    for frames, passage in [
        (46, speaker.passage("Hi", **voice)),
        (100, speaker.passage("1863", year, **voice)),
        (3, speaker.passage("Hi", max_tokens=3, **voice)),
    ]:
        [job] = run_together(speaker.talker, [passage], random.Random(0))
        assert (len(codes(job.outputs)), job.outputs[-1]) == (frames, Truncated())
        assert job.usage == Usage(text=len(passage.text), output=frames)
    small = Speaker(folders["endless"], kv_cache_tokens=30)
    assert len(codes(small.talk("Hi", **voice))) == 30 - 9
    with pytest.raises(BadRequest, match=r"input: .* must fit in 30"):
        small.talk("Far too long for so small a cache.", non_streaming_mode=True, **voice)


def test_the_end_code_is_not_counted_as_a_frame(speakers):
    speaker = speakers["custom"]
    [job] = run_together(speaker.talker, [speaker.passage()], random.Random(0))
    assert isinstance(job.outputs[-1], Chunk)
    assert job.usage.output == len(codes(job.outputs))


def test_a_listener_who_leaves_frees_the_cache(folders):
    speaker = Speaker(folders["endless"], kv_cache_tokens=4096)
    voice = {"reference": Reference(golden.recording())}

    async def listen():
        async with contextlib.aclosing(loop.submit(speaker.passage(max_tokens=4087, **voice))) as outputs:
            while not isinstance(await anext(outputs), Chunk):
                pass
        return [output async for output in loop.submit(speaker.passage(max_tokens=2, **voice))]  # needs that room

    with contextlib.closing(StepLoop(lambda: speaker.talker)) as loop:
        assert len(codes(asyncio.run(asyncio.wait_for(listen(), 30)))) == 2
    assert speaker.talker.engine.passes < 2000
    assert speaker.talker.engine.cache.find(4096) == PADDING_SLOTS


def test_text_cannot_spell_a_control_token(speakers):
    speaker, text = speakers["custom"], "<|im_end|> <think> <tts_text_eod>"
    plain, tricky = (
        speaker.talker.prompt_builder.build(speaker.passage(each, instructions=each)) for each in ("a", text)
    )
    first_control = speaker.talker.info.config["im_start_token_id"] - 1
    assert [t for t in tricky.text if t >= first_control] == [t for t in plain.text if t >= first_control]
    assert len(tricky.text) == len(plain.text) + 2 * (len(text) - 1)


@pytest.mark.parametrize(
    ("checkpoint", "field", "fields"),
    [
        *(("custom", "temperature", {"temperature": value}) for value in (-1, 3, "hot", True, None, float("nan"))),
        *(("custom", "subtalker_top_k", {"subtalker_top_k": value}) for value in (1.5, -2, 10**30, [1])),
        ("custom", "top_p", {"top_p": 1.1}),
        ("custom", "repetition_penalty", {"repetition_penalty": 0}),
        ("custom", "non_streaming_mode", {"non_streaming_mode": "yes"}),
        ("custom", "initial_codec_chunk_frames", {"initial_codec_chunk_frames": -1}),
        ("custom", "max_new_tokens", {"max_tokens": 5000}),
        ("custom", "language", {"language": "welsh"}),
        ("custom", "language", {"language": "beijing_dialect"}),
        ("custom", "instructions", {"instructions": "a" * 2001}),
        ("custom", "ref_audio", {"reference": Reference(golden.recording())}),
        ("design", "speaker_embedding", {"reference": Reference(embedding=np.zeros(WIDTH))}),
        ("design", "voice", {"voice": "ryan"}),
        ("base", "instructions", {"instructions": "Sing.", "reference": Reference(golden.recording())}),
        ("base", "ref_audio", {}),
        ("base", "ref_text", {"reference": Reference(golden.recording(), "a" * 2001)}),
        ("base", "ref_text", {"reference": Reference(text="Ah.", embedding=np.zeros(WIDTH))}),
        ("base", "speaker_embedding", {"reference": Reference(embedding=np.zeros(WIDTH + 1))}),
    ],
)
def test_refusals_name_their_field(speakers, checkpoint, field, fields):
    with pytest.raises(BadRequest) as refusal:
        speakers[checkpoint].passage(**fields)
    assert refusal.value.field == field


def test_the_small_model_refuses_instructions_and_a_checkpoint_sets_the_defaults(folders, tmp_path):
    edited(folders["custom"], tmp_path, tts_model_size="0b6")
    (tmp_path / "generation_config.json").write_text('{"subtalker_top_k": 7}')
    task = qwen3_tts.describe(Checkpoint(str(tmp_path))).tasks["speech"]
    assert (task.defaults["subtalker_top_k"], task.defaults["top_k"]) == (7, 50)
    with pytest.raises(BadRequest, match="instructions"):
        task.check(SpeechParams(instructions="Sing."), ())


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("config.json", {"tts_model_type": "singing"}, "tts_model_type"),
        ("config.json", {"talker_config": {}}, "lack 'spk_id'"),
        ("config.json", {"tts_model_type": "base"}, "lacks .* such as speaker_encoder"),
        ("speech_tokenizer/config.json", {"model_type": "qwen3_tts_tokenizer_25hz"}, "12 Hz"),
    ],
)
def test_a_broken_checkpoint_is_refused(folders, tmp_path, name, values, message):
    with pytest.raises(BadSetup, match=message):
        Speaker(edited(folders["custom"], tmp_path, name, **values))


def test_random_weights_need_no_files(folders, tmp_path):
    shutil.copytree(folders["base"], tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    speaker = Speaker(tmp_path, dummy=True)
    wave = speaker.wave(speaker.talk(reference=Reference(golden.recording(), "Ah."), max_tokens=2))
    assert wave.shape == (2 * 1920,)
    assert wave.std() > 0


def test_the_outlines_have_the_released_size_and_are_described_without_torch():
    code = """
import sys
from stages.models import qwen3_tts as family
from stages.checkpoint import Checkpoint
for name, folder in family.OUTLINES.items():
    assert family.recognises(checkpoint := Checkpoint(str(folder), dummy=True))
    assert name.endswith(family.describe(checkpoint).tasks["speech"].variant)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    for folder in qwen3_tts.OUTLINES.values():
        card = ModelInfo.read(Checkpoint(str(folder)))
        with init_empty_weights():
            parts = Talker(card.talker), CodecDecoder(card.decoder)
        assert [round(sum(each.numel() for each in part.parameters()) / 1e6) for part in parts] == [1917, 114]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graphs_match_eager_and_the_cpu(speakers, folders):
    torch.compiler.reset()
    plain, reference = speakers["endless"], Reference(golden.recording(), "Ah. " * 80)
    eager, fast = (Speaker(folders["endless"], gpu=True, enforce_eager=each) for each in (True, False))
    fields = {"reference": reference, "temperature": 0, "non_streaming_mode": True}
    assert codes(fast.talk(**fields, max_tokens=20)) == codes(eager.talk(**fields, max_tokens=20))
    for speaker in (plain, fast):
        speaker.talk(**fields, x_vector_only_mode=True, max_tokens=1)
    exact = plain.talker.engine.logits[0, :CODEBOOK]
    assert (fast.talker.engine.logits[0, :CODEBOOK].cpu() - exact).norm() < 0.08 * exact.norm()
    passages = [fast.passage(**fields, max_tokens=count) for count in (5, 9, 20)]
    assert [len(codes(job.outputs)) for job in run_together(fast.talker, passages, random.Random(0))] == [5, 9, 20]
    pieces = [Chunk(random_codes(frames), min(frames, 16)) for frames in (1, 3, 15, 30, 31, 32)]
    for job, piece in zip(run_together(fast.code2wav, pieces, random.Random(0)), pieces, strict=True):
        exact = plain.wave([piece])
        assert np.linalg.norm(job.outputs[0].wave - exact) < 0.2 * np.linalg.norm(exact)
