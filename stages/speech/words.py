"""English text normalisation: expands numbers, dates, units and abbreviations into spoken words.

In the result, a capital that stands alone is the name of a letter.
"""

import re
import unicodedata
from collections.abc import Callable

from stages.speech import english as en
from stages.speech import numbers

N = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)*"
YEAR = r"(?:1[1-9]|20)\d\d"
CURRENCY = "[$€£¥₹]"
UNIT = "|".join(map(re.escape, sorted(en.UNITS, key=len, reverse=True)))
LETTER = r"(?:[^\W\d_]|[\u0300-\u036f\u0900-\u0eff])"  # the ranges add combining marks, which \w does not match
AMOUNT = re.compile(rf"(?:US|[~≈+−-])?({CURRENCY})?({N})(?:[-–]{CURRENCY}?{N})?")
URL_OR_EMAIL = re.compile(
    r"(?:https?://|www\.)\S+|[\w.+-]+@[\w-]+\.[\w.-]+|(?:[\w-]+\.)+(?:com|org|net|edu|gov|io|ai|dev|co|uk)(?:/\S*)?"
)
URL_PART = re.compile(rf"{LETTER}+|\d+|.")
DOTTED = re.compile(r"(?:[A-Za-z]\.)+[A-Za-z]")
PHONE = re.compile(r"(?:\+?\d{1,3}[-.])?\(?\d{3}[-.)]-?\d{3}[-.]\d{4}|\d{3}-(?!\d\d00)\d{4}|\d{3}-\d\d-\d{4}|\+\d{7,}")
DAY = re.compile(r"0?([1-9]|[12]\d|3[01])(?:st|nd|rd|th)?")
ROMAN = re.compile(r"(?=.)X{0,3}(?:IX|IV|V?I{0,3})")
CAMEL_CASE_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
VULGAR_FRACTION = re.compile("(\\d?)([¼-¾⅐-⅞])")
MERIDIEM = ("am", "pm", "a.m", "p.m")
SPECIAL = frozenset((*en.PREFIX_ABBREVIATIONS, *en.TITLES, *en.SUFFIX_ABBREVIATIONS, *en.SHORTHAND, *en.UNITS)) | {
    *en.NUMBER_PREFIXES,
    *en.SYMBOLS,
    *numbers.SCALES,
}


def verbalize(word: str, before: str = "", after: str = "", *, dotted: bool = False) -> str:
    """Returns the spoken form of a word, or an empty string if it is silent.

    `before` and `after` are the adjacent words, unless a pause comes between. `dotted` means that a full stop follows.
    """
    plain = word.isalpha() and (word[1:].islower() or word in ("a", "A") or not any(map(str.isascii, word)))
    if plain and word not in SPECIAL and not before[-1:].isdecimal():
        return word
    if not word.isascii():
        word = VULGAR_FRACTION.sub(lambda found: f"{found[1]}&{found[2]}" if found[1] else found[2], word)
        word = unicodedata.normalize("NFKC", word).replace("’", "'").replace("⁄", "/").replace("\u2010", "-")
    said = (
        _expand_abbreviation(word, before, after, dotted) or _in_context(word, before, after) or _without_context(word)
    )
    return " ".join(said.split())


def is_street_suffix(word: str, before: str) -> bool:
    """Whether "St" or "Dr" follows a street's name."""
    named = before.istitle() and before not in en.SENTENCE_STARTERS
    return word in en.STREET_SUFFIXES and (named or (before[:1].isdecimal() and before[-1].isalpha()))


def _expand_abbreviation(word: str, before: str, after: str, dotted: bool) -> str | None:
    if is_street_suffix(word, before) and not after[:1].isupper():
        return en.STREET_SUFFIXES[word]
    if dotted and after[:1].isdecimal() and word in en.NUMBER_PREFIXES:
        return en.NUMBER_PREFIXES[word]
    if word in en.MONTH_NAMES and not (dotted or after[:1].isdecimal() or before[:1].isdecimal()):
        return word  # Jan may be a person
    if dotted and word in en.TITLES:
        return en.TITLES[word]
    return en.PREFIX_ABBREVIATIONS.get(word) or en.SUFFIX_ABBREVIATIONS.get(word) or en.SHORTHAND.get(word)


