"""Keeps the pictures of `response_format: url` for an hour. Their names cannot be guessed, so they need no key."""

import re
import secrets

from fastapi import APIRouter, HTTPException, Request, Response

from graph.api.common.describe import describe_route

LIFETIME_S = 3600
NAME = re.compile(r"[\w-]{32}\.(png|jpeg|webp|gif)", re.ASCII)
router = APIRouter()


async def keep(http: Request, picture: bytes, extension: str) -> str:
    """The picture's URL."""
    name = f"{secrets.token_urlsafe(24)}.{extension}"
    await http.app.state.runtime.storage.use(lambda store: store.put_result(name, picture, LIFETIME_S))
    return str(http.url_for("result", name=name))


@router.get("/v1/images/content/{name}", **describe_route(replies=["image/*"]))
async def result(http: Request, name: str) -> Response:
    if not (named := NAME.fullmatch(name)) or not (
        data := await http.app.state.runtime.storage.use(lambda s: s.result(name))
    ):
        raise HTTPException(404, "no such picture; a URL lasts an hour")
    return download(http, data, f"image/{named[1]}", name)


def download(http: Request, data: bytes, media_type: str, name: str) -> Response:
    """Players ask for one range at a time. Any other request gets the whole, as HTTP allows."""
    headers = {"accept-ranges": "bytes", "content-disposition": f'inline; filename="{name}"', "etag": f'"{name}"'}
    asked = re.fullmatch(r"bytes=([0-9]{0,18})-([0-9]{0,18})", http.headers.get("range", ""))
    if not asked or not any(asked.groups()):
        return Response(data, 200, headers, media_type)
    size, (first, last) = len(data), asked.groups()
    start, end = (int(first), min(int(last or size) + 1, size)) if first else (max(size - int(last), 0), size)
    if start >= end:
        raise HTTPException(416, f"range: the file has {size} bytes", {"content-range": f"bytes */{size}"})
    return Response(data[start:end], 206, headers | {"content-range": f"bytes {start}-{end - 1}/{size}"}, media_type)
