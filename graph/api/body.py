"""Reads a JSON, multipart or URL-encoded body into one dict of fields. Uploads become bytes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import Message

from stages.errors import BadRequest

FORM_TYPES = ("multipart/form-data", "application/x-www-form-urlencoded")
BRACKETED = re.compile(r"([^\[\]]+)(?:\[([^\[\]]+)\])?(\[\])?")  # name, name[], name[key], name[key][]
REPEATABLE = ("image", "url", "input_references")
JSON_TEXT = (
    *("extra_params", "extra_args", "sampling_params_list", "video_params"),
    *("extra_body", "images", "lora", "speaker_embedding"),
)
SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?(e[-+]?[0-9]{1,2})?", re.I | re.A)


async def read_fields(request: Request) -> dict[str, Any]:
    """Null means unset, so such fields are left out."""
    megabytes = request.app.state.config.max_body_mb
    limit, too_large = megabytes * 2**20, BadRequest("body", f"may be at most {megabytes} MiB")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    # `curl -d` labels JSON as a form unless it is told otherwise.
    if request.headers.get("content-type", "").lower().startswith(FORM_TYPES) and not re.match(rb"\s*\{", body):
        fields = without_nulls(await _form(request, bytes(body)), "body")
    else:
        fields = without_nulls(from_json(body, "body"), "body")
    for nested in map(fields.get, ("extra_body", "extra_params", "extra_args")):  # routes pick the model first
        if "model" not in fields and isinstance(nested, dict) and nested.get("model") is not None:
            fields["model"] = nested.pop("model")
    return fields


def without_nulls(value: Any, field: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRequest(field, "must be a JSON object")
    return {key: item for key, item in value.items() if item is not None}


def by_name(given: Iterable[tuple[str, Any]], aliases: Mapping[str, str]) -> dict[str, Any]:
    """Each field under its own name, wherever it stood and whichever alias it had."""
    fields: dict[str, Any] = {}
    for name, value in given:
        if aliases.get(name, name) in fields:
            raise BadRequest(name, "is given twice, in two places or under two names")
        fields[aliases.get(name, name)] = value
    return fields


def ignoring(fields: Sequence[str]) -> dict[str, str]:
    """The header that names the fields that went unused."""
    names = ",".join(quote(name[:64], safe="[]", errors="replace") for name in fields)
    return {"x-ignored-fields": names[:2000]} if names else {}


def from_json(text: str | bytes | bytearray, field: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRequest(field, f"is not valid JSON ({error})") from None


def scalar(value: Any) -> Any:
    """A form has only text, and a model option has no schema here to say that it is a number or a boolean."""
    return json.loads(value.lower()) if isinstance(value, str) and SCALAR.fullmatch(value) else value


def option_value(value: Any, field: str) -> Any:
    """A model option as JSON would give it. In a form, a list or an object is JSON text or repeated fields."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        return from_json(value, field)
    return [*map(scalar, value)] if isinstance(value, list) else scalar(value)


async def _form(request: Request, body: bytes) -> dict[str, Any]:
    async def replay() -> Message:
        return {"type": "http.request", "body": body}

    try:
        async with Request(request.scope, replay).form(max_part_size=len(body)) as form:
            items: list[tuple[str, Any]] = [
                (key, value if isinstance(value, str) else await value.read()) for key, value in form.multi_items()
            ]
    except (HTTPException, ValueError) as error:
        raise BadRequest("body", f"is not a valid form ({error})") from None
    fields: dict[str, Any] = {}
    for key, value in items:
        if value == "" and key not in ("prompt", "negative_prompt", "input"):
            continue
        name, inner, listed = found.groups() if (found := BRACKETED.fullmatch(key)) else (key, None, None)
        holder, slot = (fields.setdefault(name, {}), inner) if inner else (fields, name)
        listed = listed or key in REPEATABLE
        if not isinstance(holder, dict) or (slot in holder and not (listed and isinstance(holder[slot], list))):
            raise BadRequest(name, "is given twice")
        if name in JSON_TEXT and inner:
            value = scalar(value)
        if listed:
            holder.setdefault(slot, []).append(value)
        else:
            holder[slot] = from_json(value, key) if key in JSON_TEXT else value
    return fields