def _in_context(word: str, before: str, after: str) -> str | None:
    if amount := AMOUNT.fullmatch(before):
        if word in numbers.SCALES and amount[1]:
            return f"{word} {_unit(en.UNITS[amount[1]], '')}"
        if word in en.UNITS:
            return _unit(en.UNITS[word], before)
    if before[-1:].isdecimal():
        if word.lower() in MERIDIEM:
            return f"{word[0].upper()} M"
        if word in en.OPERATORS and after[:1].isdecimal():
            return en.OPERATORS[word]
    if AMOUNT.fullmatch(word) and after in numbers.SCALES:
        return _without_context(re.sub(f"US|{CURRENCY}", "", word))
    if word.isdecimal() and (after in en.UNITS or PHONE.fullmatch(f"{word}-{after}")):
        return numbers.number(word) if after in en.UNITS else numbers.digits(word)
    if word.endswith(":00") and after.lower() in MERIDIEM:
        return _without_context(word[:-3])
    if day := DAY.fullmatch(word):
        if before in en.MONTH_NAMES:
            return numbers.ordinal(day[1])
        if after in en.MONTH_NAMES:
            return f"{'' if before.lower() == 'the' else 'the'} {numbers.ordinal(day[1])} of"
    if ROMAN.fullmatch(word):
        if before.lower() in en.ROMAN_NUMERAL_CUES and (len(word) > 1 or before.istitle()):
            return numbers.cardinal(numbers.roman(word))
        if len(word) > 1 and before.istitle() and before not in en.SENTENCE_STARTERS:
            return f"the {numbers.ordinal(str(numbers.roman(word)))}"
    all_caps_context = any(
        len(other) > 1 and other.isupper() and not _is_spelled_out(other) for other in (before, after)
    )
    return (
        word.lower() if all_caps_context and word.isalpha() and len(word) > 1 and re.search("[AEIOU]", word) else None
    )


def _without_context(word: str) -> str:
    if word in en.SYMBOLS:
        return en.SYMBOLS[word]
    if URL_OR_EMAIL.fullmatch(word):
        parts = URL_PART.findall(re.sub(r"^https?://", "", word).rstrip("/"))
        return " ".join(en.URL_SYMBOLS.get(part) or _url_part(part) for part in parts)
    if PHONE.fullmatch(word):
        return ("plus " if word[0] == "+" else "") + numbers.digits(word)
    if DOTTED.fullmatch(word):
        return word.upper().replace(".", " ")
    if not any(map(str.isalnum, word)):
        return ""
    said, at = [], 0
    while at < len(word):
        for pattern, speak in RULES:
            if found := pattern.match(word, at):
                said.append(speak(*found.groups()))
                at = found.end()
                break
        else:
            said.append(en.SYMBOLS.get(word[at], ""))
            at += 1
    return " ".join(said)


def _url_part(part: str) -> str:
    short = part in ("io", "ai", "uk", "edu") or not re.search("[aeiouy]", part.lower())
    return _letters(part) if part.isalpha() and part.isascii() and short else _without_context(part)


def _letters(text: str) -> str:
    return " ".join(text.upper())


def _is_spelled_out(text: str) -> bool:
    if not text.isascii() or not text.isalpha():
        return False
    if not text.isupper():
        return not re.search("[aeiouy]|^(?:h?m+|sh+|ps+t|br+|gr+|nth)$", text.lower())
    return text in en.INITIALISMS or not re.search("[AEIOUY]", text) or (len(text) < 4 and text not in en.SHORT_WORDS)


def _name(text: str, ending: str | None) -> str:
    """Verbalises a run of letters: a word, an acronym, or several of them joined in camel case."""
    if text[-1] == "s" and len(text) > 2 and text[:-1].isupper():
        text, ending = text[:-1], "'s"
    parts = [text] if text.startswith(("Mc", "Mac")) else CAMEL_CASE_BREAK.split(text)
    lone = len(parts) == 1 and len(text) == 1 and ending  # as in I'm
    return " ".join(_letters(part) if _is_spelled_out(part) and not lone else part for part in parts) + (ending or "")


def _unit(name: str, amount: str) -> str:
    one, _, many = name.partition("/")
    first, space, rest = one.partition(" ")
    return one if amount.lstrip("-−") == "1" else many or f"{first}s{space}{rest}"


