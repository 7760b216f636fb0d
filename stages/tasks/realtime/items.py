"""The items of a conversation: messages, tool calls and their results."""

import asyncio
import binascii
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from stages.errors import BadRequest
from stages.outputs import Event
from stages.requests.speech import Samples
from stages.tasks.realtime.events import Json, new_id
from stages.tasks.realtime.formats import AudioFormat
from stages.tasks.realtime.settings import MAX_TEXT, Name, Part, Text, checked
from stages.tasks.realtime.spoken import SpokenText
from stages.text.generation import renamed_fields
from stages.text.tools import read_tool_turns

Id = Annotated[str, Field(min_length=1, max_length=256)]
TEXT_TYPES = {"system": "input_text", "user": "input_text", "assistant": "output_text"}
AUDIO_TYPES = ("input_audio", "output_audio")
OBJECT_BYTES, PART_BYTES = 500, 50  # roughly, for an item or a report, and for a part, without their strings


@dataclass(slots=True)
class Content:
    type: str
    text: str = ""  # or the transcript, since no audio is kept

    def json(self) -> Json:
        return {"type": self.type} | ({"transcript": self.text or None} if self.is_audio else {"text": self.text})

    @property
    def is_audio(self) -> bool:
        return self.type in AUDIO_TYPES


@dataclass(eq=False)
class Item:
    type: str
    id: str = field(default_factory=lambda: new_id("item"))
    status: str = "completed"
    role: str = ""
    content: list[Content] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str = ""
    spoken: SpokenText | None = None  # of an answer that this session has spoken
    transcribing: list[asyncio.Task[None]] = field(default_factory=list)
    failure: Json | None = None  # the error of its transcription; the exception would keep the audio in memory
    reported_in_conversation: bool = False  # a response in the conversation has failed with that error
    reported_out_of_band: bool = False  # a response outside it has
    reports: list[Event] = field(default_factory=list)  # of the stages that transcribed it
    is_truncated: bool = False
    is_dropped: bool = False  # from the prompt, which had outgrown the model's context

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if part.text)

    @property
    def size(self) -> int:
        return sum(len(part.text) + 1 for part in self.content) + len(self.arguments) + len(self.output)

    @property
    def nbytes(self) -> int:
        strings = self.id, self.call_id, self.name, self.arguments, self.output, *(part.text for part in self.content)
        objects = OBJECT_BYTES * (1 + len(self.reports)) + PART_BYTES * len(self.content)
        return objects + sum(map(sys.getsizeof, strings)) + (self.spoken.nbytes if self.spoken else 0)

    def json(self) -> Json:
        head = {"id": self.id, "object": "realtime.item", "type": self.type, "status": self.status}
        if self.type == "message":
            return head | {"role": self.role, "content": [part.json() for part in self.content]}
        if self.type == "function_call":
            return head | {"call_id": self.call_id, "name": self.name, "arguments": self.arguments}
        return head | {"call_id": self.call_id, "output": self.output}

    def tool_call(self) -> Json:
        """As a chat message holds it."""
        return {"id": self.call_id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class ContentFields(Part):
    type: Literal["input_text", "output_text", "text", "input_audio", "output_audio"]
    text: Text | None = None
    transcript: Text | None = None
    audio: str | None = None


class ItemFields(Part):
    type: Literal["message", "function_call", "function_call_output"]
    id: Id | None = None
    role: Literal["system", "user", "assistant"] | None = None
    content: list[ContentFields] | None = Field(None, max_length=256)
    call_id: Id | None = None
    name: Name | None = None
    arguments: Text | None = None
    output: Text | None = None


REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


def read_item(given: Mapping[str, Any], name: str, audio_format: AudioFormat) -> tuple[Item, dict[int, Samples]]:
    """A client's item, and the audio that has yet to be transcribed, by its place in the content."""
    fields = checked(ItemFields, given, name)
    for required in REQUIRED[fields.type]:
        if getattr(fields, required) is None:
            raise BadRequest(f"{name}.{required}", f"is required in a {fields.type} item")
    item, audio = Item(**fields.model_dump(include={"type", "id", *REQUIRED[fields.type]}, exclude_none=True)), {}
    if item.type == "function_call":
        item.call_id = fields.call_id or new_id("call")
        with renamed_fields({"messages": name}):
            read_tool_turns([{"role": "assistant", "tool_calls": [item.tool_call()]}])
    item.content = []
    for index, part in enumerate((fields.content or []) if item.type == "message" else []):
        place = f"{name}.content.{index}"
        content = Content(part.type, part.transcript or "")
        if not content.is_audio:
            if part.text is None:
                raise BadRequest(f"{place}.text", "is required")
            content = Content(TEXT_TYPES[item.role], part.text)
        elif part.audio and not part.transcript:
            if len(data := from_base64(part.audio, f"{place}.audio")) % audio_format.sample_bytes:
                raise BadRequest(f"{place}.audio", f"must be whole 16-bit samples, got {len(data)} bytes")
            audio[index] = Samples(audio_format.decode(data), audio_format.rate)
        item.content.append(content)
    if item.size > 2 * MAX_TEXT:
        raise BadRequest(f"{name}.content", f"may have at most {2 * MAX_TEXT:,} characters")
    return item, audio


def from_base64(text: str, name: str) -> bytes:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError as error:
        raise BadRequest(name, f"must be base64 ({error})") from None
