"""`/openapi.json`. Routes read their own bodies, which may be JSON or forms, so FastAPI has to be told of them."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from graph.api.audio import speech, voices
from graph.api.chat import routes as chat
from graph.api.chat.messages import ROLES
from graph.api.chat.protocol import TextFields
from graph.api.middleware import auth
from graph.api.rl import weights
from graph.api.videos import routes as videos
from stages.requests.image_fields import ImageFields
from stages.tasks.rollout_fields import NEGATIVE, PROMPT, RolloutFields
from stages.tasks.video_fields import SOURCES, VideoFields

Schema = dict[str, Any]
JSON, EVENTS, SCHEMAS = "application/json", "text/event-stream", "#/components/schemas/"


def _object(*required: str, **properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(required)}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _some(item: Schema) -> Schema:
    return {"anyOf": [item, _list(item)]}


def _fields(*models: type[BaseModel], needs: tuple[str, ...] | None = None, **more: Schema) -> Schema:
    """One object with the fields of all the models."""
    schemas = [model.model_json_schema(ref_template=SCHEMAS + "{model}") for model in models]
    merged = {key: {k: v for each in schemas for k, v in each.get(key, {}).items()} for key in ("properties", "$defs")}
    required = [name for each in schemas for name in each.get("required", ())] if needs is None else needs
    return _object(*required, **merged["properties"] | more) | {"$defs": merged["$defs"]}


TEXT, NUMBERS = {"type": "string"}, _list({"type": "number"})
FILE = TEXT | {"format": "binary", "description": "An upload in a form. In JSON, a data URL, base64 or an allowed URL"}
LINK = {"anyOf": [TEXT, _object("url", url=TEXT)]}
PICTURE = {"anyOf": [FILE, _object("image_url", image_url=LINK)]}
SOURCE = {"anyOf": [*PICTURE["anyOf"], _object("video_url", video_url=LINK), _object("id", id=TEXT)]}
PART = _object(type={"enum": ["text", "image_url", "video_url"]}, text=TEXT, image_url=LINK, video_url=LINK)
MESSAGES = _list(_object("role", "content", role={"enum": list(ROLES)}, content={"anyOf": [TEXT, _list(PART)]}))
ERROR = _object(
    "error",
    error=_object("message", message=TEXT, type=TEXT, param={"type": ["string", "null"]}, code={"type": "integer"}),
)


def _bodies() -> dict[str, Schema]:
    """By path, for POST."""
    pictures = dict.fromkeys(("image", "images", "url"), _some(PICTURE))
    shapes = (_some(TEXT), _some(_list({"type": "integer"})), _some(NUMBERS), _some(_list(NUMBERS)), _some(NUMBERS))
    prompts = dict(zip(PROMPT + NEGATIVE, shapes * 2, strict=True))
    modalities = _list({"enum": ["text", "audio", "image"]})
    talk = _fields(ImageFields, TextFields, needs=("messages",), messages=MESSAGES, modalities=modalities)
    for name in ("prompt", "response_format"):
        del talk["properties"][name]
    video = _fields(VideoFields, needs=None, **dict.fromkeys(SOURCES, SOURCE))
    return {
        "/v1/images/generations": _fields(ImageFields),
        "/v1/images/edits": _fields(ImageFields, needs=None, **pictures),
        "/v1/rollouts": _fields(
            ImageFields, RolloutFields, needs=(), latents=_some(_list(NUMBERS)), tensors=TEXT, **prompts, **pictures
        ),
        "/v1/chat/completions": talk,
        "/v1/chat/completions/{name}/abort": _fields(chat.Abort),
        "/v1/videos": video,
        "/v1/videos/sync": video,
        "/v1/videos/edits": _fields(VideoFields, needs=("prompt", "video"), video=SOURCE),
        "/v1/videos/{name}/remix": _fields(VideoFields),
        "/v1/audio/speech": _fields(speech.SpeechFields, ref_audio=FILE),
        "/v1/audio/voices": _fields(voices.Upload, audio_sample=FILE),
        "/v1/weights": _fields(weights.FromFiles),
        "/v1/weights/resume": _fields(weights.Resume),
        "/v1/weights/updates/{name}/commit": _fields(weights.FromBuckets),
    }


QUERIES: dict[tuple[str, str], type[BaseModel]] = {
    ("get", "/v1/videos"): videos.Page,
    ("get", "/v1/videos/{name}/content"): videos.Content,
    **{(method, "/v1/audio/voices"): voices.Query for method in ("get", "post")},
}
REPLIES = {
    **dict.fromkeys(("/v1/images/generations", "/v1/images/edits"), (JSON, EVENTS, "image/*", "application/zip")),
    "/v1/images/content/{name}": ("image/*",),
    "/v1/rollouts": ("application/octet-stream",),
    "/v1/chat/completions": (JSON, EVENTS),
    "/v1/videos/sync": ("video/mp4",),
    "/v1/videos/{name}/content": ("video/mp4", "image/*"),
    "/v1/audio/speech": ("audio/*", EVENTS),
}


def install(app: FastAPI) -> None:
    plain = app.openapi

    def describe() -> Schema:
        return app.openapi_schema or _completed(plain(), keyed=bool(app.state.config.api_keys))

    app.openapi = describe  # type: ignore[method-assign]


def _completed(description: Schema, *, keyed: bool) -> Schema:
    bodies, components = _bodies(), description.setdefault("components", {})
    components["securitySchemes"] = {name: {"type": "http", "scheme": "bearer"} for name in ("api_key", "admin_key")}
    schemas = components.setdefault("schemas", {})
    schemas["Error"] = ERROR
    for name in ("HTTPValidationError", "ValidationError"):
        schemas.pop(name, None)
    for path, methods in description["paths"].items():
        for method, operation in methods.items():
            if method == "post" and path in bodies:
                body = dict(bodies[path])
                schemas |= body.pop("$defs")
                kinds = (JSON, "multipart/form-data")
                operation["requestBody"] = {"required": True, "content": {kind: {"schema": body} for kind in kinds}}
            elif method == "put":
                bucket = {"application/octet-stream": {"schema": TEXT | {"format": "binary"}}}
                operation["requestBody"] = {"required": True, "description": "A safetensors file", "content": bucket}
            if query := QUERIES.get((method, path)):
                for name, schema in query.model_json_schema()["properties"].items():
                    operation.setdefault("parameters", []).append({"name": name, "in": "query", "schema": schema})
            replies = operation["responses"]
            replies.pop("422", None)
            replies["default"] = {"description": "An error", "content": {JSON: {"schema": {"$ref": f"{SCHEMAS}Error"}}}}
            if path in REPLIES:
                replies["200"]["content"] = {kind: {} for kind in REPLIES[path]}
            if path == "/health":
                replies["503"] = {"description": "Some stage cannot serve", "content": {JSON: {}}}
            if auth.ADMIN.fullmatch(path):
                operation["security"] = [{"admin_key": []}]
            elif keyed and not auth.OPEN.fullmatch(path):
                operation["security"] = [{"api_key": []}]
    return description
