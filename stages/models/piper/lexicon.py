"""Pronounces single English words in espeak's American phonemes, from the data files of gruut-lang-en."""

import base64
import contextlib
import sqlite3

import gruut_lang_en
import pycrfsuite

SHORTEST_STEM, LONGEST_COMPOUND = 4, 30
NEIGHBOURS = 3  # the G2P model's context, in letters on each side


class Lexicon:
    def __init__(self) -> None:
        folder = gruut_lang_en.get_lang_dir() / "espeak"
        with contextlib.closing(sqlite3.connect(f"{(folder / 'lexicon.db').as_uri()}?mode=ro", uri=True)) as database:
            query = "SELECT word, replace(phonemes, ' ', '') FROM word_phonemes WHERE pron_order = 0"
            self.known = {word: _undo_assimilation(word, sounds) for word, sounds in database.execute(query)}
        self.g2p = pycrfsuite.Tagger()
        self.g2p.open(str(folder / "g2p" / "model.crf"))

    def __getitem__(self, word: str) -> str:
        """Pronounces any word of lower-case letters and apostrophes."""
        if word not in self.known and word.endswith("'s"):
            return with_s(self[word[:-2]])
        return self.look_up(word) or self._compound(word) or self._predict(word.replace("'", ""))

    def look_up(self, word: str) -> str | None:
        if word not in self.known and word.endswith("s") and word[:-1] in self.known:
            return with_s(self.known[word[:-1]])
        return self.known.get(word)

    def _compound(self, word: str) -> str | None:
        for cut in range(len(word) - SHORTEST_STEM, SHORTEST_STEM - 1, -1) if len(word) < LONGEST_COMPOUND else ():
            if (head := self.known.get(word[:cut])) and (tail := self.look_up(word[cut:])):
                return head + tail.replace("ˈ", "ˌ")
        return None

    def _predict(self, word: str) -> str:
        letters = [base64.b64encode(letter.encode()).decode() for letter in word]
        rows = []
        for index in range(len(letters)):
            near = range(max(index - NEIGHBOURS, 0), min(index + NEIGHBOURS + 1, len(letters)))
            row = {f"grapheme{at - index:+}" if at != index else "grapheme": letters[at] for at in near}
            rows.append({**row, "bias": 1.0, "begin": index == 0, "end": index == len(letters) - 1})
        sounds = "".join(base64.b64decode(tag).decode() for tag in self.g2p.tag(rows))
        return sounds.replace("|", "").replace("_", "")


def _undo_assimilation(word: str, sounds: str) -> str:
    """Some entries end as they would before the word list's next word, such as "can" with "ng". This corrects them."""
    if sounds.endswith("ŋ") and word.endswith(("n", "ne")):
        return sounds[:-1] + "n"
    if sounds.endswith("ɾ"):
        return sounds[:-1] + "t"
    if word.endswith("a") and sounds.endswith(("ɚ", "ɹ")):
        return sounds.removesuffix("ɹ").replace("ɚ", "əɹ").removesuffix("ɹ")
    return sounds[:-1] if sounds.endswith("ɚɹ") else sounds


def with_s(sounds: str) -> str:
    """Adds the plural or possessive ending."""
    return sounds + ("ᵻz" if sounds.endswith(tuple("szʃʒ")) else "s" if sounds.endswith(tuple("ptkfθ")) else "z")
