"""Splits whole or streamed text into sentences of normalised words, each with its voice and the silence before it.

The text passes through DataUrlFilter, LineJoiner, ControlScanner, MarkupTokenizer, LexiconMatcher and WordReader.
"""

import collections
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from stages.errors import BadRequest
from stages.requests.speech import Sentence, Word
from stages.speech import english as en
from stages.speech.document.controls import ControlScanner, Pause, Pronounced, VoiceChange, refusal
from stages.speech.document.data_urls import DataUrlFilter
from stages.speech.document.lines import LineJoiner
from stages.speech.document.spans import Item, Lexicon, LexiconMatcher, Span, split_at_marks
from stages.speech.markup import BLOCK_BREAK, CLOSERS, HEADING_BREAK, LINE_BREAK, SCENE_BREAK, MarkupTokenizer, Token
from stages.speech.normalizer.context import LEAD, STOPS, TRAIL
from stages.speech.normalizer.reader import MAX_WORD_CHARS, ReadToken, WordReader, spoken_form
from stages.speech.normalizer.say_as import say_as

# Lengths count characters after normalisation. The first sentence is kept short, since it sets the time to first audio.
MAX_SENTENCE_CHARS, MAX_FIRST_SENTENCE_CHARS, MIN_SPLIT_CHARS = 250, 90, 15
CLAUSE_ENDS = (*STOPS, ",", ";")
MAX_TITLE_CHARS = 60
TITLE_WORDS = ("Chapter", "CHAPTER", "PART", "BOOK")  # a short line that begins so is a title, even with a full stop
MAX_PAUSES_S = 3600  # of all the pauses that markup asks for; each word adds a second to this
SLICE = 512  # characters that take about a millisecond to split


@dataclass(frozen=True)
class Silences:
    """Seconds of silence between the parts of a text, beyond what a voice leaves after any sentence."""

    paragraph: float = 0.5
    heading: float = 1.0
    scene: float = 2.0


class Piece(NamedTuple):
    text: str  # with the space before it
    word: Word | None
    size: int
    respelled: str | None = None


def _raise(error: BadRequest) -> None:
    raise error


