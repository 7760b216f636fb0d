"""Reads text into sentences of spoken words, whether it comes whole or piece by piece."""

from dataclasses import replace
from typing import NamedTuple

from stages.requests.speech import Sentence, Word
from stages.speech import english as en
from stages.speech.markup import BLOCK_BREAK, CLOSERS, LINE_BREAK, OPENERS, Token, Tokeniser
from stages.speech.words import DOTTED, is_address, say

# In spoken characters. The listener waits for the whole of the first sentence to pass through the talker.
LONGEST, LONGEST_FIRST, SHORTEST_CUT = 250, 90, 15
LONGEST_WORD = 1200  # enough for 200 digits; a word that passes LONGEST is a sentence by itself
WRAPPED_LINE = 60  # a line this long was probably broken to fit a page

PAUSES = {"?": "?？؟", "!": "!！", ".": ".。．…।۔", ";": ";；؛", ":": ":：", ",": ",，、،—–-|)）"}  # strongest first
STOPS = (".", "!", "?")
LEAD = OPENERS + "—…,;:|"
TRAIL = CLOSERS + OPENERS + "".join(PAUSES.values())


class Piece(NamedTuple):
    text: str  # with the space before it
    word: Word | None
    size: int


class Parts(NamedTuple):
    """A token, parted from its punctuation."""

    token: Token
    word: str
    trail: str = ""
    pause: str = ""

    @classmethod
    def of(cls, token: Token) -> "Parts":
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
        return cls(token, word, trail, "," if token.numbers_item else pause)


