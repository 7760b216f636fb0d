"""Splits whole or streamed text into sentences of normalised words."""

from dataclasses import replace
from typing import NamedTuple

from stages.requests.speech import Sentence, Word
from stages.speech import english as en
from stages.speech.markup import BLOCK_BREAK, CLOSERS, LINE_BREAK, OPENERS, MarkupTokenizer, Token
from stages.speech.words import DOTTED, is_street_suffix, verbalize

# Lengths count characters after normalisation. The first sentence is kept short, since it sets the time to first audio.
MAX_SENTENCE_CHARS, MAX_FIRST_SENTENCE_CHARS, MIN_SPLIT_CHARS = 250, 90, 15
MAX_WORD_CHARS = 1200  # enough for 200 digits; a word longer than MAX_SENTENCE_CHARS is a sentence by itself
WRAPPED_LINE = 60  # a line this long was probably broken to fit a page

PAUSES = {"?": "?？؟", "!": "!！", ".": ".。．…।۔", ";": ";；؛", ":": ":：", ",": ",，、،—–-|)）"}  # strongest first
STOPS = (".", "!", "?")
LEAD = OPENERS + "—…,;:|"
TRAIL = CLOSERS + OPENERS + "".join(PAUSES.values())


class Piece(NamedTuple):
    text: str  # with the space before it
    word: Word | None
    size: int


class ParsedToken(NamedTuple):
    """A token, separated into its word, its trailing punctuation and the pause that this implies."""

    token: Token
    word: str
    trail: str = ""
    pause: str = ""

    @classmethod
    def of(cls, token: Token) -> "ParsedToken":
        if token.text.isalnum() or token.text in en.SYMBOLS or token.text in en.OPERATORS:
            return cls(token, token.text)
        body = token.text.rstrip(TRAIL)
        if "(" in body.lstrip(LEAD) and token.text.startswith(")", len(body)):  # as in "file(s)"
            body += ")"
        word, trail = body.lstrip(LEAD), token.text[len(body) :]
        if word[:1] == "<" and word[-1] == ">":
            word = word[1:-1]
        pause = next((pause for pause, marks in PAUSES.items() if any(mark in marks for mark in trail)), "")
        if trail.startswith(".") and trail[-1] in ",;:":  # as in "etc.,"
            pause = trail[-1]
        return cls(token, word, trail, "," if token.is_list_number else pause)


