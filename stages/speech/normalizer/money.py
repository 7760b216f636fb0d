"""Sums of money that are written as several words, such as "$10 Million", "USD 5" and "5 €"."""

import re

from stages.speech.english import SENTENCE_STARTERS, word_set
from stages.speech.normalizer import numbers, units
from stages.speech.normalizer.context import Context, Reading
from stages.speech.normalizer.numbers import SIGNS
from stages.speech.normalizer.patterns import canonical, read_signs, read_word
from stages.speech.normalizer.units import CURRENCIES, CURRENCY, PRICE, SCALE_WORDS

SUM = re.compile(
    rf"(?P<signs>{SIGNS})(?P<currency>{CURRENCY})?(?P<inner_sign>[-−–+]?)(?P<low>{PRICE})"
    rf"(?:[-–](?P=currency)?(?P<high>{PRICE}))?"
)
# As in "bn", "millions", "million/year" and "million-a-year".
SCALE = re.compile(
    rf"(?P<name>(?i:{units.any_of(units.MAGNITUDES)}))(?:(?<=ion)['’]?s)?(?P<rest>\+|/\w+|-[a-z][\w-]*|)"
)
CURRENCY_NAMES = word_set("dollar dollars euro euros pound pounds yen rupees bucks")
BRACKETED = re.compile(rf"(?:{CURRENCY})(?:{PRICE})(?:{units.MAGNITUDE})?|[\d.]+%|\d{{1,3}}(?:,\d{{3}})+(?:\.\d+)?")
BEFORE_VALUE = word_set("is was are were be been of to from at by reached totaled totalled = versus vs")
ACCOUNTS = word_set("income profit loss balance earnings net total cash flow eps ebitda variance change margin equity")


def read_bracketed(context: Context) -> Reading:
    """Accounts put a negative sum in brackets. It is one where the sentence needs a value, and so it is no aside."""
    if context.token.lead[-1:] != "(" or not BRACKETED.fullmatch(word := canonical(context.word)):
        return None
    end = int(bool(SCALE.fullmatch(context.after())))
    if not context.at(end).trail.startswith(")"):
        return None
    said = read_sum(context) or [read_word(word), *[context.after()] * end]
    before = context.before()
    if before.lower() in BEFORE_VALUE:
        return [f"minus {said[0]}", *said[1:]]
    is_money, in_row = word[-1] != "%" and not word[0].isdecimal(), before[:1] == word[0]
    if before.lower() in ACCOUNTS or (
        is_money and (in_row or context.starts_block or context.at(-1).pause in (":", ","))
    ):
        return [*said[:-1], f"{said[-1]} in parentheses"]
    return None


def read_sum(context: Context) -> Reading:
    """The words are an optional currency, the amount, up to two scales, and an optional currency again."""
    text, amount_at = _join_currency(context)
    if not (found := SUM.fullmatch(text)):
        return [read_word(text), *[""] * amount_at] if amount_at else None
    scales = _scales(context, amount_at, is_money=bool(found["currency"]))
    end, rest = amount_at + len(scales), scales[-1]["rest"] if scales else ""
    following = "" if rest else canonical(context.following(end))
    ends_in_currency = following in CURRENCIES and not context.following(end + 1)[:1].isdecimal()
    if not (currency := following if ends_in_currency else found["currency"]):
        return None
    is_named = following.lower() in CURRENCY_NAMES  # as in "$5 million dollars"
    attributive = rest[:1] == "-" or _is_attributive(context, end + ends_in_currency)
    if not (amount_at or scales or ends_in_currency or is_named or attributive):
        return None
    amount = " to ".join(numbers.number(units.price(each)) for each in (found["low"], found["high"]) if each)
    name = "" if is_named else units.currency(currency, plural=not attributive)
    if not (scales or found["high"] or is_named):  # it may have cents
        whole = units.money(currency, found["low"], attributive=attributive)
        amount, name = (amount, whole.removeprefix(amount)) if whole.startswith(f"{amount} ") else (whole, "")
    said = [f"{read_signs(found['signs'] + found['inner_sign'])} {amount}", *[""] * amount_at]
    said += [*(units.MAGNITUDES[scale["name"].lower()] for scale in scales), *[""] * ends_in_currency]
    said[-1] += f" {name} {read_word(rest)}"
    return said


