"""The names that clients have for languages and voices."""

import re

LANGUAGES = {
    **{"en": "english", "zh": "chinese", "ja": "japanese", "ko": "korean", "de": "german", "fr": "french"},
    **{"ru": "russian", "pt": "portuguese", "es": "spanish", "it": "italian", "yue": "cantonese", "auto": None},
}
STOCK_VOICES = (
    *("default", "alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)


def language_named(language: str) -> str | None:
    """Takes English, en and en-US alike."""
    name = language.strip().lower()
    return LANGUAGES.get(re.split("[-_]", name)[0], name or None)
