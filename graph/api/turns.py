"""Reads the messages of a chat into turns, with their pictures and videos cut down to what the model takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from graph.api.media import bytes_of
from graph.api.uploads import load_clip, load_sources
from graph.config import Config
from stages.errors import BadRequest
from stages.text_messages import Turn
from stages.video.messages import Clip, Sight

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
MAX_VIDEOS = 4
Part = tuple[str, Any]  # text, image_url or video_url, and what it holds


async def read_turns(
    messages: Sequence[dict[str, Any]], sight: Sight | None, options: Mapping[str, Any], config: Config
) -> tuple[Turn, ...]:
    kinds = ["text", *["image_url"] * bool(sight), *["video_url"] * bool(sight and sight.clips)]
    read = [(_role(message), _parts(message.get("content"), kinds)) for message in messages]
    given = {kind: [item for _, parts in read for its, item in parts if its == kind] for kind in kinds}
    if sight:
        sight = Sight(sight.pictures, sight.clips and sight.clips.given(options))
        try:
            sources = await load_sources(given["image_url"], sight.pictures, config)
            given |= {"image_url": [pixels for _, pixels in sources], "video_url": await _clips(given, sight, config)}
        except BadRequest as error:
            raise BadRequest("messages", str(error)) from None
    loaded, turns = {kind: iter(items) for kind, items in given.items()}, []
    for role, parts in read:
        content = tuple(next(loaded[kind]) for kind, _ in parts)
        texts = [part for part in content if isinstance(part, str)]
        turns.append(Turn(role, "\n".join(texts), content if len(texts) < len(content) else ()))
    return tuple(turns)


async def _clips(given: dict[str, list[Any]], sight: Sight, config: Config) -> list[Clip]:
    if sight.clips is None:
        return []
    if (count := len(given["video_url"])) > MAX_VIDEOS:
        raise BadRequest("video", f"at most {MAX_VIDEOS} videos may be given, got {count}")
    return [(await load_clip(await bytes_of(item, "video", config), sight.clips))[1] for item in given["video_url"]]


def _role(message: dict[str, Any]) -> str:
    if not isinstance(role := message.get("role"), str) or role not in ROLES:
        raise BadRequest("messages", f"a role must be one of {', '.join(ROLES)}, got {role!r:.40}")
    if message.get("tool_calls") or message.get("function_call"):
        raise BadRequest("messages", "may not hold tool calls")
    return ROLES[role]


def _parts(content: Any, kinds: Sequence[str]) -> list[Part]:
    parts = [_part(part) for part in (content if isinstance(content, list) else [content])]
    if any(kind not in kinds for kind, _ in parts):
        reads = ("only text", "only text and pictures", "only text, pictures and videos")[len(kinds) - 1]
        raise BadRequest(
            "messages", f"this model reads {reads}, so content must be a string or {' or '.join(kinds)} parts"
        )
    return parts


def _part(part: Any) -> Part:
    match part:
        case {"image_url": str() | dict() as picture} | {"image": str() | dict() as picture}:
            return "image_url", picture
        case {"video_url": str() | dict() as video} | {"video": str() | dict() as video}:
            return "video_url", video
        case str(text) | {"text": str(text)}:
            try:
                return "text", text.encode().decode()
            except UnicodeError:  # JSON can spell half of a surrogate pair, which no tokenizer takes
                raise BadRequest("messages", "must be valid Unicode") from None
    return "unknown", part
