"""The names that clients have for languages and voices."""

import re

from stages.contract import SpeechTask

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


def has_voice(task: SpeechTask, name: str) -> bool:
    return name.casefold() in (*STOCK_VOICES, *map(str.casefold, task.voices))


def voice_named(task: SpeechTask, name: str) -> str | None:
    """The model's own name for it, or else its default."""
    own = {voice.casefold(): voice for voice in task.voices}
    return (task.stock_voices | own).get(name.casefold(), next(iter(task.voices), None))
