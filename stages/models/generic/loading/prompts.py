"""Keeps a pipeline from truncating a prompt without saying so."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from stages.errors import BadRequest
from stages.models.generic import facts
from stages.models.generic.loading.clip_prompts import Chunk
from stages.models.generic.loading.weightless import subclass
from stages.models.generic.messages import Prompts

_current = contextvars.ContextVar[tuple[Prompts, list[str]]]("prompts")


@contextlib.contextmanager
def watching(prompts: Prompts) -> Iterator[list[str]]:
    """Within this, a guarded tokenizer refuses to truncate, unless the request allows it. Yields notices of cuts."""
    token = _current.set((prompts, notices := list[str]()))
    try:
        yield notices
    finally:
        _current.reset(token)


def guard_tokenizers(components: Mapping[str, Any]) -> list[Any]:
    """Guards and returns the tokenizers, except that of an encoder such as CLIP beside one with a longer context."""
    encoders = {name: type(each).__name__ for name, each in components.items() if name.startswith("text_encoder")}
    short = {name for name, kind in encoders.items() if facts.SHORT_ENCODERS.search(kind)}
    exempt = {name.replace("text_encoder", "tokenizer") for name in short} if short != encoders.keys() else set()
    tokenizers = [getattr(each, "tokenizer", each) for name, each in components.items() if name not in exempt]
    tokenizers = [each for each in tokenizers if isinstance(each, PreTrainedTokenizerBase)]
    for tokenizer in tokenizers:
        tokenizer.__class__ = _guarded(type(tokenizer))
    for handler in logging.getLogger("diffusers").handlers:
        handler.addFilter(_has_no_prompt)
    return tokenizers


def check_length(tokenizers: list[Any], limit: int) -> None:
    """For the pipelines that cut the embeddings to `max_sequence_length`, where no tokenizer would show it."""
    for field, text in _current.get()[0].texts.items():
        counts = [len(each(text, add_special_tokens=False, verbose=False).input_ids) for each in tokenizers]
        if counts and min(counts) > limit:
            _report_cut(field, min(counts), limit)


def _has_no_prompt(record: logging.LogRecord) -> bool:
    """The server logs no prompts. diffusers' warning about a cut quotes one, and so may a block's refusal."""
    return not any(part in str(record.msg) for part in ("input was truncated", "Error in block"))


def _guarded(kind: Any) -> type:
    def call(self: Any, text: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(chunk := text[0] if isinstance(text, list) and text else text, Chunk):
            return kind.pad(self, {"input_ids": [chunk.ids]}, "max_length", self.model_max_length, return_tensors="pt")
        if kwargs.get("truncation") and _current.get(None):
            limit, special = kwargs.get("max_length") or self.model_max_length, kwargs.get("add_special_tokens", True)
            for each in filter(lambda each: isinstance(each, str), text if isinstance(text, list) else [text]):
                count = len(kind.__call__(self, each, add_special_tokens=special, verbose=False).input_ids)
                if count > limit:
                    _report_cut(_field_of(each), count, limit)
        return kind.__call__(self, text, *args, **kwargs)

    def pad(self: Any, encoded: Any, *args: Any, **kwargs: Any) -> Any:
        """Some pipelines cut the tokens themselves, and then pad them."""
        rows = encoded.get("input_ids", ()) if isinstance(encoded, dict) else ()
        for row in rows if _current.get(None) else ():
            if isinstance(row, list) and len(row) == kwargs.get("max_length"):
                _check_row(self, row)
        return kind.pad(self, encoded, *args, **kwargs)

    return subclass(kind, {"__call__": call, "pad": pad})


def _check_row(tokenizer: Any, row: list[int]) -> None:
    """Compares texts and not counts, since a pipeline may tokenise in its own way, such as by single letters."""
    kept = tokenizer.decode(row).rstrip("\ufffd")  # a cut may divide a character
    for field, text in _current.get()[0].texts.items():
        whole = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False, verbose=False))
        if whole.startswith(kept) and (rest := whole.removeprefix(kept)):
            _report_cut(field, len(row) + len(tokenizer.tokenize(rest)), len(row))


def _field_of(text: str) -> str:
    """The field that a text came from, though the pipeline may have cleaned it or put it in a template."""
    texts, lowered = _current.get()[0].texts, text.lower()

    def shared(field: str) -> float:
        words = texts[field].lower().split()
        found = [word for word in words if word in lowered]
        return sum(map(len, found)) * len(found) / max(len(words), 1)

    return max(texts, key=shared, default="prompt")


def _report_cut(field: str, count: int, limit: int) -> None:
    prompts, notices = _current.get()
    if not prompts.may_truncate:
        raise BadRequest(field, f"has {count} tokens as the text encoder reads it, and may have at most {limit}")
    if not any(notice.startswith(f"The {field} ") for notice in notices):
        notices.append(f"The {field} of {count} tokens was cut to {limit} (max_sequence_length).")
