"""Reads a stream of tokens: what each says, and the pause that follows it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from stages.speech.markup import MarkupTokenizer, Token
from stages.speech.normalizer import (
    abbreviations,
    capitals,
    dates,
    digit_groups,
    latex,
    measures,
    money,
    roman,
    slashes,
    symbols,
)
from stages.speech.normalizer.context import Context, Incomplete, ParsedToken, Rule
from stages.speech.normalizer.patterns import canonical, read_word

MAX_WORD_CHARS = 1200  # enough for 200 digits; a talker's memory grows with the square of its passage
ORDINARY_WORD = re.compile("a|(?![ivxlc]+$)(?=[AEIOUaeiou]|.[a-z]*[aeiouy])[A-Za-z][a-z]+")

# The first rule that applies reads the token. If none does, it is read without regard to its neighbours.
NUMBER_RULES: tuple[Rule, ...] = (
    *(money.read_bracketed, digit_groups.read_thousands, digit_groups.read_telephone, measures.read_mixed_number),
    *(money.read_trailing_minus, money.read_shillings, money.read_range, money.read_sum),
    *(dates.read_clock, dates.read_day, dates.read_short_date, dates.read_colon, dates.read_decade),
    *(measures.read_height, slashes.read_slash, measures.read_measure),
    *(dates.read_early_year, abbreviations.read_abbreviation, roman.read_numeral),
)
WORD_RULES: tuple[Rule, ...] = (
    *(symbols.read_operator, digit_groups.read_thousands, money.read_sum, capitals.read_broken_off),
    *(abbreviations.read_abbreviation, roman.read_numeral, capitals.read_shouted),
)


class ReadToken(NamedTuple):
    token: Token
    written: str  # the token's text without the punctuation around it
    spoken: str  # empty for a silent token
    pause: str


class WordReader:
    """Returns a `ReadToken` for each token, in order.

    Tokens that are one number, as in "1 000", come back as one. A formula or a very long word comes back as several.
    """

    def __init__(self, *, english: bool = True) -> None:
        self.english = english
        self._context = Context()
        self._forms: list[str] = []  # the spoken forms of the next tokens, once a rule has given them

    def feed(self, token: Token) -> list[ReadToken]:
        """Returns the tokens whose reading no later text can change."""
        if not self._context.pending and _is_ordinary(token.text) and token.spoken is None and not token.is_formula:
            self._context.past.append(ParsedToken(token, token.text))  # most tokens take this shorter way
            return [ReadToken(token, token.text, token.text, "")]
        self._context.pending.append(ParsedToken.of(token))
        return self._read_pending()

    def flush(self) -> list[ReadToken]:
        """Returns the remaining tokens, at the end of a block."""
        self._context.complete = True
        read = self._read_pending()
        self._context.end_block()
        return read

    def _read_pending(self) -> list[ReadToken]:
        context = self._context
        read: list[ReadToken] = []
        while context.pending:
            try:
                self._forms = self._forms or self._join(self._read())
                pause = self._pause()
            except Incomplete:
                break
            parsed, spoken = context.advance(pause), self._forms.pop(0)
            read += self._split(parsed, spoken, pause)
        return read

    def _read(self) -> list[str]:
        context = self._context
        word, token = context.word, context.token.token
        if token.spoken is not None:
            return [token.spoken]
        if not self.english or token.is_formula:
            return [word if word in symbols.SYMBOLS or any(map(str.isalnum, word)) else ""]
        if _is_ordinary(word):
            return [word]
        if "\\" in word and latex.is_command(word):
            return [" ".join(spoken for _, spoken in latex.read_formula(word))]
        for rule in NUMBER_RULES if any(map(str.isnumeric, word)) and not word.isalpha() else WORD_RULES:
            if forms := rule(context):
                return forms
        return [read_word(canonical(word))]

    def _join(self, forms: list[str]) -> list[str]:
        """Joins each later token that has no spoken form of its own to the one before it."""
        forms = [" ".join(form.split()) for form in forms]
        for offset in reversed(range(1, len(forms))):
            if not forms[offset]:
                self._context.join(offset)
                del forms[offset]
        return forms

    def _pause(self) -> str:
        context, spoken = self._context, self._forms[0]
        if len(self._forms) > 1:  # a rule read it together with the next token
            return ""
        if not spoken and context.word in ("-", "–"):
            return ","
        return (
            abbreviations.pause(context, spoken if self.english else _expanded(context)) if context.token.pause else ""
        )

    def _split(self, parsed: ParsedToken, spoken: str, pause: str) -> Iterator[ReadToken]:
        token, word = parsed.token, parsed.word
        if token.is_formula and self.english:
            for index, (written, said) in enumerate(latex.read_formula(word)):
                part = ParsedToken(Token(written, token.spaced or index > 0), written)
                yield from self._split(
                    part, said, written[-1] if written[-1] in ",." and written[-2:] not in ("\\,", "t.") else ""
                )
        elif len(spoken) <= MAX_WORD_CHARS or token.spoken is not None:
            yield ReadToken(token, word, spoken, pause)
        else:
            middle, words = len(word) // 2, spoken.split()
            cut, half = token.text.index(word) + middle, len(words) // 2
            first = ParsedToken(Token(token.text[:cut], token.spaced), word[:middle])
            yield from self._split(first, " ".join(words[:half]), "")
            second = ParsedToken(Token(token.text[cut:], spaced=False), word[middle:])
            yield from self._split(second, " ".join(words[half:]), pause)


def _is_ordinary(word: str) -> bool:
    return bool(ORDINARY_WORD.fullmatch(word)) and word not in abbreviations.WORDS and word not in capitals.KEYS


def _expanded(context: Context) -> str:
    """Other languages are not spelled out, but share many abbreviations, such as "Dr."."""
    return (abbreviations.read_abbreviation(context) or [context.word])[0]


def spoken_form(text: str) -> str:
    """Returns a short text as spoken words, without its pauses."""
    reader = WordReader()
    tokens = [token for token in MarkupTokenizer().feed(text, final=True) if token.text.strip()]
    read = [each for token in tokens for each in reader.feed(token)] + reader.flush()
    return " ".join(each.spoken for each in read if each.spoken)
