"""The order in which a model reads a conversation's items, and the memory that they count for."""

import gc
import json
import tracemalloc
from types import SimpleNamespace

import pytest

from stages.tasks.realtime.history import History, chat_messages, prompt_items
from stages.tasks.realtime.items import Content, Item, read_item


def items_of(script):
    """`U` and `A` are messages, `c1` is a call and `r1` its result. `-` marks an item that an earlier prompt lost."""
    for word in script.split():
        kind, call_id, state = word[0], word[1:2], {"is_dropped": word.endswith("-")}
        if role := {"U": "user", "A": "assistant"}.get(kind):
            yield Item("message", role=role, content=[Content("input_text", kind)], **state)
        else:
            yield Item("function_call" + "_output" * (kind == "r"), call_id=call_id, **state)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("U c1 c2 r2 r1 A", "user assistant12 tool2 tool1 assistant"),
        ("U c1 U", "user assistant1 user"),
        ("U c1 U r1", "user assistant1 tool1"),
        ("U c1 c2 r1 A U r2", "user assistant1 tool1 assistant user assistant2 tool2"),
        ("U c1 c2 r1 c3 r2 r3", "user assistant1 tool1 assistant32 tool2 tool3"),
        ("U c1 r1 A r1", "user assistant1 tool1 assistant1 tool1"),
        ("U- c1- U A r1", "user assistant1 tool1"),
        ("U- c1- r1- U", "user"),
    ],
)
def test_each_result_follows_its_call(script, expected):
    def short(message):
        ids = [call["id"] for call in message.get("tool_calls", ())]
        return "".join([message["role"], *ids, message.get("tool_call_id", "")])

    assert " ".join(map(short, chat_messages("", prompt_items(list(items_of(script)))))) == expected


@pytest.mark.parametrize(
    "given",
    [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": ""}] * 256},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "\U0001f600" * 5000}]},
        {"type": "function_call", "id": "i" * 256, "call_id": "c" * 256, "name": "n" * 128, "arguments": "{}"},
    ],
)
def test_a_history_counts_the_memory_that_its_items_take(given):
    """That is what deleting them frees. What reading them allocates includes caches, which earlier tests may fill."""

    def allocated():
        gc.collect()  # which also empties the interpreter's free lists
        return tracemalloc.get_traced_memory()[0]

    history, text = History(SimpleNamespace(add=lambda *_, **__: None)), json.dumps(given)
    tracemalloc.start()
    for _ in range(100):
        history.add(read_item(json.loads(text), "item", None)[0])
    with_items = allocated()
    history.items.clear()
    taken = with_items - allocated()
    tracemalloc.stop()
    assert 0.8 * taken < history.nbytes < 2 * taken
