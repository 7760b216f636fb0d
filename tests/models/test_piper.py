"""Piper's voices and its two stages, with the released weights."""

import dataclasses
import importlib.util
import json
import random
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from stages.errors import BadRequest, BadSetup
from stages.models import piper
from stages.models.piper import code2wav, files, talker
from stages.models.piper import files as piper_files
from stages.models.piper.english import pronounce
from stages.requests.speech import SpeechParams, Truncated
from tests.support.models.glm_stages import run_together
from tests.support.models.piper_stages import RATE, model, passage, run, speak, stages, words

pytestmark = pytest.mark.slow

TEXT = "In 1863, the old lighthouse keeper walked slowly down to the harbour and never came back."
QUIET = {"noise_scale": 0, "noise_w": 0, "sentence_silence": 0}


def add_voice(folder, name, **changes):
    """The default voice under another name, with these changes to its JSON."""
    checkpoint = model().checkpoint
    (folder / f"{name}.onnx").symlink_to(checkpoint.path(checkpoint.files[0]))
    (folder / f"{name}.onnx.json").write_text(json.dumps(checkpoint.read(checkpoint.files[1]) | changes))
    return folder / f"{name}.onnx"


@pytest.mark.parametrize("voice", ["ljspeech", "john"])
def test_the_stages_equal_the_uncut_model(voice):
    message = passage(TEXT, voice=voice, options=QUIET)
    ids = stages()[0].open(message).phonemes.ids
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    uncut = onnxruntime.InferenceSession(model().checkpoint.path(stages()[0].voices[voice].file), options)
    feeds = {"input": ids[None], "input_lengths": np.array([len(ids)]), "scales": np.array([0, 1, 0], np.float32)}
    np.testing.assert_allclose(speak(message)[0], uncut.run(None, feeds)[0].ravel(), atol=2e-5)


@pytest.mark.parametrize("speed", [1, 1.1])
def test_chunks_start_short_and_equal_whole_decoding(monkeypatch, speed):
    message = passage(TEXT, seed=3, speed=speed)
    windows = run(stages()[0], message).outputs
    chunks = [chunk for window in windows for chunk in run(stages()[1], window).outputs]
    assert len(chunks) > len(windows) > 2
    assert len(chunks[0].wave) < min(len(chunks[1].wave), RATE / 2)
    assert {chunk.rate for chunk in chunks} == {RATE}
    monkeypatch.setattr(talker, "FIRST_WINDOW", 10**6)
    monkeypatch.setattr(code2wav, "FIRST_CHUNK", 10**6)
    np.testing.assert_allclose(np.concatenate([chunk.wave for chunk in chunks]), speak(message)[0], atol=2e-5)


def test_the_costly_part_of_the_decoder_runs_on_little_context(monkeypatch):
    vocoder, steps = next(iter(stages()[1].models.values())), []
    monkeypatch.setattr(vocoder, "fine", lambda _, features: steps.append(features.shape[1]) or [features])
    vocoder.decode(np.zeros((192, 100), np.float32), range(30, 62), 0)
    assert vocoder.context > 10
    assert 32 < steps[0] / vocoder.coarse_steps < 35


def test_interleaved_runs_equal_solo_runs():
    cases = [("ljspeech", TEXT), ("john", "Good morning to you all."), ("john", "Is it far?"), ("ljspeech", "No.")]
    messages = [passage(text, voice=voice, seed=seed) for seed, (voice, text) in enumerate(cases)]
    talks = run_together(stages()[0], messages, random.Random(0))
    decodes = iter(run_together(stages()[1], [window for job in talks for window in job.outputs], random.Random(0)))
    for message, job in zip(messages, talks, strict=True):
        wave = np.concatenate([chunk.wave for _ in job.outputs for chunk in next(decodes).outputs])
        np.testing.assert_array_equal(wave, speak(message)[0])


def test_the_seed_and_the_index_decide_the_audio():
    cases = [(1, 0), (1, 0), (-1, 0), (-(2**63), 0), (1, 1)]
    first, again, *others = (speak(passage("Hello.", index, seed=seed))[0].tobytes() for seed, index in cases)
    assert first == again
    assert len({first, *others}) == 4


@pytest.mark.parametrize("speed", [0.25, 1.5, 4])
def test_length_follows_speed(speed):
    normal, changed = (speak(passage("Good morning to you.", speed=each))[0] for each in (1, speed))
    assert len(changed) * speed == pytest.approx(len(normal), rel=0.03)


