"""The messages that travel between the driver and a stage that answers in words."""

from dataclasses import dataclass
from typing import Literal

from stages.messages import Sampling

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Turn:
    role: str  # system, user or assistant
    content: str


@dataclass(frozen=True)
class TextRequest:
    """One answer to write."""

    turns: tuple[Turn, ...]
    seed: int
    sampling: Sampling
    max_tokens: int | None = None  # None leaves it to the stage, which knows how much room the prompt leaves
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class TextDelta:
    """What an answer has gained. Text may lag behind its tokens, and is never taken back."""

    text: str
    tokens: tuple[int, ...]
    finish_reason: FinishReason | None = None  # set on the last delta only