def _join_currency(context: Context) -> tuple[str, int]:
    """Returns the sum as one word, and the offset of the token that has its amount."""
    word = canonical(context.word)
    if word.lstrip("-−") not in CURRENCIES:
        return word, 0
    following = context.after_dot() if word == "Rs" else context.after()
    if following in ("-", "−") and context.after(2)[:1].isdecimal():
        return word + following + canonical(context.after(2)), 2
    return (word + canonical(following), 1) if re.match(r"[-−+]?\.?\d", following) else (word, 0)


def _scales(context: Context, amount_at: int, *, is_money: bool) -> list[re.Match[str]]:
    scales: list[re.Match[str]] = []
    while len(scales) < 2 and (scale := SCALE.fullmatch(context.following(amount_at + len(scales)))):
        if scale["name"].lower() not in SCALE_WORDS and (not is_money or scale["rest"][:1] == "-"):
            break  # as in "5 m" and "$20 t-shirts"
        scales.append(scale)
        if scale["rest"]:
            break
    return scales


def _is_attributive(context: Context, end: int) -> bool:
    """As in "a $5 bill", where the currency is singular."""
    if context.before().lower() not in ("a", "an"):
        return False
    noun = context.following(end).lower()
    return noun.isalpha() and noun not in SENTENCE_STARTERS and noun != "per"


def read_trailing_minus(context: Context) -> Reading:
    """As in a ledger's "$1,200.50-". It is a hyphen in "$1.50- and $2.50-tickets"."""
    found = SUM.fullmatch(context.word) if re.fullmatch(r"-[.,;)]?", context.token.trail) else None
    if not found or found["signs"] or found["high"] or not re.search(r"\.\d\d$", found["low"]):
        return None
    following = context.at(1).word
    return None if following in ("and", "or", "to") or SUM.fullmatch(following) else [f"minus {read_word(found[0])}"]


def read_shillings(context: Context) -> Reading:
    """British money before 1971, as in "£3 10s. 6d.". With neither pounds nor pence, "10s" may be seconds."""
    if not (shillings := re.fullmatch(r"(\d\d?)s", context.word)):
        return None
    if not (context.token.dotted or context.before().startswith("£")):
        return None
    said = f"{numbers.number(shillings[1])} shilling{'s' * (shillings[1] != '1')}"
    if pence := re.fullmatch(r"(\d\d?)d", context.after_dot()):
        return [said, f"{numbers.number(pence[1])} {'penny' if pence[1] == '1' else 'pence'}"]
    return [said] if context.before().startswith("£") and int(shillings[1]) < 20 else None


def read_range(context: Context) -> Reading:
    """Reads a range whose last word is a scale, so that "$5 to $10 million" does not begin with five dollars."""
    low = SUM.fullmatch(context.word)
    if not low or not low["currency"] or low["high"]:
        return None
    start, name = read_word(low[0].replace(low["currency"], "")), units.currency(low["currency"])
    if middle := re.fullmatch(rf"([A-Za-z]+)[-–](?:{CURRENCY})?({PRICE})", context.after()):  # "$5 million-$6 million"
        is_range = {middle[1].lower(), context.after(2).lower()} <= SCALE_WORDS
        return [start, f"{middle[1]} to {read_word(middle[2])}", f"{context.after(2)} {name}"] if is_range else None
    high = SUM.fullmatch(context.after(2)) if context.after() in ("to", "and", "or", "-", "–") else None
    if not high or context.after(3).lower() not in SCALE_WORDS or not _ascends(low["low"], high["low"]):
        return None
    if high["currency"]:
        return [start]
    return [start, "to", read_word(high[0]), f"{context.after(3)} {name}"] if context.after() == "to" else None


def _ascends(low: str, high: str) -> bool:
    return all(re.fullmatch(r"\d{1,3}(?:\.\d+)?", each) for each in (low, high)) and float(low) < float(high)
