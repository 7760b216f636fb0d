"""Spells out numbers in English words."""

ONES = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
TENS = ("", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
SCALES = {"trillion": 10**12, "billion": 10**9, "million": 10**6, "thousand": 1000, "hundred": 100}
IRREGULAR = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth", "nine": "ninth"}
IRREGULAR |= {"twelve": "twelfth"}
ROMAN = {"I": 1, "V": 5, "X": 10, "L": 50}


def cardinal(value: int) -> str:
    if value < 20:
        return ONES[value]
    for name, size in SCALES.items():
        if value >= size:
            head, rest = f"{cardinal(value // size)} {name}", value % size
            break
    else:
        head, rest = TENS[value // 10], value % 10
    return f"{head} {cardinal(rest)}" if rest else head


def digits(text: str) -> str:
    return " ".join(ONES[int(digit)] for digit in text if digit.isdecimal())


def number(text: str) -> str:
    """Spells out a number such as "1,200.5". A very long one, or one with a leading zero, is read digit by digit."""
    whole, *fractions = text.split(".")
    bare = whole.replace(",", "")
    code = len(bare) > (15 if "," in whole else 9) or (len(bare) > 1 and bare[0] == "0")
    head = digits(bare) if code or not bare else cardinal(int(bare))
    return " point ".join([head, *map(digits, fractions)]).strip()


def ordinal(text: str) -> str:
    head, space, last = number(text).rpartition(" ")
    return head + space + (IRREGULAR.get(last) or (last[:-1] + "ieth" if last.endswith("y") else last + "th"))


def pair(text: str) -> str:
    """Spells out the last two digits of a year or a time, as in "oh five"."""
    return f"oh {ONES[int(text)]}" if int(text) < 10 else cardinal(int(text))


def year(text: str) -> str:
    century, rest = divmod(int(text), 100)
    if not century or (century % 10 == 0 and rest < 10):
        return cardinal(int(text))
    return f"{cardinal(century)} {pair(text[-2:]) if rest else 'hundred'}"


def decade(text: str) -> str:
    said = year(text)
    return said[:-1] + "ies" if said.endswith("y") else said + "s"


def fraction(top: str, bottom: str) -> str:
    one, many = {"2": ("half", "halves"), "4": ("quarter", "quarters")}.get(bottom) or [
        ordinal(bottom) + ending for ending in ("", "s")
    ]
    return f"{number(top)} {one if top == '1' else many}"


def roman(text: str) -> int:
    values = [ROMAN[letter] for letter in text]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))
