"""Reads one word without regard to its neighbours, from left to right.

In the result, a capital that stands alone is the name of a letter.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

from stages.speech.english import table
from stages.speech.normalizer import capitals, dates, numbers, symbols, units
from stages.speech.normalizer.dates import DAY
from stages.speech.normalizer.numbers import EXPONENT, NUMBER, YEAR
from stages.speech.normalizer.symbols import ARROWS, OPERATORS, SYMBOLS
from stages.speech.normalizer.units import CURRENCY, MAGNITUDE, PRICE, RATE, UNIT, any_of

_SCRIPTS = "⁰¹²³⁴-⁻ⁿ₀-₉"
# The ranges add combining marks, which \w does not match.
LETTER = rf"(?:(?![{_SCRIPTS}])[^\W\d_]|[\u0300-\u036f\u0900-\u0eff](?<!\d))"
MONTH = any_of(dates.MONTH_NAMES)
URL_OR_EMAIL = re.compile(
    r"(?:https?://|www\.)\S+|[\w.+-]+@[\w-]+\.[\w.-]+|(?:[\w-]+\.)+(?:com|org|net|edu|gov|io|ai|dev|co|uk)(?:/\S*)?"
    r"|(?:~|\.\.?)?//?[a-zA-Z][\w.-]*/\S*"
)
URL_PART = re.compile(rf"{LETTER}+|\d+|.")
URL_SYMBOLS = table(". dot, / slash, - dash, _ underscore, : colon, # hash, ? question mark, ~ tilde")
DOTTED = re.compile(r"(?:[A-Za-z]\.)+[A-Za-z]")
PHONE = re.compile(
    r"(?:\+?\d{1,3}[-.]?)?\(?\d{3}(?:[-.]|\)-?)\d{3}[-.]\d{4}|\d{3}-(?!\d\d00)\d{4}|\d{5}-\d{4}|\+\d{7,}"
    r"|(?=.{9})\+?\d+(?:-\d+){2,}(?:-X)?"  # also an ISBN, or the number of a card or an account
)
DATE = re.compile(r"\d{4}-[01]?\d-[0-3]?\d|[0-3]?\d-[0-3]?\d-\d{4}")
COMPATIBLE = re.compile(f"[^{_SCRIPTS}″…]+")  # NFKC would turn 10⁶ into 106
VULGAR_FRACTION = re.compile("(\\d?)([¼-¾⅐-⅞])")
BUILT_FRACTION = re.compile("(\\d?)([⁰¹²³⁴-⁹]+[⁄/][₀-₉]+)")
RAISED_LETTERS = re.compile("(?<=[0-9a-z])(?!ˢᵗ|ⁿᵈ|ʳᵈ|ᵗʰ)[ˣʸᵃᵇᵏᵐᵗⁱ](?![ᵃ-ᶻʰ-ʸ])")  # but not an ordinal's ending
ENCLOSED_NUMBER = re.compile("[①-⒛⓪-⓿❶-➓㉑-㉟㊱-㊿]")
PLAIN_FORMS = str.maketrans({"’": "'", "ʼ": "'", "⁄": "/", "∕": "/", "\u2010": "-", "\u2012": "–", "º": "°"})
ANGLE_BRACKETS = re.compile(
    r"<(/?[^\W\d][^<>]*)>|^<+/?(?=[^\W\d]{2}|[aAI]$)|^>+(?=[^\W\d]{2})|(?<=[^-=<>])>+$|(?<=[a-z]{2})<(?=[A-Z])"
)


def canonical(word: str) -> str:
    """Rewrites the typographic variants of digits, signs and fractions in their plain forms."""
    if word.isascii():
        return word
    word = RAISED_LETTERS.sub(lambda found: "^" + found[0], re.sub("№|N[º°](?![A-Z])", "#", word))
    for fraction in (VULGAR_FRACTION, BUILT_FRACTION):
        word = fraction.sub(lambda found: f"{found[1]}{'&' * bool(found[1])}{_nfkc(found[2])}", word)
    word = ENCLOSED_NUMBER.sub(lambda found: f"({unicodedata.numeric(found[0]):.0f})", word.translate(PLAIN_FORMS))
    return COMPATIBLE.sub(lambda found: _nfkc(found[0]), word).translate(PLAIN_FORMS)


def _nfkc(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def read_word(word: str) -> str:
    """Returns the spoken form of a `canonical` word, or an empty string if it is silent."""
    if known := SYMBOLS.get(word) or ARROWS.get(word):
        return known
    if word.isascii() and not any(map(str.isalnum, word)):
        return "" if len(set(word)) < 2 or not set(word) <= set("+=<>%&$") else " ".join(map(symbols.name, word))
    word = ANGLE_BRACKETS.sub(lambda found: f" {found[1] or ''} ", word).strip()
    if URL_OR_EMAIL.fullmatch(word):
        parts = URL_PART.findall(re.sub(r"^https?://", "", word).rstrip("/"))
        return " ".join(URL_SYMBOLS.get(part) or _url_part(part) for part in parts)
    if PHONE.fullmatch(word) and not DATE.fullmatch(word):
        return "plus " * (word[0] == "+") + numbers.digits(word) + " X" * (word[-1] == "X")
    if DOTTED.fullmatch(word):
        return word.upper().replace(".", " ")
    return capitals.stutter(word) or _scan(word)


def read_signs(signs: str) -> str:
    """Reads the signs before a number, such as "~-"."""
    return " ".join("about" if sign == "~" else numbers.sign(sign) or symbols.name(sign) for sign in signs)


def _scan(word: str) -> str:
    said, at = [], 0
    while at < len(word):
        for pattern, speak in _COMPILED:
            found = pattern.match(word, at)
            if found and (spoken := speak if isinstance(speak, str) else speak(*found.groups())):
                said.append(spoken)
                at = found.end()
                break
        else:
            said.append(symbols.name(word[at]))
            at += 1
    return " ".join(" ".join(said).split())


def _url_part(part: str) -> str:
    short = part in ("io", "ai", "uk", "edu") or not re.search("[aeiouy]", part.lower())
    return capitals.spell(part) if part.isalpha() and part.isascii() and short else _scan(part)


def _money(
    sign: str, mark: str | None, amount: str, size: str | None = None, upper: str | None = None, top: str | None = None
) -> str:
    """Reads a sum or a range, such as $-12 or $5k-$10k. `size` and `top` are the magnitudes of its two ends."""
    if not (size or upper):
        return f"{numbers.sign(mark)} {units.money(sign, amount)}"
    if upper and not (size or top) and "." in amount + upper:
        return f"{numbers.sign(mark)} {units.money(sign, amount)} to {units.money(sign, upper)}"
    ends = [(amount, size), *([(upper, top)] if upper else [])]
    said = [f"{numbers.number(units.price(end))} {units.MAGNITUDES.get((big or '').lower(), '')}" for end, big in ends]
    return f"{numbers.sign(mark)} {' to '.join(said)} {units.currency(sign)}"


def _measure(amount: str, hyphen: str, unit: str) -> str:
    return f"{numbers.number(amount)} {units.unit(unit, plural=amount != '1' and not hyphen)}"


def _count(amount: str | None, name: str) -> str:
    return f"{numbers.number(amount.lstrip('0') or '0')} {units.inflect(name, plural=amount != '1')}" if amount else ""


def _duration(*amounts: str | None) -> str | None:
    said = list(map(_count, amounts, ("day", "hour", "minute", "second")))
    return " ".join(said) if sum(map(bool, said)) > 1 else None


def _angle(degrees: str, minutes: str, seconds: str | None, side: str | None) -> str:
    sides = {"N": "north", "S": "south", "E": "east", "W": "west"}
    amounts = map(_count, (degrees, minutes, seconds), ("degree", "minute", "second"))
    return " ".join([*amounts, sides.get(side or "", "")])


def _fraction(whole: str | None, top: str, bottom: str, unit: str | None) -> str | None:
    if not numbers.is_common_fraction(top, bottom) and not (whole and whole[-1] == "&"):
        return None
    said = f"{numbers.number(whole[:-1]) if whole else ''} {numbers.fraction(top, bottom, mixed=bool(whole))}"
    return f"{said} {units.unit(unit, plural=bool(whole))}" if unit else said


def _named_date(day: str, month: str, year: str | None) -> str:
    return dates.date(str(dates.MONTHS.index(dates.MONTH_NAMES[month]) + 1), day, year)


def _year_first_date(year: str, _: str, month: str, day: str) -> str | None:
    return dates.numeric_date(month, day, year) if int(month) <= 12 else None


def _year_last_date(first: str, _: str, second: str, year: str) -> str | None:
    return dates.numeric_date(first, second, year)


def _year_range(start: str, end: str) -> str | None:
    return f"{numbers.year(start)} to {numbers.pair(end)}" if int(end) > int(start[2:]) or end == "00" else None


def _superscript(base: str, exponent: str) -> str:
    """After a long word, it is more likely a footnote mark than an exponent."""
    is_long = len(base) > (1 if exponent == "¹" else 3)
    if is_long and exponent[0] not in "⁺⁻ⁿ" and not (exponent in "²³" and re.search("met..s?$|radius", base)):
        return f"{capitals.letters(base)} {numbers.number(exponent.translate(numbers.SUPERSCRIPTS))}"
    return f"{capitals.letters(base)} {numbers.power(exponent, of_number=False)}"


def _letters(text: str, ending: str | None) -> str:
    """Python counts some numerals as word characters, such as the Tamil ten."""
    if any(unicodedata.category(letter)[0] in "NSP" for letter in text + (ending or "").replace("'", "")):
        return " ".join(letter if letter.isalpha() else symbols.name(letter) for letter in text + (ending or ""))
    return capitals.letters(text, ending)


def _scientific(base: str, mark: str, exponent: str) -> str:
    return f"{numbers.number(base)} times ten {numbers.power(mark.strip('+') + exponent, of_number=True)}"


def _height(feet: str | None, inches: str | None) -> str:
    return f"{_count(feet, units.UNITS['ft'])} {_count(inches, units.UNITS['in'])}"


def _each_number(separator: str, between: str) -> Callable[[str], str]:
    return lambda text: between.join(map(numbers.number, text.split(separator)))


class Rule(NamedTuple):
    example: str  # a word in which the pattern matches
    pattern: str
    speak: str | Callable[..., str | None]  # a function is given the pattern's groups, and may decline with None


_GREEK = r"[\u0370-\u03ff\u1f00-\u1fff]"
_AFTER_OPERAND = r"(?:(?<=[\d)])|(?<=\b[a-zA-Z]))"
_AFTER_QUANTITY = r"(?:(?<=[\d%°])|(?<=\d[kMs])|(?<=\d[ap]m)|(?<=\d[snrt][tdh]))"
_AMOUNT = rf"(?:{CURRENCY})?\.?\d"
_SCALED = rf"({PRICE})(?:-?({MAGNITUDE}))?"

# At each position in a word, the first rule that matches is applied.
RULES = (
    # Money
    Rule("$10⁶", rf"({CURRENCY})({NUMBER}{EXPONENT})", lambda sign, size: f"{_scan(size)} {units.currency(sign)}"),
    Rule("$-5k-$10k", rf"({CURRENCY})\.??([-−–+])?{_SCALED}(?:[-–](?:\1)?{_SCALED})?", _money),
    Rule("3m€", rf"({PRICE})((?i:k|m|bn?))?({CURRENCY})(?![^\W_])", lambda n, size, sign: _money(sign, "", n, size)),
    Rule("50p", r"(?<![\d.])([1-9]\d?)p\b", lambda amount: _count(amount, units.COINS["pound"])),
    Rule("$(12)", rf"({CURRENCY})\(({PRICE})\)", lambda sign, amount: _money(sign, "-", amount)),
    Rule("$HOME", r"\$(?=[A-Za-z{(])", "dollar"),
    # Letters
    Rule("2x4", r"(?<=\d)x(?=\d)(?=[^=]*$)(?<!^0x)", "by"),
    Rule("2x", r"(?<=\d)x(?=\d|$)(?<!^0x)", "times"),
    Rule("v1.2", r"^[vV](?=\d+\.\d)|^v(?=\d)", "version"),
    Rule("AT&T", r"\b([A-Z]{2})(?=&[A-Z]\b)", capitals.spell),
    Rule("2024-01-15T10:30", r"(?<=\d)T(?=\d\d:)", "at"),
    Rule("Jan-21-2017", rf"({MONTH})-({DAY})-(\d{{4}})(?!\d)", lambda month, day, year: _named_date(day, month, year)),
    Rule("Δx", rf"(?<!{_GREEK})([Α-Ωα-ω])(?!{_GREEK})", symbols.name),
    Rule("x²", rf"([a-zA-Z]++)((?>{EXPONENT}))(?![⁺⁻])", _superscript),
    Rule("kΔ", r"([a-zA-Z]++)(?=[Α-Ωα-ω])", capitals.letters),
    Rule("don't", rf"({LETTER}+)((?:'{LETTER}+)+)?", _letters),
    # Dates and times
    Rule("2024-01-15", r"(\d{4})([-/.])(\d\d?)\2(\d\d?)(?!\d|\.\d)", _year_first_date),
    Rule("1/15/24", r"(?<![\d.])(\d\d?)([-/.])(\d\d?)\2(\d{4}|(?<=/)\d\d)(?![\d/]|\.\d)", _year_last_date),
    Rule("21-Jan-17", rf"({DAY})-({MONTH})(?:-(\d{{4}}|\d\d))?(?!\w)", _named_date),
    Rule("9:30pm", r"(1[0-2]|0?\d)(?:[:.]([0-5]\d))?(?::([0-5]\d))?([apAP])\.?[mM]\b", dates.time),
    Rule("17:00", r"(?<!\d:)([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d))?(?![.:]?\d)", dates.time),
    Rule("60:40", r"(\d\d):(\d\d)(?!\d|[.:,]\d)", lambda left, right: f"{numbers.number(left)} {numbers.pair(right)}"),
    Rule("1:23.45", r"(?:(\d\d?):)?(\d\d?):(\d\d\.\d+)", lambda *parts: _duration(None, *parts)),
    Rule("B-52s", r"(?<=[A-Z]-)(\d+)s\b", lambda model: numbers.plural(numbers.number(model))),
    Rule("1-800-FLOWERS", r"^(1-[89]\d\d)-(?=\d*-?[A-Z])", numbers.digits),
    Rule("1h30m", r"(?:(\d+)d)?(?:(\d+)h)?(?:(\d+)m(?:in)?)?(?:(\d+)s)?(?<=[dhmns])(?!\w)", _duration),
    Rule("1990s", rf"({YEAR}|[1-9]0)(?<=0)'?[sS]\b", lambda year: numbers.plural(numbers.year(year))),
    Rule("1990-95", rf"({YEAR})[-–/](\d\d)(?![\d/-]|[.,]\d)", _year_range),
    # Quantities
    Rule("40°26′46″N", rf"({NUMBER})°(\d\d?(?:\.\d+)?)['′](?:({NUMBER})(?:[\"″]|'')?)?([NSEW]\b)?", _angle),
    Rule("5'10", r"(\d\d?)['′]-?(\d\d?)(?![\d'′s])[\"″”]?", _height),
    Rule("12″", rf"({NUMBER})′|({NUMBER})″", _height),
    Rule("1-1/2in", rf"(?<![\d/])(\d+[-&])?(\d+)/(\d+)(?![\d/]|[.,]\d)(?:(?:st|nd|rd|th)s?\b|-?({UNIT}))?", _fraction),
    Rule("21st", rf"({NUMBER})(?i:st|nd|rd|th)\b", lambda amount: None if "." in amount else numbers.ordinal(amount)),
    Rule("7's", r"(\d+)'s\b", lambda amount: numbers.plural(read_word(amount))),
    Rule(
        "1e-5",
        r"(?<!\w)(\d(?:\.\d+)?)(?:e|E(?=[-−+])|(?<=\.\d)E|(?<=\.\d\d)E)([-−+]?)0?(\d{1,3})(?![\w-])",
        _scientific,
    ),
    Rule("1500-2000m", rf"({NUMBER})[-–](?={NUMBER}{UNIT})", lambda low: f"{numbers.number(low)} to"),
    Rule("5kg", rf"(?<![a-wyzA-Z])({NUMBER})(-?)(?!(?<=-)in\b)({UNIT})", _measure),
    Rule("10k", rf"({NUMBER})(k|M|bn|mn)\b", lambda n, size: f"{numbers.number(n)} {units.MAGNITUDES[size.lower()]}"),
    # Other numbers
    Rule("1-2-3", r"^(\d+(?:-\d+){2,})$", _each_number("-", " ")),
    Rule("1.000.000", r"([1-9]\d{0,2}(?:\.\d{3})+\.000)(?![.\d])", lambda n: numbers.number(n.replace(".", ","))),
    Rule("1.2.10", r"(\d+(?:\.\d+){2,})", _each_number(".", " point ")),
    Rule("1905¹", rf"^({YEAR})(?<!00)([¹²³⁴-⁹])$", lambda year, mark: f"{numbers.year(year)} {_scan(_nfkc(mark))}"),
    Rule("1863", rf"(?<![*^+=×÷])(?<!^[-−])({YEAR})(?!\d|[.,_']\d|[*^+=×÷{_SCRIPTS}])", numbers.year),
    Rule("1,200.5", f"({NUMBER})", numbers.number),
    Rule("10⁶", rf"(?<=\d)({EXPONENT})", lambda exponent: numbers.power(exponent, of_number=True)),
    Rule("(a+b)²", rf"(?:(?<=[)₀-₉])|(?<={_GREEK}))({EXPONENT})", lambda size: numbers.power(size, of_number=False)),
    Rule("101₂", r"(?<=\d)([₀-₉]+)", lambda index: f"sub {numbers.number(_nfkc(index))}"),
    Rule("H₂O", "([⁰¹²³⁴-⁹]+|[₀-₉]+)", lambda index: numbers.number(_nfkc(index))),
    Rule("Na⁺", "([⁺⁻ⁿ])", {"⁺": "plus", "⁻": "minus", "ⁿ": "N"}.get),
    # Signs
    Rule("a<=b", r"(<?(?:--?|=)>|[<>!=]=|\+/?-)", lambda sign: SYMBOLS.get(sign) or ARROWS.get(sign)),
    Rule("x=-5", rf"(?:^|(?<=[=(<>*^/×÷+≈~:,→−-]))[-–](?={_AMOUNT}|∞)|^-(?=[a-z]$)", "minus"),
    Rule("10-3=7", rf"{_AFTER_OPERAND}[-–](?=[\w(][^=+*^]*[=+*^].)", "minus"),
    Rule("n-1", r"(?<=\b[knxy])-(?=\d+$)", "minus"),
    Rule("10-20", rf"{_AFTER_QUANTITY}(?:[-–:~]|\.\.)(?=[-−]?{_AMOUNT})", "to"),
    Rule("x^2", r"(?<=[a-zA-Z)])(?:\^|\*\*)([23])(?!\d|\.\d)", lambda size: numbers.power(size, of_number=False)),
    Rule("2**8", r"(?<=[\w)])(\*\*|\^)(?=[-−\w({.])", OPERATORS.get),
    Rule("2*3", rf"{_AFTER_OPERAND}([*·✕✖➕➖➗]|//)(?=[-−\w(.])", OPERATORS.get),
    Rule("5★", r"(?<=\d)[★⭐]", "stars"),
    Rule("$9/month", f"({RATE})", lambda per: units.unit(per, plural=False) if per[2:] or per[1] in "hsLg" else None),
    Rule("120/80", r"(?<=\d)/(?=[-−(]?\d|[a-z]\b)|(?<=\))/(?=[\w(])|(?<=\b[a-z])/(?=[\d(])", "over"),
    Rule("1,5", r"(?<=\d),(?=\d\d?(?![\d,]))(?<!,\d,)(?<!,\d\d,)", "comma"),
    Rule("#1", r"#(?=\d+(?![a-fA-F\d]))", "number"),
    Rule("C#", r"(?<=\b[A-G])#", "sharp"),
    Rule("#news", r"#(?=\w)", "hash"),
    Rule("~5", r"~(?=\W?\d)", "about"),
    Rule("notes.txt", r"\.(?=[a-z]|[A-Z]{2})|(?<=\d)\.(?=\d)", "dot"),
    Rule("(°C)", r"(°[CF])\b", SYMBOLS.get),
)
_COMPILED = tuple((re.compile(rule.pattern), rule.speak) for rule in RULES)
