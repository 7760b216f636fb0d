"""The settings of a session and of one response, under OpenAI's names."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from stages.errors import BadRequest
from stages.requests.fields import Seed
from stages.tasks.realtime.events import Json, SessionError
from stages.tasks.realtime.formats import AudioFormat

DEFAULT_INSTRUCTIONS = "You are a voice assistant. Answer in one or two short sentences of plain spoken language."
MAX_TEXT = 2**20  # characters
EAGERNESS_MS = {"high": 350, "medium": 600, "auto": 600, "low": 1200}  # of silence that ends a turn
# The beta protocol had these at the top level. To ignore one would change what the client hears.
BETA_FIELDS = {
    "modalities": "output_modalities",
    "voice": "audio.output.voice",
    "speed": "audio.output.speed",
    "input_audio_format": "audio.input.format",
    "output_audio_format": "audio.output.format",
    "input_audio_transcription": "audio.input.transcription",
    "turn_detection": "audio.input.turn_detection",
    "max_response_output_tokens": "max_output_tokens",
}
NULL_IS_OFF = ("turn_detection", "transcription")  # null gives any other field its default
MERGED = ("audio", "input", "output", *NULL_IS_OFF)  # an update of one of these objects keeps the fields that it omits

Name = Annotated[str, Field(max_length=256)]
Text = Annotated[str, Field(max_length=MAX_TEXT)]
M = TypeVar("M", bound=BaseModel)


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class TurnDetection(Part):
    """`semantic_vad` also ends a turn by silence, and its `eagerness` says how long that is."""

    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=10_000)
    silence_duration_ms: int = Field(default=500, ge=0, le=10_000)
    eagerness: Literal["low", "medium", "high", "auto"] = "auto"
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: None = None  # the server never speaks unasked

    @property
    def silence_ms(self) -> int:
        return EAGERNESS_MS[self.eagerness] if self.type == "semantic_vad" else self.silence_duration_ms


class Transcription(Part):
    model: Name | None = None
    language: Name | None = None
    languages: list[Name] = Field(default=[], max_length=128)
    prompt: Text = ""
    keywords: list[Name] = Field(default=[], max_length=256)


class AudioInput(Part):
    format: AudioFormat = AudioFormat.model_validate({})
    transcription: Transcription | None = Transcription()  # None only turns its events off
    turn_detection: TurnDetection | None = TurnDetection()


class AudioOutput(Part):
    format: AudioFormat = AudioFormat.model_validate({})
    model: Name | None = None  # of a server that has several speech models
    voice: Name = "default"
    speed: float | None = Field(default=None, ge=0.25, le=4)

    @field_validator("voice", mode="before")
    @classmethod
    def _by_id(cls, voice: Any) -> Any:
        return voice.get("id", voice) if isinstance(voice, dict) else voice

    def task_fields(self) -> Json:
        voice = self.model_dump(exclude={"format"}, exclude_none=True)
        return voice | {"response_format": "pcm", "sample_rate": self.format.rate}


class Audio(Part):
    input: AudioInput = AudioInput()
    output: AudioOutput = AudioOutput()


class Retention(Part):
    type: Literal["retention_ratio"]
    retention_ratio: float = Field(ge=0, le=1)


class Settings(Part):
    type: Literal["realtime", "transcription"] = "realtime"
    model: Name | None = None
    output_modalities: list[Literal["text", "audio"]] = Field(default=["audio"], min_length=1, max_length=2)
    instructions: Text = DEFAULT_INSTRUCTIONS
    audio: Audio = Audio()
    tools: list[Json] = Field(default=[], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool | None = None
    max_output_tokens: Annotated[int, Field(ge=1, strict=True)] | Literal["inf"] = "inf"
    truncation: Literal["auto", "disabled"] | Retention = "auto"
    include: list[Literal["item.input_audio_transcription.logprobs"]] = Field(default=[], max_length=1)
    temperature: float | None = Field(default=None, ge=0, le=2)
    seed: Seed | None = None

    @property
    def speaks(self) -> bool:
        return "audio" in self.output_modalities

    def updated(self, given: Mapping[str, Any], field: str) -> tuple["Settings", list[str]]:
        """These settings with the given ones over them, and the names of the given ones that have no effect."""
        for name in given.keys() & BETA_FIELDS.keys():
            raise BadRequest(f"{field}.{name}", f"belongs to the beta protocol; use {BETA_FIELDS[name]}")
        if given.get("prompt"):
            raise BadRequest(f"{field}.prompt", "this server stores no prompts; use instructions")
        settings = checked(Settings, _merged(self.model_dump(), given), field)
        return settings, list(_unknown(given, settings.model_dump()))

    def shown(self) -> Json:
        """As a client is told them."""
        shown = self.model_dump(exclude_none=True)
        audio_input = dict.fromkeys(NULL_IS_OFF) | shown["audio"]["input"]
        if transcription := self.audio.input.transcription:  # pipecat fails on a field that it does not know
            audio_input["transcription"] = {"model": "default"} | transcription.model_dump(exclude_defaults=True)
        if detection := audio_input["turn_detection"]:
            del detection["silence_duration_ms" if detection["type"] == "semantic_vad" else "eagerness"]
        if self.type == "transcription":
            return {"type": self.type, "include": self.include, "audio": {"input": audio_input}}
        return shown | {"audio": shown["audio"] | {"input": audio_input}}

    def chat_fields(self) -> Json:
        """Those of the text task, less the messages."""
        fields = self.model_dump(include={"model", "temperature", "seed"})
        if self.max_output_tokens != "inf":
            fields["max_tokens"] = self.max_output_tokens
        if self.tools:
            fields |= {"tools": list(map(_as_in_chat, self.tools)), "parallel_tool_calls": self.parallel_tool_calls}
        choice = self.tool_choice
        return fields | {"tool_choice": choice if isinstance(choice, str) else _as_in_chat(choice)}


class ResponseOptions(Part):
    """What `response.create` takes besides the session's settings."""

    conversation: Literal["auto", "none"] = "auto"
    input: list[Json] | None = Field(default=None, max_length=4000)
    metadata: Annotated[dict[Name, Annotated[str, Field(max_length=512)]], Field(max_length=16)] | None = None


