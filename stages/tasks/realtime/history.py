"""A session's conversation, and the chat messages that a model is given for it."""

import itertools
from collections.abc import Sequence

from stages.errors import BadRequest
from stages.tasks.realtime.events import Events, Json, SessionError, new_id
from stages.tasks.realtime.formats import AudioFormat
from stages.tasks.realtime.items import Item, read_item

MAX_ITEMS = 4000
MAX_BYTES = 8 * 2**20


class History:
    """Past its limits it deletes its oldest items, less the system messages, and tells the client."""

    def __init__(self, events: Events) -> None:
        self.events, self.id = events, new_id("conv")
        self.items: list[Item] = []
        self.nbytes = 0  # when an item last came or went

    def find(self, item_id: str, name: str = "item_id", code: str = "item_not_found") -> Item:
        if (item := next((each for each in self.items if each.id == item_id), None)) is None:
            raise SessionError(name, f"the conversation has no item {item_id[:256]!r}", code)
        return item

    def read_input(self, given: Sequence[Json], audio_format: AudioFormat) -> list[Item]:
        """The items that one response reads in place of the conversation."""
        known, items, nbytes = {item.id: item for item in self.items}, [], 0
        for index, each in enumerate(given):
            name = f"response.input.{index}"
            if each.get("type") == "item_reference":
                item = known.get(str(each.get("id"))) or self.find(str(each.get("id")), f"{name}.id")
            else:
                item, audio = read_item(each, name, audio_format)
                if audio:
                    raise BadRequest(name, "may hold no audio; add the item to the conversation, and refer to it here")
            items.append(item)
            if (nbytes := nbytes + item.nbytes) > MAX_BYTES:
                raise BadRequest("response.input", f"may take at most {MAX_BYTES >> 20} MiB")
        return items

    def check_new(self, item: Item, after: str | None) -> int:
        """Returns the item's place. `after` is an id, "root" for the start, or None for the end."""
        if any(each.id == item.id for each in self.items):
            raise SessionError("item.id", f"the conversation has {item.id!r} already", "item_create_duplicate_item_id")
        place = len(self.items) if after is None else 0
        if after not in (None, "root"):
            place = self.items.index(self.find(str(after), "previous_item_id")) + 1
        calls = (each.call_id for each in self.items[:place] if each.type == "function_call")
        if item.type == "function_call_output" and item.call_id not in calls:
            raise SessionError("item.call_id", f"no earlier call has the id {item.call_id!r}", "invalid_tool_call_id")
        return place

    def add(self, item: Item, place: int | None = None) -> None:
        self.items.insert(len(self.items) if place is None else place, item)
        self.events.add("conversation.item.added", previous_item_id=self.previous_id(item), item=item.json())
        self.nbytes = sum(each.nbytes for each in self.items)
        for oldest in sorted((each for each in self.items if each is not item), key=lambda each: each.role == "system"):
            if len(self.items) <= MAX_ITEMS and self.nbytes <= MAX_BYTES:
                break
            self.nbytes -= oldest.nbytes
            self._remove(oldest)

    def finish(self, item: Item) -> None:
        if item in self.items:
            self.events.add("conversation.item.done", previous_item_id=self.previous_id(item), item=item.json())

    def delete(self, item: Item) -> None:
        self._remove(item)
        self.nbytes = sum(each.nbytes for each in self.items)

    def truncate(self, item: Item, heard_ms: int) -> None:
        """A later call may restore words, since a client knows what it played better than the server's estimate."""
        if item.spoken is None:
            raise SessionError("item_id", "only an answer that was spoken can be truncated", "unsupported_content_type")
        heard_ms = min(heard_ms, round(item.spoken.length_ms))
        item.content[0].text, item.is_truncated = item.spoken.text_until(heard_ms), True
        self.events.add("conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=heard_ms)

    def previous_id(self, item: Item) -> str | None:
        return self.items[place - 1].id if (place := self.items.index(item)) else None

    def _remove(self, item: Item) -> None:
        self.items.remove(item)
        self.events.add("conversation.item.deleted", item_id=item.id)


def unanswered(items: Sequence[Item]) -> list[Item]:
    """Those after the model's last words or call, newest first."""

    def is_answer(item: Item) -> bool:
        return item.type == "function_call" or (item.role == "assistant" and bool(item.text))

    return list(itertools.takewhile(lambda item: not is_answer(item), reversed(items)))


def prompt_items(items: Sequence[Item], *, with_dropped: bool = False) -> list[Item]:
    """The items as a model reads them."""
    return _with_calls_moved(items if with_dropped else _without_dropped(items))


def _without_dropped(items: Sequence[Item]) -> list[Item]:
    """A dropped call stays if its result does."""
    calls: dict[str, Item] = {}
    answered: set[Item] = set()
    for item in items:
        if item.type == "function_call":
            calls[item.call_id] = item
        elif not item.is_dropped and item.call_id in calls:
            answered.add(calls[item.call_id])
    return [item for item in items if not item.is_dropped or item in answered]


def _with_calls_moved(items: Sequence[Item]) -> list[Item]:
    """Chat templates need a tool's result right after its call.

    The talk goes on while a slow tool works. Then the call moves down to its result, which is what is to be answered.
    """
    ordered: list[Item | None] = []
    calls: dict[str, Item] = {}
    waiting: dict[str, int] = {}  # the places of the calls that have no result yet
    latest, has_results = set[str](), False  # the calls of the last assistant message, if only results follow it
    for item in items:
        call = None
        if item.type == "function_call":
            call = calls[item.call_id] = item
        elif item.type == "function_call_output" and item.call_id not in latest:
            call = calls.get(item.call_id)
            if item.call_id in waiting:
                ordered[waiting[item.call_id]] = None
        if item.text or (call and has_results):
            latest, has_results = set(), False
        if call:
            waiting[call.call_id] = len(ordered)
            latest.add(call.call_id)
            ordered.append(call)
        if item is not call:
            has_results |= waiting.pop(item.call_id, None) is not None
            ordered.append(item)
    return [item for item in ordered if item]


def chat_messages(instructions: str, items: Sequence[Item]) -> list[Json]:
    """Messages of one role in a row are joined, since many chat templates need the roles to alternate."""
    messages: list[Json] = [{"role": "system", "content": [instructions]}] if instructions else []
    calls: set[str] = set()
    for item in items:
        last: Json = messages[-1] if messages else {"role": None}
        if item.type == "function_call":
            if last["role"] != "assistant":
                messages.append(last := {"role": "assistant", "content": []})
            last.setdefault("tool_calls", []).append(item.tool_call())
            calls.add(item.call_id)
        elif item.type == "function_call_output":
            if item.call_id in calls:
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": [item.output]})
        elif item.text and item.role == last["role"] and "tool_calls" not in last:
            last["content"].append(item.text)
        elif item.text:
            messages.append({"role": item.role, "content": [item.text]})
    if not messages:
        raise BadRequest("instructions", "there are none, and the conversation is empty, so there is nothing to answer")
    return [message | {"content": "\n".join(message["content"])} for message in messages]


def oldest_turns(items: Sequence[Item], kept_share: float) -> list[Item]:
    """What to leave out of a prompt that is too long. The system messages and the user's last turn always stay."""
    turns = [item for item in items if item.role != "system"]
    excess, cut = (1 - kept_share) * sum(item.size for item in turns), 0
    for place, item in enumerate(turns):
        if place and item.role == "user":
            cut = place
            if excess <= 0:
                break
        excess -= item.size
    return turns[:cut]