def test_a_sentence_ends_in_silence():
    plain, paused = (speak(passage("Hello.", options={"sentence_silence": each}))[0] for each in (0, 0.5))
    np.testing.assert_array_equal(paused, np.pad(plain, (0, RATE // 2)))


def test_usage_and_the_length_limit():
    whole, cut = (run(stages()[0], passage("Good morning.", max_tokens=limit)) for limit in (5000, 20))
    assert whole.usage.output == sum(len(window.frames) for window in whole.outputs) > 20
    assert (cut.usage.text, cut.usage.output) == (len(whole.phonemes.ids), 20)
    assert cut.outputs[1:] == [Truncated()]


@pytest.mark.parametrize(
    ("text", "british", "sounds"),
    [
        ("the hot water", False, "ðə hˈɑːt wˈɔːɾɚ"),
        ("the hot water", True, "ðə hˈɒt wˈɔːtə"),
        ("the old car is here", True, "ðɪ ˈəʊld kˈɑːɹ ɪz hˈiə"),
        ("So: A plan A", False, "sˌoʊ ɐ plˈæn ˈeɪ"),
        ("you can use it", False, "juː kæn jˈuːz ɪt"),
        ("we read, have read", False, "wiː ɹˈiːd hæv ɹˈɛd"),
        ("Zoë's NVMe", False, "zˈoʊiz ˈɛn vˈiː ˈɛm ˈiː"),
        ("blorfing stagegraph", False, "blˈɔːɹfɪŋ stˈeɪdʒɡɹˌæf"),
    ],
)
def test_phonemes(text, british, sounds):
    assert " ".join(pronounce(words(text), stages()[0].phonemizer.lexicon, british=british)) == sounds


@pytest.mark.parametrize(
    ("field", "params", "text"),
    [
        ("language", SpeechParams(language="french"), ""),
        ("instructions", SpeechParams(instructions="whisper"), ""),
        ("input", SpeechParams(), "Say привет"),
        ("input", SpeechParams(), "你好"),
        *(("noise_w", SpeechParams(options={"noise_w": bad}), "") for bad in ("1", True, -1, 9, float("nan"), [])),
    ],
)
def test_what_a_voice_cannot_do_is_refused(field, params, text):
    task = model().tasks["speech"]
    task.check(SpeechParams("john", "english", options=task.defaults), words("Ærø's café, 5 μm"))
    with pytest.raises(BadRequest) as caught:
        task.check(params, words(text))
    assert caught.value.field == field


def test_the_default_voices_come_from_the_cache_when_offline(monkeypatch):
    task = model().tasks["speech"]
    assert task.voices == {"ljspeech": "english", "john": "english"}
    assert (task.stock_voices["alloy"], task.stock_voices["onyx"]) == ("ljspeech", "john")

    def unreachable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(files, "get_hf_file_metadata", unreachable)
    assert piper_files.find("rhasspy/piper-voices") == model().checkpoint
    with pytest.raises(BadSetup, match=r"did not give en_US-nobody-low\.onnx"):
        piper_files.find("en_US-nobody-low")


def test_voices_on_disk(tmp_path):
    assert [piper_files.find(name) for name in (str(tmp_path), "org/model", "stagegraph-demo")] == [None] * 3
    single = add_voice(tmp_path, "Mine")
    add_voice(tmp_path, "en_GB-choir-low", speaker_id_map={"Alto": 0, "Bass": 1})
    checkpoint = piper_files.find(str(tmp_path))
    assert piper.recognises(checkpoint)
    assert not piper.recognises(dataclasses.replace(checkpoint, files=()))
    assert list(piper.describe(checkpoint).tasks["speech"].voices) == ["mine", "choir", "choir-alto", "choir-bass"]
    assert list(piper.describe(piper_files.find(str(single))).tasks["speech"].voices) == ["mine"]


@pytest.mark.parametrize(("size", "cause"), [(10**6, "cut short"), (0, "not a Piper voice"), (None, "cannot read")])
def test_a_damaged_voice_is_refused(tmp_path, size, cause):
    path = add_voice(tmp_path, "broken")
    content = path.read_bytes()
    path.unlink()
    if size is not None:
        path.write_bytes(content[:size])
    with pytest.raises(BadSetup, match=cause):
        piper_files.find(str(tmp_path))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"espeak": {"voice": "de"}, "language": {}}, r"pip install 'stagegraph\[espeak\]'"),
        ({"phoneme_type": "pinyin"}, "not espeak's"),
        ({"audio": {}}, "lacks 'sample_rate'"),
    ],
)
def test_an_unusable_voice_is_refused(tmp_path, monkeypatch, changes, cause):
    checkpoint = piper_files.find(str(add_voice(tmp_path, "other", **changes)))
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(BadSetup, match=cause):
        piper.describe(checkpoint)


def test_imports_stay_light():
    code = """if True:
        import sys, stages.models.piper, stages.models.wav2vec2, stages.speech.sentences
        assert not {"onnx", "onnxruntime"} & set(sys.modules)
        import stages.models.piper.talker, stages.models.piper.code2wav
        assert "torch" not in sys.modules
    """
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