def _money(sign: str, amount: str, upper: str | None, magnitude: str | None) -> str:
    if upper or magnitude:
        span = numbers.number(amount) + (f" to {numbers.number(upper)}" if upper else "")
        return f"{span} {en.MAGNITUDES.get(magnitude or '', '')} {_unit(en.UNITS[sign], '')}"
    whole, _, cents = amount.partition(".")
    if len(cents) != 2 or sign not in en.COINS:
        return f"{numbers.number(amount)} {_unit(en.UNITS[sign], amount)}"
    notes = f"{numbers.number(whole)} {_unit(en.UNITS[sign], whole)}"
    coins = f"{numbers.cardinal(int(cents))} {_unit(en.COINS[sign], str(int(cents)))}"
    return notes if not int(cents) else coins if whole == "0" else f"{notes} and {coins}"


def _time(hour: str, minute: str | None, second: str | None = None, half: str | None = None) -> str:
    on_the_hour = "" if half else "o'clock" if 0 < int(hour) < 13 else "hundred"
    said = f"{numbers.cardinal(int(hour))} {numbers.pair(minute) if minute and int(minute) else on_the_hour}"
    if second and int(second):
        said += f" and {numbers.cardinal(int(second))} {_unit('second', str(int(second)))}"
    return f"{said} {half.upper()} M" if half else said


def _date(month: str, day: str, year: str) -> str:
    if int(month) > 12:
        month, day = day, month
    if not (1 <= int(month) <= 12 and 1 <= int(day) <= 31):
        return " ".join(map(numbers.number, (month, day, year)))
    said = numbers.year(year) if len(year) == 4 else numbers.pair(year)
    return f"{en.MONTHS[int(month) - 1]} {numbers.ordinal(str(int(day)))} {said}"


def _rule(pattern: str, speak: Callable[..., str]) -> tuple[re.Pattern[str], Callable[..., str]]:
    return re.compile(pattern), speak


# At each position in a word, the first rule that matches is applied: its function is called with the pattern's groups.
RULES = (
    _rule(rf"(?:US)?({CURRENCY})({N})(?:[-–]{CURRENCY}?({N}))?(bn|[kKmMBT])?(?![a-z])", _money),
    _rule(r"(?<=\d)x(?=\d|$)", lambda: "times"),
    _rule(r"^v(?=\d)", lambda: "version"),
    _rule(rf"({LETTER}+)((?:'{LETTER}+)+)?", _name),
    _rule(r"(\d{4})-(\d\d)-(\d\d)(?!\d)", lambda year, month, day: _date(month, day, year)),
    _rule(r"(\d\d?)/(\d\d?)/(\d{4}|\d\d)(?!\d)", _date),
    _rule(r"(\d\d?)(?::([0-5]\d))?()([apAP])\.?[mM]\b", _time),
    _rule(r"([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?!\d)", _time),
    _rule(r"([1-9])/(10|16|[2-9])(?![\d/])", numbers.fraction),
    _rule(rf"({N})(?:st|nd|rd|th)\b", numbers.ordinal),
    _rule(rf"({YEAR}|[2-9]0)(?<=0)'?s\b", numbers.decade),
    _rule(rf"({N})-?({UNIT})(?!\w)", lambda amount, unit: f"{numbers.number(amount)} {_unit(en.UNITS[unit], amount)}"),
    _rule(rf"({N})(k|M|bn)\b", lambda amount, size: f"{numbers.number(amount)} {en.MAGNITUDES[size]}"),
    _rule(rf"({YEAR})(?!\d|[.,]\d)", numbers.year),
    _rule(r"(\d+(?:\.\d+){2,})", lambda version: " point ".join(map(numbers.number, version.split(".")))),
    _rule(rf"({N}|(?<!\w)\.\d+)", numbers.number),
    _rule(rf"^[-–](?={CURRENCY}|\.?\d)", lambda: "minus"),
    _rule(rf"(?:(?<=[\d%])|(?<=\d[ap]m))[-–:](?={CURRENCY}|\d)", lambda: "to"),
    _rule(r"(?<=\d)([*^])(?=\d)", en.OPERATORS.__getitem__),
    _rule(r"/(?=(?:second|minute|hour|day|week|month|year|night|person)$)", lambda: "per"),
    _rule(r"(?<=\d)/(?=\d)", lambda: "over"),
    _rule(r"#(?=\d)", lambda: "number"),
    _rule(r"~(?=\W?\d)", lambda: "about"),
    _rule(r"\.(?=[a-z]|[A-Z]{2})", lambda: "dot"),
    _rule(r"([<>!=]=)", en.SYMBOLS.__getitem__),
)
