"""Enforces JSON schemas and tool calls while decoding, by masking the logits with llguidance."""

import functools
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits
from llguidance.hf import from_tokenizer
from torch import Tensor

from stages.ar.transcript import Transcript
from stages.arrays import start_upload
from stages.errors import BadRequest
from stages.text.call_formats import CallFormat
from stages.text.reasoning import Reasoning
from stages.text.schemas import grammar_rule
from stages.text_messages import TextRequest

LOOKBACK = 256  # characters, more than any opening of a call has


class GrammarMask:
    """Allows only the tokens that continue the grammar, and an end token only where it is complete."""

    def __init__(self, matcher: LLMatcher, field: str) -> None:
        self.matcher, self._field = matcher, field

    def __call__(self, logits: Tensor) -> Tensor:
        forbidden = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8)[: len(logits)] == 0
        self.check()
        return logits.masked_fill(start_upload(torch.from_numpy(forbidden), logits.device), -torch.inf)

    def accept(self, token: int) -> None:
        self.matcher.consume_token(token)
        self.check()

    def check(self) -> None:
        if self.matcher.is_error():
            raise BadRequest(self._field, f"cannot be enforced: {self.matcher.get_error().splitlines()[0]}")


class LazyGrammarMask:
    """Leaves the model free until it opens a tool call, and from there on enforces the grammar of calls."""

    def __init__(
        self, mask: GrammarMask, opening: re.Pattern[str], transcript: Transcript, encode: Callable[[str], list[int]]
    ) -> None:
        self._mask, self._opening, self._transcript, self._encode = mask, opening, transcript, encode
        self._text, self._searched, self._active = "", 0, False
        self._reasoning = Reasoning()

    def __call__(self, logits: Tensor) -> Tensor:
        return self._mask(logits) if self._active else logits

    def accept(self, token: int) -> None:
        if self._active:
            self._mask.accept(token)
            return
        self._transcript.add(token)
        if count := self._reasoning.feed(text := self._transcript.take(final=False)):
            self._searched = len(self._text) + count
        self._text += text
        if found := self._opening.search(self._text, self._searched):
            written = self._encode(self._text[found.start("calls") :])
            self._searched = found.end()
            # The token that completed the opening may go on with something that no call has.
            if self._mask.matcher.validate_tokens(written) == len(written):
                self._active = self._mask.matcher.consume_tokens(written)
        self._searched = max(self._searched, len(self._text) - LOOKBACK)


class Grammars:
    """A model's vocabulary as llguidance reads it, and the grammars that were last compiled for it."""

    def __init__(self, tokenizer: Any, size: int, ends: Collection[int], call_format: CallFormat) -> None:
        self._vocabulary = from_tokenizer(tokenizer, max(size, len(tokenizer)), sorted(ends))
        self._format = call_format
        added = tokenizer.get_added_vocab()
        tags = {tag: added[tag] for tag in call_format.tags if tag in added}
        self._special_tags = {tag: token for tag, token in tags.items() if self._vocabulary.is_special_token(token)}
        self._compiled = functools.lru_cache(16)(self._compile)

    def token_bytes(self, token: int) -> bytes:
        return self._vocabulary.decode_bytes([token])

    def mask(self, request: TextRequest, decode: Callable[[list[int]], str]) -> GrammarMask | LazyGrammarMask:
        """For a request with tools or a schema. `decode` gives the text that the parser of calls will read."""
        tools, schema = request.tools, request.json_schema
        rules = {"calls": self._format.grammar(tools, self._spell)} if tools else {}
        if schema is not None and not (tools and tools.required):
            rules["answer"] = f"answer: {grammar_rule(schema)}"
        grammar = "\n".join([f"start: {' | '.join(rules)}", *rules.values()])
        whole = GrammarMask(self._compiled(grammar).deep_copy(), "response_format" if "answer" in rules else "tools")
        whole.check()
        mask: GrammarMask | LazyGrammarMask = whole
        if tools and not tools.required and schema is None:
            mask = LazyGrammarMask(whole, self._format.opening(tools), Transcript(decode), self._encode)
        for token in request.sent_tokens:
            mask.accept(token)
        return mask

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))

    def _spell(self, tag: str) -> str:
        return f"<[{self._special_tags[tag]}]>" if tag in self._special_tags else json.dumps(tag)

    def _encode(self, text: str) -> list[int]:
        """Tokens for the text of a call's opening, as the grammar spells it."""
        first: Sequence[int] = ()
        for tag, token in self._special_tags.items():
            if text.startswith(tag):
                first, text = [token], text.removeprefix(tag)
        return [*first, *self._vocabulary.greedy_tokenize(text)]