def checked(kind: type[M], given: Any, field: str) -> M:
    """An error names the whole path of the first bad value."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        first, path, value = error.errors()[0], [field], given
        for step in first["loc"]:  # which also names the branches of unions
            if (isinstance(value, list) and isinstance(step, int)) or (isinstance(value, dict) and step in value):
                path, value = [*path, str(step)], value[step]  # type: ignore[index]
        name = ".".join(filter(None, [*path, *[str(first["loc"][-1])] * (first["type"] == "missing")]))
        if first["type"] == "missing":
            raise SessionError(name, "is required", "missing_required_parameter") from None
        raise BadRequest(name, f"{first['msg'].removeprefix('Value error, ')}, got {first['input']!r:.60}") from None


def _merged(old: Mapping[str, Any], new: Mapping[str, Any]) -> Json:
    merged = dict(old)
    for name, value in new.items():
        if value is None and name not in NULL_IS_OFF:
            merged.pop(name, None)
        elif isinstance(value, dict) and name in (*MERGED, "format"):
            merged[name] = _merged((old.get(name) or {}) if name in MERGED else {}, value)
        else:
            merged[name] = value
    return merged


def _unknown(given: Mapping[str, Any], known: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        if name not in known and value is not None:
            yield name[:64]
        elif isinstance(value, dict) and isinstance(known[name], dict):
            yield from (f"{name}.{inner}" for inner in _unknown(value, known[name]))


def _as_in_chat(tool: Mapping[str, Any]) -> Json:
    """Chat nests what this protocol has beside `type`."""
    return {"type": tool.get("type", "function"), "function": {key: tool[key] for key in tool.keys() - {"type"}}}
