"""Parses JSON from a client, whose size in bytes says little about its cost: `[],` takes 20 times as much memory."""

import json
from typing import Any

from stages.errors import BadRequest

MAX_ITEMS = 100_000  # values, at any depth
MAX_KEYS = 4096  # of one object
SLICE = 2**18  # characters: the GIL is free between slices


def from_json(text: str | bytes | bytearray, field: str) -> Any:
    return parse_json(text, field)[0]


def parse_json(data: str | bytes | bytearray, field: str, max_numbers: int = 0) -> tuple[Any, int]:
    """The value, and its count of items. With `max_numbers`, that many more items may be numbers in arrays."""

    def checked_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(pairs) > MAX_KEYS:
            raise BadRequest(field, f"an object may have at most {MAX_KEYS:,} keys, got {len(pairs):,}")
        return dict(pairs)

    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data), "surrogatepass")
        del data
        items = _count(text, field, max_numbers)
        # json's C parser holds the GIL, and so the event loop, except while it calls a Python function.
        numbers: dict[str, Any] = {"parse_int": _integer, "parse_float": _real} if len(text) > SLICE else {}
        return json.loads(text, object_pairs_hook=checked_object, **numbers), items
    except BadRequest:
        raise
    except (ValueError, RecursionError) as error:
        raise BadRequest(field, f"is not valid JSON ({error})") from None


def check_items(value: Any, field: str) -> None:
    """For what is left of a body once the arrays that `max_numbers` allowed are taken out."""
    pending, count = [value], 0
    while pending:
        if isinstance(item := pending.pop(), dict | list):
            if (count := count + len(item)) > MAX_ITEMS:
                raise BadRequest(field, f"may have at most {MAX_ITEMS:,} JSON values outside its tensors")
            pending += item.values() if isinstance(item, dict) else item


def _count(text: str, field: str, max_numbers: int) -> int:
    """Counts the commas and opening brackets outside strings, and stops as soon as there are too many."""
    items = containers = quotes = 0
    held = ""  # a backslash that ended the last slice
    for start in range(0, len(text), SLICE):
        piece = (held + text[start : start + SLICE]).replace("\\\\", "").replace('\\"', "")
        held = "\\" * piece.endswith("\\")
        parts = piece.split('"')
        outside, quotes = "".join(parts[quotes % 2 :: 2]), quotes + len(parts) - 1
        opened = outside.count("[") + outside.count("{")
        items, containers = items + opened + outside.count(","), containers + opened
        if items > MAX_ITEMS + max_numbers or max(containers, quotes // 4) > MAX_ITEMS:
            more = f", and {max_numbers:,} numbers in tensors" if max_numbers else ""
            raise BadRequest(field, f"may have at most {MAX_ITEMS:,} JSON values{more}")
    return items


def _integer(text: str) -> int:
    return int(text)


def _real(text: str) -> float:
    return float(text)
