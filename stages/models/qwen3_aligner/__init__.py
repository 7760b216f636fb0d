"""Qwen3-ForcedAligner: a passage's audio and words --> aligner --> each word's start and end."""

from collections.abc import Sequence
from pathlib import Path

from stages.checkpoint import ROOT, Checkpoint
from stages.contract import Model, StageSpec
from stages.errors import BadRequest, BadSetup
from stages.requests.speech import Word
from stages.tasks.align import AlignTask

NAME = "Qwen3-ForcedAligner"
RELEASED = "Qwen/Qwen3-ForcedAligner-0.6B-hf"
OUTLINES = {RELEASED: Path(__file__).parent / "outline"}
STAGES = (StageSpec("aligner", "stages.models.qwen3_aligner.stage:AlignerStage", 3),)
RATE = 16000
LANGUAGES = (
    *("cantonese", "chinese", "english", "french", "german", "italian"),
    *("japanese", "korean", "portuguese", "russian", "spanish"),
)


def recognises(checkpoint: Checkpoint) -> bool:
    config = checkpoint.read("config.json", required=False)
    original = "thinker_config" in config and "timestamp_token_id" in config
    return original or "Qwen3ASRForTokenClassification" in (config.get("architectures") or ())


def describe(checkpoint: Checkpoint) -> Model:
    if "thinker_config" in checkpoint.read("config.json"):
        raise BadSetup(f"model: {checkpoint.source} is not in transformers' layout; {RELEASED} is")
    checkpoint.read("tokenizer_config.json")
    checkpoint.check_weights(ROOT)
    return Model(checkpoint, STAGES, align=AlignTask(RATE, check))


def check(words: Sequence[Word], language: str | None) -> None:
    if language not in (None, "auto", *LANGUAGES):
        raise BadRequest("language", f"word timestamps need one of {', '.join(LANGUAGES)}; got {language!r}")
