"""Character helpers for models that support only one alphabet."""

import unicodedata

UNACCENTED = str.maketrans(
    {"æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "ð": "th", "þ": "th", "ı": "i", "’": "'"}
)


def fold(text: str) -> str:
    """Returns the text in lower case and without accents."""
    if text.isascii():
        return text.lower()
    letters = unicodedata.normalize("NFKD", text).casefold().translate(UNACCENTED)
    return "".join(letter for letter in letters if unicodedata.category(letter) not in ("Mn", "Lm"))


def script(letter: str) -> str:
    """Returns a letter's Unicode script, such as Latin or Cyrillic."""
    return unicodedata.name(letter, "unknown").split()[0].title()
