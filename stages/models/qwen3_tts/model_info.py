"""What a checkpoint's configs say about it. Imports no torch."""

import math
from dataclasses import dataclass
from typing import Any

from stages.checkpoint import Checkpoint
from stages.errors import BadSetup

CODEC = "speech_tokenizer"  # the folder of the codec, which turns audio into codes and back
REFERENCE_RATE = 24000
VARIANTS = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}


@dataclass(frozen=True)
class ModelInfo:
    config: dict[str, Any]
    codec: dict[str, Any]
    variant: str
    speakers: dict[str, int]  # this and `languages` map names to ids in the talker's codec vocabulary
    languages: dict[str, int]
    dialects: dict[str, str]  # by speaker: the entry of `languages` that stands in for Chinese
    width: int  # the talker's hidden size, which is also a speaker embedding's
    groups: int  # codes in a frame
    hop: int  # samples in a frame

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "ModelInfo":
        config, codec = checkpoint.read("config.json"), checkpoint.read(f"{CODEC}/config.json")
        if codec.get("model_type") != "qwen3_tts_tokenizer_12hz":
            raise BadSetup(f"model: {checkpoint.source} has codec {codec.get('model_type')!r}, not the 12 Hz one")
        if (kind := config.get("tts_model_type")) not in VARIANTS:
            raise BadSetup(f"model: tts_model_type of {checkpoint.source} is {kind!r}, not {' or '.join(VARIANTS)}")
        try:
            talker, decoder = config["talker_config"], codec["decoder_config"]
            return cls(
                config,
                codec,
                VARIANTS[kind],
                speakers=_by_name(talker["spk_id"]) if kind == "custom_voice" else {},
                languages=_by_name(talker["codec_language_id"]),
                dialects=_by_name(talker.get("spk_is_dialect") or {}),
                width=talker["hidden_size"],
                groups=talker["num_code_groups"],
                hop=math.prod([*decoder["upsampling_ratios"], *decoder["upsample_rates"]]),
            )
        except KeyError as error:
            raise BadSetup(f"model: the configs of {checkpoint.source} lack {error}") from None

    @property
    def talker(self) -> dict[str, Any]:
        return self.config["talker_config"]

    @property
    def decoder(self) -> dict[str, Any]:
        return self.codec["decoder_config"]

    @property
    def frame_s(self) -> float:
        return self.hop / self.codec["output_sample_rate"]

    @property
    def clones(self) -> bool:
        return self.variant == "Base"

    @property
    def takes_instructions(self) -> bool:
        return not self.clones and self.config.get("tts_model_size") != "0b6"


def _by_name(table: dict[str, Any]) -> dict[str, Any]:
    return {name.lower(): value for name, value in table.items() if value is not False}
