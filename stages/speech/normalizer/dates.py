"""Dates, years, decades and times of day."""

import re

from stages.speech.english import DETERMINERS, PREPOSITIONS, table, word_set
from stages.speech.normalizer import numbers
from stages.speech.normalizer.context import Context, Reading
from stages.speech.normalizer.symbols import LABELS

MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
MONTH_NAMES = {name: month for month in MONTHS for name in (month, month[:3])} | {"Sept": "September"}
MONTH_NAMES |= {name.upper(): month for name, month in MONTH_NAMES.items()}
WEEKDAYS = table(
    """Mon Monday, Tue Tuesday, Tues Tuesday, Wed Wednesday, Thu Thursday, Thur Thursday, Thurs Thursday, Fri Friday,
    Sat Saturday, Sun Sunday"""
)
DAY = r"(?:0?[1-9]|[12]\d|3[01])"
DAYS = re.compile(rf"({DAY})(?:st|nd|rd|th)?(?:[-–]({DAY})(?:st|nd|rd|th)?)?", re.IGNORECASE)
MERIDIEM = re.compile(r"([ap])\.?m", re.IGNORECASE)
CLOCK = re.compile(r"(?:(.*\d)[-–])?(0?[1-9]|1[0-2])(?:[:.]([0-5]\d))?(?::([0-5]\d))?")
DATE_CUES = word_set("on due dated until till since by") | {day.lower() for day in (*WEEKDAYS, *WEEKDAYS.values())}
DECADE_CUES = word_set("the his her their my your our early late mid low high upper lower")
BEFORE_DURATION = word_set("for after every within wait about around takes took take lasts lasted in under over than")
AFTER_DURATION = word_set(
    "later earlier ago left remaining long timeout delay interval intervals each per faster slower pause clip latency"
)
ABOUT_TIME = word_set(
    """time timeout timer delay latency duration interval period elapsed runtime length wait waits waited waiting took
    takes lasted lasts sleep pause hold rest"""
)
AFTER_DECADE = word_set("music fashion style movies films")
SCRIPTURE = word_set(
    """Genesis Exodus Leviticus Numbers Deuteronomy Joshua Judges Samuel Kings Chronicles Job Psalm Psalms Proverbs
    Ecclesiastes Isaiah Jeremiah Ezekiel Daniel Micah Matthew Mark Luke John Acts Romans Corinthians Galatians Ephesians
    Philippians Colossians Timothy Hebrews James Peter Revelation Quran Surah
    Gen Exod Lev Num Deut Josh Sam Ps Prov Eccl Isa Jer Ezek Dan Matt Rom Cor Gal Eph Phil Col Thess Tim Heb Pet Rev"""
)


def time(hour: str, minute: str | None, second: str | None = None, half: str | None = None) -> str:
    """`half` is the first letter of "am" or "pm", or an empty string if that is the next word."""
    on_the_hour = "" if half is not None else "o'clock" if 0 < int(hour) < 13 else "hundred"
    said = f"{numbers.cardinal(int(hour))} {numbers.pair(minute) if minute and int(minute) else on_the_hour}"
    if second and int(second):
        said += f" and {numbers.cardinal(int(second))} second{'s' * (int(second) != 1)}"
    return f"{said} {half.upper()} M" if half else said.strip()


def date(month: str | None, day: str | None, year: str | None) -> str:
    """Spells out a date whose month is a number from 1 to 12."""
    said = [MONTHS[int(month) - 1] if month else "", numbers.ordinal(day) if day else ""]
    return " ".join([*said, (numbers.pair if len(year) == 2 else numbers.year)(year) if year else ""]).strip()


def numeric_date(first: str, second: str, year: str | None) -> str | None:
    """The month comes first, unless only the second number can be one."""
    month, day = (second, first) if int(first) > 12 else (first, second)
    return date(month, day, year) if 1 <= int(month) <= 12 and 1 <= int(day) <= 31 else None


def short_date(word: str) -> str | None:
    """The reading of a month and a day such as "3/14", if the word can be one."""
    found = re.fullmatch(r"(\d\d?)/(\d\d?)", word)
    return numeric_date(found[1], found[2], None) if found and word != "24/7" else None


def read_day(context: Context) -> Reading:
    if not (days := DAYS.fullmatch(context.word)):
        return None
    said = " to ".join(numbers.ordinal(day) for day in days.groups() if day)
    before = context.before()
    if before in MONTH_NAMES and not DAYS.fullmatch(context.before(2)):
        return [said]
    if context.after() in MONTH_NAMES and before.lower() not in LABELS:
        return [f"{'' if before.lower() == 'the' else 'the'} {said} of"]
    return None


