"""Turns tokens into text as they come, and ends it at a stop string. Text that has been taken never changes."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"  # what a tokenizer makes of a character whose other bytes are still to come


class Transcript:
    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str] = ()) -> None:
        self.decode, self.stops = decode, stops
        self.stopped = False
        # A token's spelling can depend on the one before it, as a leading space does.
        self._context: list[int] = []
        self._unread: list[int] = []
        self._text = ""  # read and not yet taken

    def add(self, token: int) -> None:
        self._unread.append(token)
        self._read(final=False)

    def take(self, *, final: bool) -> str:
        """The new text. Until the end, it leaves out a tail that may yet grow into a stop string."""
        if final:
            self._read(final=True)
        text = self._text
        tails = (size for stop in self.stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        cut = len(text) - (0 if final else max(tails, default=0))
        self._text = text[cut:]
        return text[:cut]

    def _read(self, *, final: bool) -> None:
        new = self.decode(self._context + self._unread)[len(self.decode(self._context)) :]
        if not new or (new.endswith(INCOMPLETE) and not final):
            return
        self._context, self._unread = self._unread, []
        self._text += new
        if found := [at for stop in self.stops if (at := self._text.find(stop)) >= 0]:
            self._text, self.stopped = self._text[: min(found)], True
