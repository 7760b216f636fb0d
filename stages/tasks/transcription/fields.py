"""The fields of a transcription or translation request."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from stages.requests.fields import Fields, Refused, Seed, option_value
from stages.speech.transcribing.cutting import Cutting

Text = Annotated[str, Field(max_length=4096)]


class ServerVad(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    type: Literal["server_vad"]
    threshold: float = Field(Cutting.threshold, ge=0, le=1)
    prefix_padding_ms: int = Field(round(1000 * Cutting.padding_s), ge=0, le=5000)
    silence_duration_ms: int = Field(round(1000 * Cutting.pause_s), ge=100, le=30_000)


class TranscriptionFields(Fields):
    """The task takes `file` out before it parses these."""

    ALIASES: ClassVar[Mapping[str, str]] = {**Fields.ALIASES, "max_completion_tokens": "max_tokens"}
    REFUSED: ClassVar[Refused] = {
        **dict.fromkeys(("known_speaker_names", "known_speaker_references", "hotwords", "vllm_xargs"), ()),
        **dict.fromkeys(("use_beam_search", "diarize"), (False, "false", "False")),
        **dict.fromkeys(
            ("n", "beam_size", "best_of", "top_p", "repetition_penalty", "length_penalty"), (1, "1", "1.0")
        ),
        **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty"), (0, "0", "0.0")),
        "top_k": (0, -1, "0", "-1"),
        "to_language": ("en",),
        "task": ("transcribe", "translate"),  # the task refuses these two where they ask for the other route
    }

    model: str | None = None
    language: Text | None = None
    languages: list[Text] = Field([], max_length=128)
    prompt: str | None = None
    keywords: list[Text] = Field([], max_length=256)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = Field([])
    include: list[Literal["logprobs"]] = Field([])
    temperature: float | None = Field(None, ge=0, le=1)
    seed: Seed | None = None
    stream: bool = False
    translate: bool = False  # into English; the route for translations sets it
    chunking_strategy: Literal["auto"] | ServerVad = "auto"
    vad_filter: bool = True  # False reads all of the recording, even where the voice detector hears no speech
    max_tokens: int | None = Field(None, ge=1)  # for each window
    ignore_eos: bool = False
    return_stage_metrics: bool = False

    @field_validator("languages", "keywords", "timestamp_granularities", "include", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("chunking_strategy", mode="before")
    @classmethod
    def _json_in_a_form(cls, value: Any) -> Any:
        return option_value(value, "chunking_strategy")

    @property
    def cutting(self) -> Cutting:
        if not isinstance(vad := self.chunking_strategy, ServerVad):
            return Cutting(skips_silence=self.vad_filter)
        return Cutting(vad.threshold, vad.prefix_padding_ms / 1000, vad.silence_duration_ms / 1000, self.vad_filter)
