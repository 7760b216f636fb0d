"""The fields of a speech request."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from stages.errors import BadRequest
from stages.requests.fields import Fields, Refused, Seed, by_name, without_nulls
from stages.speech.encoding import Format
from stages.speech.flow import RATE
from stages.speech.names import normalize_language

MAX_INPUT = 4096

Text = Annotated[str, Field(max_length=MAX_INPUT)]
# Real speaker embeddings stay far inside these bounds; huge ones would overflow in a talker.
Embedding = Annotated[list[Annotated[float, Field(ge=-1e4, le=1e4)]], Field(min_length=1, max_length=8192)]


class VoiceFields(Fields):
    """How to speak. The speech route, the speech socket and a spoken chat answer share these."""

    ALIASES: ClassVar[Mapping[str, str]] = {**Fields.ALIASES, "speaker": "voice", "max_tokens": "max_new_tokens"}
    REFUSED: ClassVar[Refused] = dict.fromkeys(("duration_seconds", "lora", "ambient_sound"), ())

    model: str | None = None
    voice: Annotated[str, Field(max_length=256)] = "default"
    language: Annotated[str, Field(max_length=64)] | None = None
    instructions: Text = ""
    task_type: Literal["CustomVoice", "VoiceDesign", "Base"] | None = None
    ref_audio: Any = None
    ref_text: Text | None = None
    speaker_embedding: Embedding | None = None
    response_format: Format = "wav"
    sample_rate: Literal[8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000] = RATE  # type: ignore[assignment]
    speed: float = Field(1.0, ge=0.25, le=4)
    seed: Seed | None = None
    max_new_tokens: int | None = Field(None, ge=1)
    word_timestamps: bool = False
    extra_params: dict[str, Any] = Field({})

    @classmethod
    def flatten(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """`references` is another way to give `ref_audio` and `ref_text`."""
        general = super().flatten(given)
        reference = _reference(general.pop("references", None))
        return by_name([*general.items(), *reference.items()], {})

    @field_validator("voice", mode="before")
    @classmethod
    def _by_id(cls, voice: Any) -> Any:
        return voice.get("id", voice) if isinstance(voice, dict) else voice or "default"

    @field_validator("language")
    @classmethod
    def _by_name(cls, language: str) -> str | None:
        return normalize_language(language)

    @field_validator("response_format", mode="before")
    @classmethod
    def _any_spelling(cls, name: Any) -> Any:
        return name.lower().replace("pcm16", "pcm") if isinstance(name, str) else name


class SpeechFields(VoiceFields):
    input: Text
    stream: bool = False
    stream_format: Literal["audio", "sse"] | None = None
    return_stage_metrics: bool = False

    @property
    def wants_events(self) -> bool:
        return self.stream_format == "sse" or (self.stream and not self.stream_format)


def _reference(references: Any) -> dict[str, Any]:
    match references:
        case None | []:
            return {}
        case [{"audio_path": audio} as only]:
            return without_nulls({"ref_audio": audio, "ref_text": only.get("text")}, "references")
    raise BadRequest("references", "must be a list of one object, with audio_path and text")
