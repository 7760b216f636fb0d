"""The wav2vec2 aligner, against brute force and against the synthesiser's own durations."""

import itertools
import json
import shutil

import numpy as np
import pytest
from scipy.signal import resample_poly

from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.core.step_loop import load_stage
from stages.errors import BadRequest
from stages.models import wav2vec2
from stages.models.wav2vec2 import stage
from stages.models.wav2vec2.viterbi import best_path, frames_needed
from stages.requests.speech import AlignRequest
from tests.support.models.piper_stages import RATE, passage, speak, words

pytestmark = pytest.mark.slow

TEXTS = (
    "No no no, Dr. Smith paid $3.50 in 1863.",
    "The FBI's café closed at 9:30, and nobody knew why.",
    "Could you tell me where the nearest station is?",
)


@pytest.fixture(scope="module")
def model():
    checkpoint = Checkpoint.find(wav2vec2.DEFAULT)
    assert wav2vec2.recognises(checkpoint)
    return wav2vec2.describe(checkpoint)


@pytest.fixture(scope="module")
def aligner(model):
    return load_stage(model.stages[0], StageOptions(model.checkpoint))


def align(aligner, wave, said):
    """The times, which must be in order and inside the clip."""
    (times,) = aligner.run_alone(AlignRequest(resample_poly(wave, 16_000, RATE) if len(wave) else wave, said))
    assert (times.shape, times.dtype) == ((len(said), 2), np.int32)
    assert (np.diff([0, *times.ravel(), 1000 * len(wave) / RATE + 0.1]) >= 0).all()
    return times


@pytest.mark.parametrize("seed", range(20))
def test_viterbi_equals_brute_force(seed):
    rng = np.random.default_rng(seed)
    tokens = rng.integers(1, 3, rng.integers(1, 4)).tolist()
    scores = rng.standard_normal((frames_needed(tokens) + rng.integers(3), 3)).astype(np.float32)
    spellings = [
        labels
        for labels in itertools.product(range(3), repeat=len(scores))
        if [label for label, _ in itertools.groupby(labels) if label] == tokens
    ]
    best = max(spellings, key=lambda labels: scores[range(len(scores)), labels].sum())
    assert tuple(tokens[state // 2] if state % 2 else 0 for state in best_path(scores, tokens, 0)) == best


@pytest.mark.parametrize("speed", [1, 1.5])
def test_times_match_the_synthesisers(aligner, speed):
    errors = []
    for text in TEXTS:
        wave, truth = speak(passage(text, speed=speed))
        errors.extend(abs(align(aligner, wave, words(text)) - truth))
    assert (np.mean(errors, 0) < [40, 60]).all()
    assert (np.max(errors, 0) < [150, 250]).all()


def test_a_long_clip_is_heard_in_windows(aligner, monkeypatch):
    monkeypatch.setattr(stage, "WINDOW", 60)
    wave, truth = speak(passage(TEXTS[2]))
    assert abs(align(aligner, wave, words(TEXTS[2])) - truth)[:, 0].mean() < 40


@pytest.mark.parametrize("samples", [0, 1, 300, 5000, None])
def test_audio_too_short_for_its_text(aligner, samples):
    wave = speak(passage(TEXTS[0], speed=4))[0][:samples]
    assert align(aligner, wave, words(TEXTS[0]))[-1, 1] >= 500 * len(wave) // RATE


def test_what_the_aligner_lacks_is_refused(model):
    model.tasks["align"].check(words("Ærø's café & 12"), "english")
    for field, said, language in [
        ("language", (), "german"),
        ("word_timestamps", words("привет"), None),
        ("word_timestamps", words("12", english=False), None),
    ]:
        with pytest.raises(BadRequest) as caught:
            model.tasks["align"].check(said, language)
        assert caught.value.field == field


def test_dummy_weights(model, tmp_path):
    shutil.copy(model.checkpoint.path("vocab.json"), tmp_path)
    config = model.checkpoint.read("config.json") | {"num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    dummy = wav2vec2.describe(Checkpoint.find(str(tmp_path), dummy=True))
    noise = np.random.default_rng(0).standard_normal(RATE, np.float32)
    assert align(load_stage(dummy.stages[0], StageOptions(dummy.checkpoint)), noise, words("one two"))[1, 0] > 0


def test_on_a_cpu_the_model_does_not_run_before_its_first_request(aligner, monkeypatch):
    monkeypatch.setattr(stage.Network, "forward", lambda *_: pytest.fail("that reads all of its weights into memory"))
    aligner.warm_up()