def read_short_date(context: Context) -> Reading:
    """Reads "on 3/14" as a date, and leaves "on 3/4 of them" a fraction."""
    if context.at(-1).word.lower() not in DATE_CUES or not (said := short_date(context.word)):
        return None
    if numbers.is_common_fraction(*context.word.split("/")) and (
        context.before().lower() == "by" or context.after() not in ("", "at", "and", "from", "in", "for", "we", "I")
    ):
        return None
    return [said]


def read_clock(context: Context) -> Reading:
    """Reads a time together with the "am" or "p.m." that follows it."""
    if not (clock := CLOCK.fullmatch(context.word)):
        return None
    start = CLOCK.fullmatch(clock[1] or "")
    if clock[1] and (not start or start[1]):
        return None
    said = (f"{time(start[2], start[3], start[4], '')} to " if start else "") + time(clock[2], clock[3], clock[4], "")
    if half := MERIDIEM.fullmatch(after := context.after()):
        return [said, f"{half[1].upper()} M"]
    return [said] if after == "o'clock" or (after in ("A", "P") and context.after_dot(1) == "M") else None


def read_colon(context: Context) -> Reading:
    """Reads a ratio or a verse that looks like a time."""
    if not re.fullmatch(r"\d+:\d+(?:[-–:]\d+)*", context.word):
        return None
    spoken = [numbers.number(part) if part.isdecimal() else part for part in re.split(r"(\D)", context.word)]
    if context.at(-1).word in SCRIPTURE and context.at(-1).trail in ("", ".") and not re.search(r":0", context.word):
        return [" ".join("" if part == ":" else "to" if part in "-–" else part for part in spoken)]
    cues = {"ratio", "scale", "odds", "dilution"}
    if cues & {context.before(1).lower(), context.before(2).lower()} or context.after() in cues:
        return [" to ".join(spoken[::2])]
    return None


def read_decade(context: Context) -> Reading:
    """Tells "in her 30s" from "30s later", and reads "'05"."""
    word, has_apostrophe = context.word, context.token.lead[-1:] in ("'", "’", "‘")
    if re.fullmatch(r"’\d\d", word) or (has_apostrophe and re.fullmatch(r"0\d", word)):
        return [numbers.pair(word[-2:])]
    if not re.fullmatch(r"[1-9]0s", word):
        return None
    before = context.before().lower()
    if re.fullmatch("[a-z]+[A-Z][a-z]+", context.before()):  # as in "iPhone 10s"
        return [f"{numbers.number(word[:-1])} S"]
    is_seconds = not has_apostrophe and (
        context.after() in AFTER_DURATION
        or before in ("a", "an")
        or (before in BEFORE_DURATION and context.after() not in AFTER_DECADE)
        or (before not in DECADE_CUES | DETERMINERS and _ends_phrase(context) and not _follows_plural(context))
    )
    said = numbers.number(word[:-1])
    if before in DECADE_CUES - {"the"} or not is_seconds:
        return [numbers.plural(said)]
    return [f"{said} second{'s' * (before not in DETERMINERS)}"]


def _ends_phrase(context: Context) -> bool:
    return context.after() in PREPOSITIONS or not context.after()


def _follows_plural(context: Context) -> bool:
    return any(re.fullmatch(r"\W?\d+'?s", context.at(back).word) for back in (-1, -2)) and not is_duration(context)


def is_duration(context: Context) -> bool:
    """Whether a neighbour shows that a word such as "5s" is in seconds. The cue may stand before a whole list."""
    back = -1
    while re.fullmatch(r"\d+s|and|or|to", context.at(back).word):
        back -= 1
    nearest = context.at(back).word.lower()
    if nearest in BEFORE_DURATION or re.fullmatch(r"\d+(?:h|m|min)", nearest):
        return True
    is_about_time = any(context.at(back - more).word.lower() in ABOUT_TIME for more in range(3))
    is_named = re.search("[A-Z]", context.before()) and nearest not in ABOUT_TIME
    return (is_about_time and not is_named and nearest != "the") or context.after() in AFTER_DURATION


def read_early_year(context: Context) -> Reading:
    """Reads 1066 as a year only where a word says that it is one."""
    if not re.fullmatch(r"10\d\d", context.word):
        return None
    is_year = any(context.at(back).word in MONTH_NAMES for back in (-1, -2)) or (
        context.before().lower() in ("in", "since", "year", "circa", "ad", "a.d") and not context.after().endswith("s")
    )
    return [numbers.year(context.word)] if is_year or context.after() in ("AD", "BC", "A.D", "B.C") else None
