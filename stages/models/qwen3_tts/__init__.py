"""Qwen3-TTS: talker --frames of codes--> code2wav --samples--> client."""

import functools
from pathlib import Path

from stages.checkpoint import ROOT, Checkpoint
from stages.contract import Model, StageSpec
from stages.models.qwen3_tts.model_info import CODEC, REFERENCE_RATE, ModelInfo
from stages.models.qwen3_tts.options import check, defaults
from stages.speech.flow import talk
from stages.tasks.speech import SpeechTask

NAME = "Qwen3-TTS"
OUTLINES = {
    f"Qwen/Qwen3-TTS-12Hz-1.7B-{variant}": Path(__file__).parent / "outline" / variant
    for variant in ("CustomVoice", "VoiceDesign", "Base")
}
STAGES = (
    StageSpec(
        "talker",
        "stages.models.qwen3_tts.talker:TalkerStage",
        10,
        ("max_num_seqs", "kv_cache_tokens"),
        realtime=True,
        defaults={"max_num_seqs": 64},  # a frame takes little longer for 64 streams than for one
    ),
    StageSpec("code2wav", "stages.models.qwen3_tts.code2wav:Code2WavStage", 2, realtime=True),
)
STOCK_VOICES = {
    **dict.fromkeys(("alloy", "coral", "nova"), "vivian"),
    **dict.fromkeys(("marin", "sage", "shimmer"), "serena"),
    **dict.fromkeys(("ash", "onyx", "verse"), "ryan"),
    **dict.fromkeys(("ballad", "cedar", "echo", "fable"), "aiden"),
}


def recognises(checkpoint: Checkpoint) -> bool:
    return checkpoint.read("config.json", required=False).get("model_type") == "qwen3_tts"


def describe(checkpoint: Checkpoint) -> Model:
    info = ModelInfo.read(checkpoint)
    checkpoint.read("tokenizer_config.json")
    for part in (ROOT, CODEC):
        checkpoint.check_weights(part)
    task = SpeechTask(
        talk=talk,
        check=functools.partial(check, info),
        voices=dict.fromkeys(info.speakers),
        stock_voices={stock: voice for stock, voice in STOCK_VOICES.items() if voice in info.speakers},
        defaults=defaults(info, checkpoint.read("generation_config.json", required=False)),
        passage_characters=600,
        reference_rate=REFERENCE_RATE if info.clones else None,
        variant=info.variant,
        takes_instructions=info.takes_instructions,
    )
    return Model(checkpoint, STAGES, speech=task)
