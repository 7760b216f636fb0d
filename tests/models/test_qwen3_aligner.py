"""Qwen3-ForcedAligner on a tiny checkpoint, against transformers' own way from a transcript to times."""

import json

import numpy as np
import pytest
import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForTokenClassification, AutoProcessor

from stages.checkpoint import Checkpoint
from stages.errors import BadRequest, BadSetup
from stages.models import qwen3_aligner, qwen3_tts
from stages.models.qwen3_aligner import RATE
from stages.requests.speech import AlignRequest, Word
from tests.support.models.qwen3_tts_cases import recording
from tests.support.models.tiny_speech import load_aligner, save_qwen3_aligner

WAVE = recording()
SENTENCE = "no no no it was not at all what we had hoped for"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_qwen3_aligner(tmp_path_factory.mktemp("aligner"))


@pytest.fixture(scope="module")
def stage(folder):
    return load_aligner(folder)


def align(stage, *spoken, wave=WAVE, language=None):
    [times] = stage.run_alone(AlignRequest(wave, tuple(Word("?", each) for each in spoken), language))
    assert (times.dtype, times.shape) == (np.int32, (len(spoken), 2))
    return times.tolist()


@pytest.mark.parametrize(("text", "language"), [(SENTENCE, "english"), ("你 好 世 界 hello 再 见", "chinese")])
def test_times_are_those_of_transformers(folder, stage, text, language):
    processor, model = AutoProcessor.from_pretrained(folder), AutoModelForTokenClassification.from_pretrained(folder)
    inputs, lists = processor.prepare_forced_aligner_inputs(WAVE, text, language.title())
    with torch.no_grad():
        logits = model(**inputs).logits
    [timed] = processor.decode_forced_alignment(logits, inputs["input_ids"], lists, model.config.timestamp_token_id)
    theirs = [[round(1000 * word["start_time"]), round(1000 * word["end_time"])] for word in timed]
    with stage.model.score.register_forward_hook(lambda *call: torch.testing.assert_close(call[-1], logits)):
        assert align(stage, *text.split(), language=language) == theirs
    assert theirs[0] != theirs[-1]


def test_a_word_spans_its_parts_and_one_without_any_takes_no_time(stage):
    def count_markers(model, arguments, keywords, output):
        seen = (keywords["input_ids"] == model.config.timestamp_token_id).cumsum(1)
        output.logits = torch.nn.functional.one_hot(seen)

    with stage.model.register_forward_hook(count_markers, with_kwargs=True):
        times = align(stage, "-", "a", "three dollars fifty", "…", "你好")
    assert times == [[0, 0], [80, 160], [240, 640], [640, 640], [720, 960]]
    assert align(stage, "-") == [[0, 0]]


@pytest.mark.parametrize("samples", [0, 10, 9000])
def test_times_never_go_back_and_end_inside_the_clip(stage, samples):
    times = np.ravel(align(stage, *SENTENCE.split(), wave=WAVE[:samples]))
    assert (np.diff(times, prepend=0) >= 0).all()
    assert times[-1] == 1000 * samples // RATE


def test_a_word_cannot_spell_a_control_token(stage):
    assert align(stage, "a", "<timestamp>", "<|audio_pad|>") == align(stage, "a", "timestamp", "audiopad")


def test_refusals(folder, stage, tmp_path):
    with pytest.raises(BadRequest, match=r"language: .*'dutch'"):
        qwen3_aligner.describe(Checkpoint(str(folder))).tasks["align"].check((), "dutch")
    with pytest.raises(BadRequest, match="end at 400 s"):
        align(stage, "a", wave=np.zeros(401 * RATE, np.float32))
    (tmp_path / "config.json").write_text(json.dumps({"thinker_config": {}, "timestamp_token_id": 1}))
    assert qwen3_aligner.recognises(Checkpoint(str(tmp_path)))
    with pytest.raises(BadSetup, match=qwen3_aligner.RELEASED):
        qwen3_aligner.describe(Checkpoint(str(tmp_path)))


def test_the_outline_has_the_released_size():
    [outline] = qwen3_aligner.OUTLINES.values()
    assert qwen3_aligner.recognises(Checkpoint(str(outline)))
    assert not any(qwen3_aligner.recognises(Checkpoint(str(other))) for other in qwen3_tts.OUTLINES.values())
    with init_empty_weights():
        model = AutoModelForTokenClassification.from_config(AutoConfig.from_pretrained(outline))
    assert round(model.num_parameters() / 1e6) == 918


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_scores_as_the_cpu_does(folder):
    logits = []
    for each in (load_aligner(folder), load_aligner(folder, gpu=True)):
        each.model.score.register_forward_hook(lambda *call: logits.append(call[-1].float().cpu()))
        align(each, *SENTENCE.split())
    assert (logits[1] - logits[0]).norm() < 0.08 * logits[0].norm()