class Splitter:
    """The sentences do not depend on how the text is cut into pieces."""

    def __init__(self, *, english: bool = True, clauses: bool = False) -> None:
        self.english = english
        self.ends = (*STOPS, ",", ";") if clauses else STOPS
        self._ready: list[Sentence] = []
        self._reset()

    def feed(self, text: str) -> list[Sentence]:
        """The sentences that are now certain."""
        for token in self._tokeniser.feed(text):
            self._take(token)
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> list[Sentence]:
        """The rest. What is fed afterwards is a new text."""
        for token in (*self._tokeniser.feed("", final=True), BLOCK_BREAK):
            self._take(token)
        self._reset()
        ready, self._ready = self._ready, []
        return ready

    def _reset(self) -> None:
        self._tokeniser = Tokeniser()
        self._pieces: list[Piece] = []  # of the open sentence
        self._size, self._limit = 0, LONGEST_FIRST
        self._held: Parts | None = None  # waits for the next token, which may change how it is said
        self._before = ""
        self._line_length, self._short_line_ended = 0, False

    def _take(self, token: Token) -> None:
        if token is LINE_BREAK:
            self._line_length, self._short_line_ended = 0, self._line_length < WRAPPED_LINE
            return
        if token is BLOCK_BREAK or (self._short_line_ended and not token.text[0].islower()):
            self._settle("")
            self._end(".")
        self._short_line_ended = False
        if token is BLOCK_BREAK:
            self._line_length = 0
            return
        self._line_length += len(token.text) + 1
        parts = Parts.of(token)
        self._settle(parts.word)
        self._held = parts
        if parts.pause and not self._in_doubt(parts):
            self._settle("")

    def _in_doubt(self, parts: Parts) -> bool:
        """Whether only the next word can tell if the sentence goes on."""
        if parts.trail == ".":
            return self._abbreviated(parts.word) or parts.word in en.NUMBERED
        if parts.trail == ")":
            return parts.word.isdecimal()  # an area code
        trails_off = "…" in parts.trail or ".." in parts.trail
        return parts.pause in STOPS and (trails_off or (parts.pause != "." and parts.trail[-1] in "\"'”’»)"))

    def _abbreviated(self, word: str) -> bool:
        initial = len(word) == 1 and word.isupper() and (word != "I" or len(self._before) == 1)
        return initial or word in en.LEADING or word in en.TITLES or word in en.TRAILING or bool(DOTTED.fullmatch(word))

    def _pause(self, parts: Parts, after: str) -> str:
        if not after or parts.pause not in STOPS or not self._in_doubt(parts):
            return parts.pause
        if parts.trail != ".":
            return "," if after[0].islower() else parts.pause
        if not self._abbreviated(parts.word):
            return "" if after[0].isdecimal() else "."
        leads = (parts.word in en.LEADING or parts.word in en.TITLES) and not is_address(parts.word, self._before)
        starts = after in en.SENTENCE_STARTERS and not (len(after) == 1 == len(parts.word))
        return "." if not leads and (starts or (parts.word == "etc" and after[0].isupper())) else ""

    def _settle(self, after: str) -> None:
        """Adds the held token to the open sentence."""
        if (parts := self._held) is None:
            return
        pause = self._pause(parts, after) if parts.pause else ""
        if self.english:
            spoken = say(parts.word, self._before, "" if pause in STOPS else after, dotted=parts.trail[:1] == ".")
        else:
            spoken = parts.word if parts.word in en.SYMBOLS or any(map(str.isalnum, parts.word)) else ""
        text = " " * parts.token.spaced + parts.token.text
        if len(spoken) > LONGEST_WORD:  # a talker's memory grows with the square of its passage
            self._settle_halves(parts, after)
            return
        if spoken:
            self._add(Piece(text, Word(parts.word, spoken, pause), len(spoken) + 1))
        else:
            pause = pause or ("," if parts.word in ("-", "–") else "")
            self._mark(pause)
            if parts.token.text not in ("|", "*") and (self._pieces or not pause):
                self._add(Piece(text, None, 1))
        self._held, self._before = None, "" if pause else parts.word
        if pause in self.ends and not parts.token.numbers_item:
            self._end(pause)

    def _settle_halves(self, parts: Parts, after: str) -> None:
        token, middle = parts.token, len(parts.word) // 2
        cut = token.text.index(parts.word) + middle
        self._held = Parts(Token(token.text[:cut], token.spaced), parts.word[:middle])
        self._settle("")
        self._held = parts._replace(token=Token(token.text[cut:], spaced=False), word=parts.word[middle:])
        self._settle(after)

    def _add(self, piece: Piece) -> None:
        while self._pieces and self._size + piece.size > self._limit:
            self._emit(_best_cut([*self._pieces, piece]))
        self._pieces.append(piece)
        self._size += piece.size

    def _mark(self, pause: str) -> None:
        """Gives the last word this pause, unless it has one."""
        for index in reversed(range(len(self._pieces))) if pause else ():
            if word := (piece := self._pieces[index]).word:
                self._pieces[index] = piece._replace(word=replace(word, pause=word.pause or pause))
                return

    def _end(self, pause: str) -> None:
        self._mark(pause)
        self._emit(len(self._pieces))
        self._before = ""

    def _emit(self, count: int) -> None:
        pieces, self._pieces = self._pieces[:count], self._pieces[count:]
        self._size -= sum(piece.size for piece in pieces)
        if words := tuple(piece.word for piece in pieces if piece.word):
            self._ready.append(Sentence("".join(piece.text for piece in pieces).strip(), words))
            self._limit = LONGEST


def _best_cut(pieces: list[Piece]) -> int:
    """How many pieces to take: up to the last pause, or else the last start of a clause, a phrase or a word."""
    best, size = (-1, len(pieces) - 1), 0
    for count in range(1, len(pieces)):
        last, following = pieces[count - 1].word, pieces[count].word
        size += pieces[count - 1].size
        if following and size >= SHORTEST_CUT:
            start = following.written
            paused = last is None or last.pause
            rank = 3 if paused else 2 if start in en.CLAUSE_STARTERS else 1 if start in en.PHRASE_STARTERS else 0
            best = max(best, (rank, count))
    return best[1]


def read(text: str, *, english: bool = True) -> list[Sentence]:
    splitter = Splitter(english=english)
    return splitter.feed(text) + splitter.finish()
