"""Two numbers with a slash that are no fraction: a rating, a place in a series, a time signature, or perhaps a date."""

import re

from stages.speech.english import DETERMINERS, SENTENCE_STARTERS, word_set
from stages.speech.normalizer import dates, numbers
from stages.speech.normalizer.abbreviations import SHORTHAND
from stages.speech.normalizer.context import Context, Reading
from stages.speech.normalizer.symbols import ARITHMETIC, LABELS, OPERATORS

PAIR = re.compile(r"(\d+(?:\.\d\d?)?)/(\d+)")
SCALES = word_set("5 10 20 100")
RATING_CUES = word_set("rated rating score scored scores marks")
AFTER_RATING = word_set("star stars rating ratings review reviews score points overall")
AFTER_PHRASE = SENTENCE_STARTERS - DETERMINERS - {"as"}  # but "1/10 the size" is a fraction
SERIES = word_set("page question step part slide episode chapter lesson day week round lap attempt epoch")
PAST_TENSE = re.compile(r"[^e]ed$", re.IGNORECASE)  # and not "speed"
# A date may follow these, and a verb in the past tense.
BEFORE_DATE = word_set(
    """date deadline meeting born sent paid held starts starting begins ends ending opens closes expires ships arrives
    effective from through thru before after"""
)
OPERATIONS = ARITHMETIC | set(OPERATORS) | word_set("- < > ≤ ≥ plus minus times")


def read_slash(context: Context) -> Reading:
    if not (found := PAIR.fullmatch(context.word)):
        return None
    between = _between(context, found[1], found[2])
    return None if between is None else [f"{numbers.number(found[1])} {between} {numbers.number(found[2])}"]


def _between(context: Context, top: str, bottom: str) -> str | None:
    before, fits = context.before().lower(), float(top) <= float(bottom)
    is_rated = not RATING_CUES.isdisjoint(context.at(back).word.lower() for back in (-1, -2, -3))
    if before in SERIES | LABELS and not is_rated and (context.before().istitle() or not context.after()):
        return "of" if before in SERIES and fits else "slash"
    if bottom in ("2", "4", "8") and context.after() in ("time", "meter", "metre") and before == "in":
        return ""
    may_be_date = _may_be_date(context)
    if not (bottom in SCALES or may_be_date) or (after := context.after()) == "of":
        return None
    if bottom in SCALES and (is_rated or after in AFTER_RATING):
        return "out of"
    if after == "to" and PAIR.fullmatch(context.after(2)):
        after = context.after(3)  # what follows the range, as in "1/2 to 3/4 cup"
    ends_phrase = not after or after.lower() in AFTER_PHRASE
    if may_be_date and ends_phrase:
        return "slash"
    # "Out of" has the value of the fraction too, so it serves wherever no noun or operation follows.
    is_sum = before in OPERATIONS or context.before(2) in OPERATIONS or before.isdecimal()
    return "out of" if fits and ends_phrase and not is_sum and bottom in ("5", "10") else None


def _may_be_date(context: Context) -> bool:
    """Only a cue such as "on" makes that certain. The end of a range shares the cue of its start."""
    cue = context.at(-3 if context.before() == "to" and PAIR.fullmatch(context.before(2)) else -1)
    has_cue = cue.pause in ("", ":") and (cue.word.lower() in BEFORE_DATE or PAST_TENSE.search(cue.word))
    return bool(has_cue and context.word not in SHORTHAND and dates.short_date(context.word))
