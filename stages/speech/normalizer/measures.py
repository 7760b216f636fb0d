"""Numbers with the units that follow them, and mixed numbers such as "1 1/2"."""

import re

from stages.speech.english import DETERMINERS, SENTENCE_STARTERS, word_set
from stages.speech.normalizer import dates, numbers, units
from stages.speech.normalizer.context import Context, Reading
from stages.speech.normalizer.numbers import NUMBER, SIGNS
from stages.speech.normalizer.patterns import canonical, read_signs, read_word
from stages.speech.normalizer.symbols import LABELS
from stages.speech.normalizer.units import CURRENCY, UNIT

QUANTITY = re.compile(rf"({SIGNS})({NUMBER})(?:[-–]({NUMBER}))?")
FRACTION = re.compile(rf"(?P<top>\d+)/(?P<bottom>\d+)(?:(?P<hyphen>-?)(?P<unit>{UNIT})|-(?P<noun>[a-z]+))?")
ENDS_IN_NUMBER = re.compile(r"(?:[^A-Za-z]|(?<=\d)[xe])*[\d⁰¹²³⁴-⁹]")
WHOLE_UNIT = re.compile(UNIT)
COUNTED = word_set(
    """people men women children soldiers troops students workers users viewers views followers subscribers customers
    downloads copies votes words pages items units times miles feet yards meters metres kilometers kilometres acres
    tons tonnes pounds dollars euros francs calories degrees years days hours minutes seconds points tokens"""
)
DIMENSIONS = word_set("x × tall wide long thick deep high")
BEFORE_SIZE = word_set("is was of about x × by")
REFERENCES = word_set("fig figs eq eqn equation note schedule exhibit appendix article clause")
# Before these, a letter is part of a name, as in "4g network" and "18k gold".
AFTER_NAME = {
    "g": word_set("network networks signal phone phones plan data coverage mast tower modem router connection"),
    "k": word_set("gold run runs race races walk screen display monitor TV video resolution"),
}


def read_mixed_number(context: Context) -> Reading:
    whole = re.fullmatch(r"([-−]?)([$£€]?)(\d{1,4})", context.word)
    if not whole or context.before().lower() in LABELS:
        return None
    found = FRACTION.fullmatch(canonical(context.after()))
    if not found or not numbers.is_common_fraction(found["top"], found["bottom"]):
        return None
    said, fraction = numbers.signed(whole[1] + whole[3]), numbers.fraction(found["top"], found["bottom"], mixed=True)
    if found["unit"] or found["noun"]:
        return [said, f"{fraction} {found['noun'] or units.unit(found['unit'], plural=not found['hyphen'])}"]
    if whole[2]:
        return [said, f"{fraction} {units.currency(whole[2])}"]
    return [said, fraction + _inches(context, 1), *read_unit(context, 1, plural=True)]


def read_height(context: Context) -> Reading:
    """Reads feet that are marked by an apostrophe, where what follows shows that it closes no quotation."""
    if context.token.trail not in ("'", "’") or context.token.lead or not re.fullmatch(NUMBER, context.word):
        return None
    feet = f"{numbers.number(context.word)} {units.unit('ft', plural=context.word != '1')}"
    following = context.at(1)
    if following.word.isdecimal() and following.trail[:1] in ('"', "”") and not following.is_fixed:
        return [feet, f"{numbers.number(following.word)} {units.unit('in', plural=following.word != '1')}"]
    return [feet] if following.word in DIMENSIONS else None


