"""Describes a route for OpenAPI from its task's fields.

Routes read their own bodies, which may be JSON or forms, so FastAPI cannot see the fields in their signatures.
"""

from collections.abc import Sequence
from typing import Any

from fastapi import Response
from pydantic import BaseModel

Schema = dict[str, Any]
JSON, EVENTS = "application/json", "text/event-stream"


def describe_route(
    *body: type[BaseModel],
    required: Sequence[str] | None = None,
    without: Sequence[str] = (),
    more: dict[str, Schema] | None = None,
    query: type[BaseModel] | None = None,
    replies: Sequence[str] = (),
) -> dict[str, Any]:
    """Arguments for a route's decorator.

    The body has the fields of all these models, and `more` for those that a task takes out before it parses, such as
    files. `replies` are the media types of a success, if it is not always JSON.
    """
    extra: Schema = {}
    if body:
        schemas = [_schema(model) for model in body]
        fields = {name: field for each in schemas for name, field in each["properties"].items() if name not in without}
        if required is None:
            required = [name for each in schemas for name in each.get("required", ()) if name not in without]
        schema = object_of(*required, **fields | (more or {}))
        content = {kind: {"schema": schema} for kind in (JSON, "multipart/form-data")}
        extra["requestBody"] = {"required": True, "content": content}
    if query:
        fields = _schema(query)["properties"]
        extra["parameters"] = [{"name": name, "in": "query", "schema": field} for name, field in fields.items()]
    success = {"response_class": Response, "responses": {200: {"content": {kind: {} for kind in replies}}}}
    return {"openapi_extra": extra, **(success if replies else {})}


def object_of(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def one_or_more(item: Schema) -> Schema:
    return {"anyOf": [item, list_of(item)]}


def _schema(model: type[BaseModel]) -> Schema:
    """With nested models written out in place, since a route cannot add to the description's components."""
    schema = model.model_json_schema(ref_template="{model}")
    nested = schema.pop("$defs", {})

    def expand(part: Any) -> Any:
        if isinstance(part, dict):
            merged = {**nested[part["$ref"]], **part} if "$ref" in part else part
            return {key: expand(value) for key, value in merged.items() if key != "$ref"}
        return [expand(each) for each in part] if isinstance(part, list) else part

    return dict(expand(schema))


TEXT = {"type": "string"}
FILE = TEXT | {"format": "binary", "description": "An upload in a form. In JSON, a data URL, base64 or an allowed URL"}
LINK = {"anyOf": [TEXT, object_of("url", url=TEXT)]}
IMAGE = {"anyOf": [FILE, object_of("image_url", image_url=LINK)]}
