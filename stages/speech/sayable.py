"""Drops the characters that a voice cannot pronounce, for streamed text whose request can no longer be rejected."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from stages.errors import BadRequest
from stages.requests.speech import Sentence, Word

Check = Callable[[Sequence[Word]], None]  # raises BadRequest for words that a model cannot take


def accepts(check: Check, *words: Word) -> bool:
    try:
        check(words)
    except BadRequest:
        return False
    return True


def sayable(sentence: Sentence, check: Check) -> Sentence | None:
    """Returns the sentence without the characters that `check` rejects, or None if no word is left."""
    if accepts(check, *sentence.words):
        return sentence
    words: list[Word] = []
    text, rest = "", sentence.text
    for word in sentence.words:
        before, _, rest = rest.partition(word.written)
        text += before
        if not accepts(check, word):
            refused = {letter for letter in word.spoken + word.written if not accepts(check, Word(letter, letter))}
            word = Word(_without(word.written, refused), _without(word.spoken, refused), word.pause)
        if any(map(str.isalnum, word.spoken)) and accepts(check, word):
            words.append(word)
            text += word.written
        elif words and word.pause:
            words[-1] = replace(words[-1], pause=word.pause)
    return Sentence(" ".join((text + rest).split()), tuple(words)) if words else None


def _without(text: str, refused: set[str]) -> str:
    runs = itertools.groupby(text, lambda letter: letter.isspace() or letter in refused)
    return " ".join("".join(run) for dropped, run in runs if not dropped)