class SentenceSplitter:
    """Splits text incrementally. The result does not depend on how the input is chunked.

    `speaks_english` is asked about each voice that markup names. Markup that cannot be honoured goes to `report`.
    With `first_clause`, the first sentence ends at its first comma that follows more than a word or two.
    """

    def __init__(
        self,
        *,
        english: bool = True,
        clauses: bool = False,
        first_clause: bool = False,
        silences: Silences | None = None,
        lexicon: Lexicon | None = None,
        speaks_english: Callable[[str], bool] | None = None,
        report: Callable[[BadRequest], None] = _raise,
    ) -> None:
        self.english, self.speaks_english = english, speaks_english or (lambda _: english)
        self.ends, self.first_clause = CLAUSE_ENDS if clauses else STOPS, first_clause
        self.silences, self.lexicon, self.report = silences or Silences(), lexicon, report
        self._ready: list[Sentence] = []
        self._reset()

    def feed(self, text: str) -> list[Sentence]:
        """Returns the sentences that no later text can change."""
        for at in range(0, len(text), SLICE):
            self._scan(text[at : at + SLICE], final=False)
        ready, self._ready = self._ready, []
        return ready

    def finish(self) -> list[Sentence]:
        """Returns the remaining sentences and resets the splitter for a new text."""
        self._scan("", final=True)
        self._interrupt(".")
        if self._pause_s:
            self._ready.append(Sentence("", (), silence_s=self._pause_s))
        self._reset()
        ready, self._ready = self._ready, []
        return ready

    def _reset(self) -> None:
        self._lines, self._controls, self._tokenizer = LineJoiner(), ControlScanner(self.report), MarkupTokenizer()
        self._data_urls = DataUrlFilter()
        self._matcher = LexiconMatcher(self.lexicon) if self.lexicon else None
        self._reader = WordReader(english=self.english)
        self._spans = collections.deque[Span]()  # those that are still with the reader
        self._voice: str | None = None
        self._pieces: list[Piece] = []  # of the unfinished sentence
        self._size, self._limit = 0, MAX_FIRST_SENTENCE_CHARS
        self._gap_s = 0.0  # before the next sentence, by the text's structure
        self._pause_s: float | None = None  # what markup asks for in place of that
        self._pauses_left_s, self._has_spoken = float(MAX_PAUSES_S), False
        self._line_ended, self._block_size = False, 0  # the size is beyond any title's once the block has two lines
        self._has_title_word = False

    def _scan(self, text: str, *, final: bool) -> None:
        marked = self._controls.feed(self._lines.feed(self._data_urls.feed(text), final=final), final=final)
        for token in (*self._tokenizer.feed(marked, final=final), *[LINE_BREAK] * final):
            for item in split_at_marks(token, self._controls.take):
                for each in self._matcher.feed(item) if self._matcher else [item]:
                    self._add_item(each)

    def _add_item(self, item: Item) -> None:
        if item is LINE_BREAK:  # a blank line may follow, and show that the line was a title
            self._line_ended = True
        elif item is BLOCK_BREAK or item is HEADING_BREAK or item is SCENE_BREAK:
            self._end_block(item)
        else:
            if self._line_ended:
                self._interrupt(".")
                self._line_ended, self._block_size = False, MAX_TITLE_CHARS + 1
            if isinstance(item, Pause):
                self._add_pause(item)
            elif isinstance(item, VoiceChange):
                self._change_voice(item.name)
            else:
                token = self._stand_in(item) if isinstance(item, Span) else item
                if not self._block_size and token.text in TITLE_WORDS:
                    self._has_title_word, self._gap_s = True, max(self._gap_s, self.silences.heading)
                self._block_size += len(token.text) + 1
                self._add_read(self._reader.feed(token))

    def _end_block(self, kind: Item) -> None:
        """A short line with no final punctuation, alone between blank lines, is a heading too."""
        self._add_read(self._reader.flush())
        words = [piece.word for piece in self._pieces if piece.word]
        is_bare = bool(words) and not words[-1].pause and self._pieces[-1].text[-1] not in CLOSERS
        is_title = (self._has_title_word or is_bare) and self._block_size <= MAX_TITLE_CHARS
        if is_title and self._block_size <= sum(len(piece.text) + 1 for piece in self._pieces):
            self._gap_s = max(self._gap_s, self.silences.heading)
        self._end(".")
        gap_s = self.silences.heading if is_title or kind is HEADING_BREAK else self.silences.paragraph
        self._gap_s = max(self._gap_s, self.silences.scene if kind is SCENE_BREAK else gap_s)
        self._line_ended, self._block_size, self._has_title_word = False, 0, False

    def _add_pause(self, pause: Pause) -> None:
        if pause.seconds > self._pauses_left_s:
            return self.report(refusal(pause.markup, "all pauses may last at most an hour, and a second for each word"))
        if pause.seconds:
            self._interrupt(",")
        if pause.seconds or not self._block_size:  # a pause of zero between paragraphs removes their silence
            self._pause_s = (self._pause_s or 0) + pause.seconds
        self._pauses_left_s -= pause.seconds

    def _change_voice(self, name: str | None) -> None:
        if name != self._voice:
            self._interrupt("")
            self._voice = name
            self._reader = WordReader(english=self.english if name is None else self.speaks_english(name))

    def _interrupt(self, pause: str) -> None:
        self._add_read(self._reader.flush())
        self._end(pause)

    def _stand_in(self, span: Span) -> Token:
        """A token from which the reader learns the span's spoken form, and the pause that its punctuation makes."""
        try:
            spoken = _spoken(span.pronounced, english=self._reader.english)
        except ValueError as error:
            self.report(refusal(span.pronounced.markup, str(error)))
            span = span._replace(pronounced=Pronounced(span.pronounced.text, ""))
            spoken = _spoken(span.pronounced, english=self._reader.english)[:MAX_WORD_CHARS]
        self._spans.append(span)
        word = "Word" if span.pronounced.text[0].isupper() else "word"
        return Token(span.lead + word + span.trail, span.spaced, spoken=spoken)

    def _add_read(self, tokens: list[ReadToken]) -> None:
        for read in tokens:
            token, pause = read.token, read.pause
            text = " " * token.spaced + token.text
            if token.spoken is not None:
                self._add_span(self._spans.popleft(), token.spoken, pause)
            elif read.spoken:
                self._add(Piece(text, Word(read.written, read.spoken, pause), len(read.spoken) + 1))
            else:
                self._set_last_pause(pause)
                if token.text not in ("|", "*") and (self._pieces or not pause):
                    self._add(Piece(text, None, 1))
            ends_early = self.first_clause and not self._has_spoken and self._size >= MIN_SPLIT_CHARS
            if pause in (CLAUSE_ENDS if ends_early else self.ends) and not token.is_list_number:
                self._end(pause)

    def _add_span(self, span: Span, spoken: str, pause: str) -> None:
        given, possessive = span.pronounced, "'s" * bool(span.possessive)
        lead, ending = " " * span.spaced + span.lead, span.possessive + span.trail
        said = spoken if given.say_as else given.text if given.alias is None else given.alias
        written = (given.text + span.possessive).lstrip(LEAD).rstrip(TRAIL) or given.text
        word = Word(written, spoken + possessive, pause, given.phonemes and given.phonemes + possessive)
        if not spoken:
            self._set_last_pause(pause)
        size = len(word.phonemes or spoken) + 1
        self._add(Piece(lead + given.text + ending, word if spoken else None, size, lead + said + ending))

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

    def _emit(self, count: int) -> None:
        pieces, self._pieces = self._pieces[:count], self._pieces[count:]
        self._size -= sum(piece.size for piece in pieces)
        if not (words := tuple(piece.word for piece in pieces if piece.word)):
            return
        text = "".join(piece.text for piece in pieces).strip()
        respelled = "".join(piece.text if piece.respelled is None else piece.respelled for piece in pieces).strip()
        silence_s = self._gap_s * self._has_spoken if self._pause_s is None else self._pause_s
        self._ready.append(Sentence(text, words, respelled if respelled != text else None, self._voice, silence_s))
        self._limit, self._gap_s, self._pause_s, self._has_spoken = MAX_SENTENCE_CHARS, 0.0, None, True
        self._pauses_left_s += len(words)


def _spoken(given: Pronounced, *, english: bool) -> str:
    """A word that has phonemes needs a spoken form too, by which the aligner times it."""
    if given.say_as and not english:
        raise ValueError("only a voice that speaks English can honour this")
    text = given.text if given.alias is None else given.alias
    spoken = say_as(text, *given.say_as) if given.say_as else spoken_form(text) if english else text.strip()
    if len(spoken) > MAX_WORD_CHARS:
        raise ValueError(f"has over {MAX_WORD_CHARS} characters when it is spelled out; split it")
    return spoken or "a" * bool(given.phonemes)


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
