"""wav2vec2 models with a CTC head over letters, as forced aligners: audio and words --> aligner --> word times."""

from pathlib import Path

from stages.checkpoint import ROOT, Checkpoint
from stages.contract import Model, StageSpec
from stages.models.wav2vec2.alphabet import Alphabet
from stages.tasks.align import AlignTask

NAME = "wav2vec2 CTC"
OUTLINES: dict[str, Path] = {}
DEFAULT = "facebook/wav2vec2-base-960h"
STAGES = (StageSpec("aligner", "stages.models.wav2vec2.stage:AlignerStage", 0.05),)


def recognises(checkpoint: Checkpoint) -> bool:
    return "Wav2Vec2ForCTC" in (checkpoint.read("config.json", required=False).get("architectures") or ())


def describe(checkpoint: Checkpoint) -> Model:
    checkpoint.check_weights(ROOT)
    return Model(checkpoint, STAGES, align=AlignTask(sample_rate(checkpoint), Alphabet.of(checkpoint).check))


def sample_rate(checkpoint: Checkpoint) -> int:
    return int(checkpoint.read("preprocessor_config.json", required=False).get("sampling_rate", 16_000))
