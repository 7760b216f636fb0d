"""Tokenises prompts so that only the chat template, and never a user's text, can produce control tokens.

A prompt gets the ids that its tokenizer gives the whole string. Where a user's text spells all or part of a control
token, those characters are tokenised as ordinary text.
"""

import functools
import itertools
import json
import re
import secrets
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Tokenizer

RESERVED = re.compile(r"<[|｜].*[|｜]>")
BRACKETED = re.compile(r"<.+>|\[.+\]")
SURROGATES = range(0xD800, 0xE000)  # no valid text has them, so they can stand in for other characters


class Template(str):
    """Text that the server wrote, which may spell control tokens. Any other string is a user's text."""


class Control(NamedTuple):
    token: int
    start: int  # in characters
    end: int


class PromptTokenizer:
    """Wraps one of transformers' tokenizers. It adds no BOS or EOS token.

    The control tokens are the special tokens, and the added tokens that look like `<|name|>`, `<name>` or `[name]`.
    Some chat models have added tokens for HTML, so with a `chat_template` the last two count only if it names them.
    """

    def __init__(self, tokenizer: Any, chat_template: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.controls: dict[int, str] = {}
        self._unknown = tokenizer.unk_token_id
        special = set(tokenizer.all_special_ids)
        for token, added in tokenizer.added_tokens_decoder.items():
            name = added.content
            is_tag = BRACKETED.fullmatch(name) and (chat_template is None or name in chat_template)
            if name.strip() and (added.special or token in special or RESERVED.fullmatch(name) or is_tag):
                self.controls[token] = name
        self._initials = {_folded(name.strip()[0]) for name in self.controls.values()}
        self._separator = secrets.token_hex(16)

    def encode(self, *pieces: str) -> list[int]:
        """Tokenises the concatenated pieces. Only those that are a `Template` may produce control tokens."""
        from_user = b"".join(bytes([not isinstance(piece, Template)]) * len(piece) for piece in pieces)
        return self._encode("".join(pieces), from_user)

    def encode_rendered(self, render: Callable[[Sequence[str]], str], texts: Sequence[str]) -> list[int]:
        """Tokenises `render(texts)`, for a chat template that may trim, edit or move the users' texts.

        To track them, each character that could begin a control token is replaced by a surrogate while it is rendered.
        """
        initials = sorted(letter for letter in set().union(*texts) if _folded(letter) in self._initials)
        masks = dict(zip(map(ord, initials), SURROGATES, strict=False))
        masked = render([text.translate(masks) for text in texts])
        whole = masked.translate({mask: letter for letter, mask in masks.items()})
        points = np.frombuffer(masked.encode("utf-32-le", "surrogatepass"), "<u4")
        ids = self._encode(whole, ((points >= SURROGATES.start) & (points < SURROGATES.stop)).tobytes())
        if masks and (unmasked := render(texts)) != whole:
            # The template looks for something that was masked, such as the end of an earlier answer's reasoning.
            theirs = self._reference(unmasked)[0]
            if self._controls_of(theirs) == self._controls_of(ids):
                return theirs
        return ids

    def _encode(self, text: str, from_user: bytes) -> list[int]:
        """`from_user` has a flag for each character."""
        ids, controls = self._reference(text)
        genuine = [control for control in controls if not any(from_user[_without_spaces(text, control)])]
        if len(genuine) == len(controls):
            return ids
        ids, at = [], 0
        for control in genuine:
            ids += [*self._as_text(text[at : control.start], first=at == 0), control.token]
            at = control.end
        return ids + self._as_text(text[at:], first=at == 0)

    def _controls_of(self, ids: Iterable[int]) -> list[int]:
        return [token for token in ids if token in self.controls]

    def _reference(self, text: str) -> tuple[list[int], list[Control]]:
        """Returns the tokenizer's own ids, and the character spans of the control tokens among them."""
        fast = self.tokenizer.is_fast
        offsets = {"return_offsets_mapping": True} if fast else {}
        encoded = self.tokenizer(text, add_special_tokens=False, verbose=False, **offsets)
        ids = list(encoded["input_ids"])
        if fast:
            spans = zip(ids, encoded["offset_mapping"], strict=True)
            return ids, [Control(token, *span) for token, span in spans if self._is_control(token, text[slice(*span)])]
        present = {self.controls[token]: token for token in self._controls_of(ids)}
        names = "|".join(map(re.escape, sorted(present, key=len, reverse=True)))
        return ids, [Control(present[match[0]], *match.span()) for match in re.finditer(names, text) if match[0]]

    def _is_control(self, token: int, spelling: str) -> bool:
        """The unknown token also stands for ordinary words that the vocabulary lacks."""
        return token in self.controls and (token != self._unknown or self.controls[token] in spelling)

    def _as_text(self, text: str, *, first: bool) -> list[int]:
        if not self.tokenizer.is_fast:
            return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False))
        # SentencePiece puts a space before a prompt's first text, and not before text that follows an added token.
        text = text if first else self._separator + text
        encoded, ids = self._plain.encode(text, add_special_tokens=False), []
        for token, span in itertools.islice(zip(encoded.ids, encoded.offsets, strict=True), int(not first), None):
            if self._is_control(token, text[slice(*span)]):  # a Unigram vocabulary has them among its own pieces
                ids += [piece.id for letter in self.controls[token] for piece in self._plain.model.tokenize(letter)]
            else:
                ids.append(token)
        return ids

    @functools.cached_property
    def _plain(self) -> Tokenizer:
        """A copy of the tokenizer that treats control tokens as ordinary text."""
        config = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        for added in config["added_tokens"]:
            added["special"] = added["id"] in self.controls
        plain = Tokenizer.from_str(json.dumps(config))
        plain.add_tokens([AddedToken(self._separator, normalized=False)])
        plain.encode_special_tokens = True
        return plain


def _folded(letter: str) -> str:
    """Normalises a letter as a tokenizer might."""
    return unicodedata.normalize("NFKC", letter).casefold()[:1]


def _without_spaces(text: str, control: Control) -> slice:
    """Returns a control token's span without the adjacent white space that some tokens absorb."""
    spelling = text[control.start : control.end]
    return slice(control.end - len(spelling.lstrip()), control.start + len(spelling.rstrip()))
