"""The fields that say how to speak, whichever route they come by."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, field_validator

from graph.media.audio_files import Format
from stages.contract import SpeechTask
from stages.errors import BadRequest
from stages.requests.fields import Fields, Seed, by_name, without_nulls
from stages.speech.flow import RATE
from stages.speech.names import language_named

MAX_INPUT = 4096
ALIASES = {"speaker": "voice", "extra_args": "extra_params", "max_tokens": "max_new_tokens"}
REFUSED = ("duration_seconds", "lora", "ambient_sound")  # they would change the sound, and no model honours them

Words = Annotated[str, Field(max_length=MAX_INPUT)]
# Real speaker embeddings stay far inside these bounds; huge ones would overflow in a talker.
Embedding = Annotated[list[Annotated[float, Field(ge=-1e4, le=1e4)]], Field(min_length=1, max_length=8192)]


class VoiceFields(Fields):
    model: str | None = None
    voice: Annotated[str, Field(max_length=256)] = "default"
    language: Annotated[str, Field(max_length=64)] | None = None
    instructions: Words = ""
    task_type: Literal["CustomVoice", "VoiceDesign", "Base"] | None = None
    ref_audio: Any = None
    ref_text: Words | None = None
    speaker_embedding: Embedding | None = None
    response_format: Format = "wav"
    sample_rate: Literal[8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000] = RATE  # type: ignore[assignment]
    speed: float = Field(1.0, ge=0.25, le=4)
    seed: Seed | None = None
    max_new_tokens: int | None = Field(None, ge=1)
    word_timestamps: bool = False
    extra_params: dict[str, Any] = Field({})

    @field_validator("voice", mode="before")
    @classmethod
    def _by_id(cls, voice: Any) -> Any:
        return voice.get("id", voice) if isinstance(voice, dict) else voice or "default"

    @field_validator("language")
    @classmethod
    def _by_name(cls, language: str) -> str | None:
        return language_named(language)

    @field_validator("response_format", mode="before")
    @classmethod
    def _any_spelling(cls, name: Any) -> Any:
        return name.lower().replace("pcm16", "pcm") if isinstance(name, str) else name


F = TypeVar("F", bound=VoiceFields)


def parse(kind: type[F], given: Mapping[str, Any], task: SpeechTask) -> tuple[F, list[str]]:
    """The checked fields, and the names of those that were ignored. A model's option may stand at the top level."""
    nested = without_nulls(given.get("extra_body", {}), "extra_body")
    items = [*given.items(), *nested.items(), *_reference(given.get("references")).items()]
    general = by_name((item for item in items if item[0] not in ("extra_body", "references")), ALIASES)
    extra = without_nulls(general.pop("extra_params", {}), "extra_params")
    options, ignored = dict(task.defaults), []
    values = {name: options.pop(name) for name in options.keys() & kind.model_fields.keys()}  # the operator's
    if general.get("voice") in ("", "default"):
        del general["voice"]
    for prefix, layer in (("", general), ("extra_params.", extra)):
        for name, value in layer.items():
            if name in REFUSED and value not in ("", [], {}):
                raise BadRequest(prefix + name, "would change the result, and this model cannot honour it")
            if name in kind.model_fields:
                values[name] = value
            elif name in options:
                options[name] = value
            else:
                ignored.append(prefix + name)
    return kind.checked({**values, "extra_params": options}), ignored


def _reference(references: Any) -> dict[str, Any]:
    match references:
        case None | []:
            return {}
        case [{"audio_path": audio} as only]:
            return without_nulls({"ref_audio": audio, "ref_text": only.get("text")}, "references")
    raise BadRequest("references", "must be a list of one object, with audio_path and text")
