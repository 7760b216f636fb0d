"""The messages that travel between the driver and a stage that answers in words."""

from dataclasses import dataclass, field
from typing import Any, Literal

from stages.messages import Pixels, Sampling
from stages.requests.video import Clip

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class ChatMessage:
    role: str  # system, user or assistant
    content: str
    parts: tuple[str | Pixels | Clip, ...] = ()  # if it has pictures or videos: all of its content, in order


@dataclass(frozen=True)
class TextRequest:
    """One answer to write."""

    messages: tuple[ChatMessage, ...]
    seed: int
    sampling: Sampling
    max_tokens: int | None = None  # None leaves it to the stage, which knows how much room the prompt leaves
    stop: tuple[str, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    ignore_eos: bool = False  # an end token is still counted and not shown, but ends nothing
    sent_tokens: tuple[int, ...] = ()  # of a lost try; the answer begins with them, and so do its deltas


@dataclass(frozen=True)
class TextDelta:
    """What an answer has gained. Text may lag behind its tokens, and is never taken back."""

    text: str
    tokens: tuple[int, ...]
    finish_reason: FinishReason | None = None  # set on the last delta only
