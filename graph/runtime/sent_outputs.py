"""What a stream has already passed on, against which each later try of its call is compared."""

import dataclasses
from typing import Any

import numpy as np

from stages.text_messages import TextDelta


class Diverged(Exception):
    """A try has given something other than what was passed on."""


class SentOutputs:
    """Text is compared token by token, since the borders of its deltas depend on the batch."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._tokens: list[int] = []
        self._text, self._finished = "", False
        self.begin_try()

    def begin_try(self) -> None:
        self._items_seen = self._tokens_seen = self._characters_seen = 0

    def unsent(self, item: Any) -> list[Any]:
        """The part of this try's next output that is new, if any."""
        if isinstance(item, TextDelta):
            return [] if self._finished else self._unsent_text(item)
        index, self._items_seen = self._items_seen, self._items_seen + 1
        if index == len(self._items):
            self._items.append(item)
            return [item]
        if not _same(item, self._items[index]):
            raise Diverged
        return []

    def continuation(self, message: Any) -> Any | None:
        """A message whose answer begins with the tokens that were sent, unless this one was that or cannot be."""
        tokens = tuple(self._tokens)
        if self._items or getattr(message, "sent_tokens", tokens) == tokens:
            return None
        return dataclasses.replace(message, sent_tokens=tokens)

    def _unsent_text(self, delta: TextDelta) -> list[TextDelta]:
        tokens = tuple(self._tokens[self._tokens_seen : self._tokens_seen + len(delta.tokens)])
        text = self._text[self._characters_seen : self._characters_seen + len(delta.text)]
        self._tokens_seen += len(delta.tokens)
        self._characters_seen += len(delta.text)
        agrees = tuple(delta.tokens[: len(tokens)]) == tokens and delta.text.startswith(text)
        behind = self._tokens_seen < len(self._tokens) or self._characters_seen < len(self._text)
        if not agrees or (behind and delta.finish_reason):
            raise Diverged
        new = TextDelta(delta.text[len(text) :], delta.tokens[len(tokens) :], delta.finish_reason)
        self._tokens += new.tokens
        self._text, self._finished = self._text + new.text, new.finish_reason is not None
        return [new] if new.tokens or new.text or new.finish_reason else []


def _same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if dataclasses.is_dataclass(one):
        return all(_same(getattr(one, part.name), getattr(other, part.name)) for part in dataclasses.fields(one))
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)
