"""Keeps the pictures of `response_format: url` for an hour, in a temporary folder."""

import asyncio
import secrets
import tempfile
import time
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import FileResponse

LIFETIME_S = 3600
router = APIRouter()


class ResultStore:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="stagegraph-")
        self._expiry: dict[str, float] = {}  # by file name, oldest first

    async def put(self, content: bytes, extension: str) -> str:
        self._sweep()
        name = f"{secrets.token_urlsafe(24)}.{extension}"
        await asyncio.to_thread(Path(self._folder.name, name).write_bytes, content)
        self._expiry[name] = time.monotonic() + LIFETIME_S
        return name

    def get(self, name: str) -> Path | None:
        self._sweep()
        return Path(self._folder.name, name) if name in self._expiry else None

    def _sweep(self) -> None:
        while self._expiry and self._expiry[oldest := next(iter(self._expiry))] <= time.monotonic():
            del self._expiry[oldest]
            Path(self._folder.name, oldest).unlink(missing_ok=True)


@router.get("/v1/images/content/{name}")
async def result(http: Request, name: str) -> FileResponse:
    path = http.app.state.results.get(name)
    if path is None:
        raise HTTPException(404, "no such picture; a URL lasts an hour")
    return FileResponse(path, media_type=f"image/{path.suffix[1:]}")
