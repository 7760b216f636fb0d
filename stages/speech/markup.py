"""Cuts text that is still arriving into tokens, without its Markdown, HTML and emoji.

Every pattern here is bounded, so that time is linear in the text and little of it is ever held back.
"""

import html
import re
from collections.abc import Iterator
from typing import NamedTuple

LONGEST_RUN = 200  # characters without a space; a longer run is cut into several words
IDEOGRAPHS = "\u3005\u3041-\u3096\u309d-\u309f\u30a1-\u30fa\u30fc-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
IDEOGRAPHS += "\uff66-\uff9d\U00020000-\U0003ffff"
WIDE_MARKS = "。．！？，、；："
OPENERS = "\"'“‘„«‹([{¿¡「『（【《〈"
CLOSERS = "\"'”’»›)]}」』）】》〉"

_TAG = r"</?(?P<tag>[a-zA-Z][a-zA-Z0-9-]{0,30})"
ENCLOSED = re.compile(
    rf"{_TAG}(?: {{1,9}}[\w:-]{{1,30}}=[^<>\n]{{0,500}}| ?/?)>|<![^<>\n]{{0,500}}>"
    r"|\]\((?:[^()\n]|\([^()\n]{0,50}\)){0,500}+\)|(?P<entity>&#?\w{1,10};)"
)
UNCLOSED = re.compile(  # what more text could yet turn into one of the above
    rf"(?:</?|{_TAG}(?: {{1,9}}[\w:-]{{0,30}}(?:=[^<>\n]{{0,500}})?| ?/?)|<![^<>\n]{{0,500}}"
    r"|\](?:\((?:[^()\n]|\([^()\n]{0,50}\)){0,500}+(?:\([^()\n]{0,50})?)?|&#?\w{0,10})\Z"
)
OPENING = re.compile(r"[<\]&]")
BLOCK_TAGS = re.compile(r"p|br|hr|div|li|[uod]l|h[1-6]|tr|table|blockquote|pre|section|title", re.IGNORECASE)

RUN = re.compile(
    rf"(\s*)([^\s{WIDE_MARKS}]{{0,{LONGEST_RUN}}}(?:[{WIDE_MARKS}][{WIDE_MARKS}”’」』）】》〉*]{{0,9}})?)",
)
_EMOJI = "[\u2190-\u21ff\u2300-\u23ff\u2500-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff©®™•]"
_UNSEEN = "[\x00-\x1f\x7f-\x9f\xad\u200b\u200d-\u200f\u202a-\u202e\u2060-\u206f\u20e3\ud800-\uf8ff\ufe00-\ufe0f"
_UNSEEN += "\ufeff\ufffc\ufffd\U000e0000-\U000e01ef]"
GAP = re.compile(rf"(?<=\w)(?:{_EMOJI}{_UNSEEN}?)++(?=\w)|\|")
DECORATION = re.compile(
    rf"{_EMOJI}|{_UNSEEN}|\[[x^]\d*\]|(?<=[a-z.,])\[\d+\]|!?\[|[\]`\\]|~~"
    r"|(?<!\d)\*+|\*+(?!\d)|(?<![^\W_])_+|_++(?![^\W_])"
)
LINE_MARKER = re.compile(r"#{1,6}|[-*+•–—]|[-=*_]{3,}|(?:```|~~~).*")
ITEM_NUMBER = re.compile(r"\d{1,2}[.)]")
_OPEN, _CLOSE = (re.escape(marks) for marks in (OPENERS, CLOSERS))
_BREAK = rf"(?:[—…{WIDE_MARKS}]|\.\.\.|(?<=\w)--|(?<=[^\W\d]{{2}})[,;!](?=[^\W\d])|(?<=[^\W\d])–(?=[^\W\d]))"
_TAIL = rf"[—…{WIDE_MARKS}.,;:!?{_CLOSE}-]*"
TOKEN = re.compile(
    rf"( *)([{_OPEN}]*+[{IDEOGRAPHS}]{_TAIL}"
    rf"|(?=\S)(?:(?!{_BREAK}|[{_OPEN}]*+[{IDEOGRAPHS}])\S)*+(?:{_BREAK}{_TAIL})?)"
)


class Token(NamedTuple):
    text: str  # with the punctuation around it
    spaced: bool = True  # from the token before
    numbers_item: bool = False  # as "2." does at the start of a line


LINE_BREAK = Token("\n")  # may be the wrapping of prose
BLOCK_BREAK = Token("\n\n")  # around a paragraph, a heading, an item of a list or a row of a table


class Tokeniser:
    def __init__(self) -> None:
        self._marked = ""  # may be the start of a tag, an entity or a link's target
        self._plain = ""  # a run that has not ended
        self._spaced = False
        self._line_start = True
        self._block_line = False

    def feed(self, text: str, *, final: bool = False) -> Iterator[Token]:
        plain, self._plain = self._plain + self._strip_enclosed(text, final), ""
        for found in RUN.finditer(plain):
            space, run = found.groups()
            self._spaced |= bool(space)
            for _ in range(space.count("\n")):
                yield BLOCK_BREAK if self._line_start or self._block_line else LINE_BREAK
                self._line_start, self._block_line = True, False
            if found.end() == len(plain) and not final:
                self._plain = run
                return
            if run.isalpha() and run.isascii():
                yield Token(run, self._spaced)
                self._line_start = self._spaced = False
            elif run:
                yield from self._tokens(run)

    def _strip_enclosed(self, text: str, final: bool) -> str:
        text, self._marked = self._marked + text, ""
        kept, at = [], 0
        while opening := OPENING.search(text, at):
            kept.append(text[at : opening.start()])
            at = opening.start()
            if found := ENCLOSED.match(text, at):
                kept.append(_stand_in(found))
                at = found.end()
            elif not final and UNCLOSED.match(text, at):
                self._marked = text[at:]
                return "".join(kept)
            else:
                kept.append(text[at])
                at += 1
        return "".join(kept) + text[at:]

    def _tokens(self, run: str) -> Iterator[Token]:
        if self._line_start and run == ">":
            return
        if self._line_start and (marker := LINE_MARKER.fullmatch(run) or run[0] == "|"):
            self._block_line = True
            yield BLOCK_BREAK
            if marker is not True:
                return
        plain = run if run == "*" else DECORATION.sub("", GAP.sub(lambda gap: " | " if gap[0] == "|" else " ", run))
        numbers_item = self._line_start and bool(ITEM_NUMBER.fullmatch(plain))
        if numbers_item:
            self._block_line = True
            yield BLOCK_BREAK
        for space, text in TOKEN.findall(plain):
            yield Token(text, self._spaced or bool(space), numbers_item)
            self._line_start = self._spaced = False


def _stand_in(found: re.Match[str]) -> str:
    if found["entity"]:
        return html.unescape(found[0])
    tag = found["tag"] or ""
    return "\n\n" if BLOCK_TAGS.fullmatch(tag) else "|" if tag.lower() in ("td", "th") else ""