class SentenceSplitter:
    """Splits text incrementally. The result does not depend on how the input is chunked."""

    def __init__(self, *, english: bool = True, clauses: bool = False) -> None:
        self.english = english
        self.ends = (*STOPS, ",", ";") if clauses else STOPS
        self._ready: list[Sentence] = []
        self._reset()

    def feed(self, text: str) -> list[Sentence]:
        """Returns the sentences that no later text can change."""
        for token in self._tokenizer.feed(text):
            self._add_token(token)
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> list[Sentence]:
        """Returns the remaining sentences and resets the splitter for a new text."""
        for token in (*self._tokenizer.feed("", final=True), BLOCK_BREAK):
            self._add_token(token)
        self._reset()
        ready, self._ready = self._ready, []
        return ready

    def _reset(self) -> None:
        self._tokenizer = MarkupTokenizer()
        self._pieces: list[Piece] = []  # of the unfinished sentence
        self._size, self._limit = 0, MAX_FIRST_SENTENCE_CHARS
        self._pending: ParsedToken | None = None  # waits for the next token, which may change its spoken form
        self._before = ""
        self._line_length, self._short_line_ended = 0, False

    def _add_token(self, token: Token) -> None:
        if token is LINE_BREAK:
            self._line_length, self._short_line_ended = 0, self._line_length < WRAPPED_LINE
            return
        if token is BLOCK_BREAK or (self._short_line_ended and not token.text[0].islower()):
            self._commit_pending("")
            self._end(".")
        self._short_line_ended = False
        if token is BLOCK_BREAK:
            self._line_length = 0
            return
        self._line_length += len(token.text) + 1
        parsed = ParsedToken.of(token)
        self._commit_pending(parsed.word)
        self._pending = parsed
        if parsed.pause and not self._needs_lookahead(parsed):
            self._commit_pending("")

    def _needs_lookahead(self, parsed: ParsedToken) -> bool:
        """Whether it depends on the next word if this token ends the sentence."""
        if parsed.trail == ".":
            return self._abbreviated(parsed.word) or parsed.word in en.NUMBER_PREFIXES
        if parsed.trail == ")":
            return parsed.word.isdecimal()  # an area code
        has_ellipsis = "…" in parsed.trail or ".." in parsed.trail
        return parsed.pause in STOPS and (has_ellipsis or (parsed.pause != "." and parsed.trail[-1] in "\"'”’»)"))

    def _abbreviated(self, word: str) -> bool:
        initial = len(word) == 1 and word.isupper() and (word != "I" or len(self._before) == 1)
        return (
            initial
            or word in en.PREFIX_ABBREVIATIONS
            or word in en.TITLES
            or word in en.SUFFIX_ABBREVIATIONS
            or bool(DOTTED.fullmatch(word))
        )

    def _pause(self, parsed: ParsedToken, after: str) -> str:
        if not after or parsed.pause not in STOPS or not self._needs_lookahead(parsed):
            return parsed.pause
        if parsed.trail != ".":
            return "," if after[0].islower() else parsed.pause
        if not self._abbreviated(parsed.word):
            return "" if after[0].isdecimal() else "."
        leads = (parsed.word in en.PREFIX_ABBREVIATIONS or parsed.word in en.TITLES) and not is_street_suffix(
            parsed.word, self._before
        )
        starts = after in en.SENTENCE_STARTERS and not (len(after) == 1 == len(parsed.word))
        return "." if not leads and (starts or (parsed.word == "etc" and after[0].isupper())) else ""

    def _commit_pending(self, after: str) -> None:
        """Adds the pending token to the unfinished sentence. `after` is the next word, if any."""
        if (parsed := self._pending) is None:
            return
        pause = self._pause(parsed, after) if parsed.pause else ""
        if self.english:
            spoken = verbalize(
                parsed.word, self._before, "" if pause in STOPS else after, dotted=parsed.trail[:1] == "."
            )
        else:
            spoken = parsed.word if parsed.word in en.SYMBOLS or any(map(str.isalnum, parsed.word)) else ""
        text = " " * parsed.token.spaced + parsed.token.text
        if len(spoken) > MAX_WORD_CHARS:  # a talker's memory grows with the square of its passage
            self._commit_in_halves(parsed, after)
            return
        if spoken:
            self._add(Piece(text, Word(parsed.word, spoken, pause), len(spoken) + 1))
        else:
            pause = pause or ("," if parsed.word in ("-", "–") else "")
            self._set_last_pause(pause)
            if parsed.token.text not in ("|", "*") and (self._pieces or not pause):
                self._add(Piece(text, None, 1))
        self._pending, self._before = None, "" if pause else parsed.word
        if pause in self.ends and not parsed.token.is_list_number:
            self._end(pause)

    def _commit_in_halves(self, parsed: ParsedToken, after: str) -> None:
        token, middle = parsed.token, len(parsed.word) // 2
        cut = token.text.index(parsed.word) + middle
        self._pending = ParsedToken(Token(token.text[:cut], token.spaced), parsed.word[:middle])
        self._commit_pending("")
        self._pending = parsed._replace(token=Token(token.text[cut:], spaced=False), word=parsed.word[middle:])
        self._commit_pending(after)

    def _add(self, piece: Piece) -> None:
        while self._pieces and self._size + piece.size > self._limit:
            self._emit(_best_split([*self._pieces, piece]))
        self._pieces.append(piece)
        self._size += piece.size

    def _set_last_pause(self, pause: str) -> None:
        """Gives the last word this pause, unless it has one."""
        for index in reversed(range(len(self._pieces))) if pause else ():
            if word := (piece := self._pieces[index]).word:
                self._pieces[index] = piece._replace(word=replace(word, pause=word.pause or pause))
                return

    def _end(self, pause: str) -> None:
        self._set_last_pause(pause)
        self._emit(len(self._pieces))
        self._before = ""

    def _emit(self, count: int) -> None:
        pieces, self._pieces = self._pieces[:count], self._pieces[count:]
        self._size -= sum(piece.size for piece in pieces)
        if words := tuple(piece.word for piece in pieces if piece.word):
            self._ready.append(Sentence("".join(piece.text for piece in pieces).strip(), words))
            self._limit = MAX_SENTENCE_CHARS


def _best_split(pieces: list[Piece]) -> int:
    """Returns where to split a long sentence: at the last pause, or else before the last clause, phrase or word."""
    best, size = (-1, len(pieces) - 1), 0
    for count in range(1, len(pieces)):
        last, following = pieces[count - 1].word, pieces[count].word
        size += pieces[count - 1].size
        if following and size >= MIN_SPLIT_CHARS:
            start = following.written
            paused = last is None or last.pause
            rank = 3 if paused else 2 if start in en.CLAUSE_STARTERS else 1 if start in en.PHRASE_STARTERS else 0
            best = max(best, (rank, count))
    return best[1]


def read(text: str, *, english: bool = True) -> list[Sentence]:
    splitter = SentenceSplitter(english=english)
    return splitter.feed(text) + splitter.finish()