def read_measure(context: Context) -> Reading:
    """Reads a number with the unit that follows it. Such a number is never a year."""
    word = canonical(context.word)
    if found := re.fullmatch(rf"({NUMBER})([A-Za-z])", word):
        return _read_lettered(context, found[1], found[2])
    if not ENDS_IN_NUMBER.fullmatch(word) or re.search(CURRENCY, word):
        return None
    quantity = QUANTITY.fullmatch(word)
    if (
        re.fullmatch(r"(?:1\d|2[0-3])[0-5]\d", word)
        and context.before().lower() == "at"
        and context.after() in ("hrs", "hours")
    ):
        return [f"{numbers.number(word[:2])} {numbers.pair(word[2:]) if int(word[2:]) else 'hundred'}", "hours"]
    if quantity and (scale := context.after()) in ("m", "M", "mn", "bn") and context.after(2) in COUNTED:
        return [read_word(word), units.MAGNITUDES[scale.lower()]]
    is_one = word.lstrip("-−+") == "1" or bool(re.fullmatch(r"\d/\d\d?", word))
    attributive = context.before().lower() in ("a", "an")
    unit = [] if context.before().lower() in LABELS else read_unit(context, 0, plural=not (is_one or attributive))
    inches = "" if re.search("['′°]", word) else _inches(context, 0, plural=not (is_one or attributive))
    is_count = context.after() in COUNTED and context.before().lower() not in DETERMINERS | {"in", "by", "since"}
    if not (unit or inches or (is_count and quantity)):
        return None
    said = read_word(word)
    if quantity and not re.fullmatch(r"0\d+", word):
        said = f"{read_signs(quantity[1])} " + " to ".join(
            numbers.number(each) for each in quantity.groups()[1:] if each
        )
    return [said + inches, *unit]


def _read_lettered(context: Context, amount: str, letter: str) -> Reading:
    """Tells "seat 12L" from "12L of water", and "5m users" and "5m ago" from "5m tall"."""
    said = numbers.number(amount)
    is_name = letter in AFTER_NAME and context.after() in AFTER_NAME[letter]
    if context.before().lower() in LABELS | REFERENCES or is_name:
        return [f"{said} {letter.upper()}"]
    if letter == "m" and re.fullmatch(r"ago|later|earlier|remaining|\d\d?s", context.after()):
        return [f"{said} minute{'s' * (amount != '1')}"]
    if letter in "mbBK" and context.after() in COUNTED | {"parameters"}:
        return [f"{said} {units.MAGNITUDES[letter.lower()]}"]
    if letter == "s" and re.fullmatch("7[0-8]7", amount):  # aircraft
        return [numbers.plural(said)]
    return _read_with_s(context, amount) if letter == "s" and amount.isdecimal() else None


def _read_with_s(context: Context, amount: str) -> Reading:
    """Without a cue for seconds, it may be a model's name, a plural or shillings."""
    said = numbers.number(amount)
    if re.fullmatch(rf"(?:{numbers.YEAR})(?<=0)", amount) or (amount.endswith("00") and context.after() == "of"):
        return None
    if dates.is_duration(context):
        return [f"{said} {units.unit('s', plural=amount != '1')}"]
    return None if amount in ("100", "1000") else [f"{said} S"]


def _inches(context: Context, offset: int, *, plural: bool = True) -> str:
    token = context.at(offset)
    is_quoted = context.in_quotes or any('"' in context.at(each).lead for each in range(offset + 1))
    return (" inches" if plural else " inch") if token.trail[:1] == '"' and not is_quoted else ""


def read_unit(context: Context, offset: int, *, plural: bool) -> list[str]:
    """Reads the one or two words of a unit after the token at this offset, if there is one."""
    word = canonical(context.following(offset))
    if word in units.UNIT_PREFIXES and WHOLE_UNIT.fullmatch(second := context.after_dot(offset + 1)):
        return [units.UNIT_PREFIXES[word], units.unit(second, plural=plural)]
    if word == "°" and (scale := context.following(offset + 1)) in ("C", "F"):
        return units.unit(word + scale, plural=plural).split()
    if not WHOLE_UNIT.fullmatch(word):
        return []
    token = context.at(offset + 1)
    if word == "in":  # an inch only where it cannot be the preposition
        following = context.after_dot(offset + 1)
        is_size = context.before() in BEFORE_SIZE or not context.at(offset).word.isdecimal()
        is_dotted = (token.dotted or not following) and (is_size or following[:1].islower())
        if not is_dotted and following not in DIMENSIONS:
            return []
    if word in ("W", "V", "L") and token.dotted and _continues_name(context.after_dot(offset + 1)):
        return []
    return [units.unit(word, plural=plural)]


def _continues_name(word: str) -> bool:
    """Whether the capital before this word is an initial or a direction, as in "317 W. 3rd St"."""
    return word[:1].isdecimal() or (word[:1].isupper() and word.lower() not in SENTENCE_STARTERS)
