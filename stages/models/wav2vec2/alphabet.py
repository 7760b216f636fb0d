"""A CTC checkpoint's character vocabulary, and the spelling of words in it."""

from collections.abc import Sequence
from dataclasses import dataclass

from stages.checkpoint import Checkpoint
from stages.errors import BadRequest, BadSetup
from stages.requests.speech import Word
from stages.speech.letters import fold

SPACE = "|"


@dataclass(frozen=True)
class Alphabet:
    ids: dict[str, int]  # by lower-case letter

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Alphabet":
        ids = {letter.lower(): index for letter, index in checkpoint.read("vocab.json").items() if len(letter) == 1}
        if SPACE not in ids:
            raise BadSetup(f"aligner: vocab.json in {checkpoint.source} is not one alphabet with {SPACE} between words")
        return cls(ids)

    def check(self, words: Sequence[Word], language: str | None) -> None:
        """A checkpoint does not name its language. One with no letters beyond A to Z is taken for English."""
        if language not in (None, "english") and all(map(str.isascii, self.ids)):
            raise BadRequest("language", f"the aligner gives word times in english only, not in {language}")
        for word in words:
            if any(letter.isalnum() and letter not in self.ids for letter in self._letters(word)):
                raise BadRequest("word_timestamps", f"the aligner's alphabet cannot spell {word.written!r}")

    def spell(self, word: Word) -> list[int]:
        """Returns the word's token ids. There is always at least one, so that every word is aligned."""
        letters = self._letters(word).replace(" ", SPACE)
        return [self.ids[letter] for letter in letters if letter in self.ids] or [self.ids[SPACE]]

    def _letters(self, word: Word) -> str:
        return "".join(letter if letter in self.ids else fold(letter) for letter in word.spoken.lower())
