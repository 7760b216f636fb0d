"""The bytes of a file in a request: an upload, base64, a data URL, or a URL whose host the operator allows."""

import asyncio
import base64
from typing import Any

import aiohttp
from yarl import URL

from graph.config.schema import Config
from stages.errors import BadRequest

FETCH_TIMEOUT_S = 30


async def bytes_of(item: Any, field: str, config: Config) -> bytes:
    while isinstance(item, dict) and (keys := item.keys() & {"image_url", "video_url", "url", "image"}):
        item = item[min(keys)]
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str):
        raise BadRequest(field, "must be an uploaded file, a data URL or an object with its URL")
    if "://" in item[:16]:
        return await _fetch(item, field, config)
    try:
        return await asyncio.to_thread(_from_base64, item)
    except ValueError:
        raise BadRequest(field, "is not valid base64") from None


def _from_base64(text: str) -> bytes:
    """A browser's recording has a comma in its media type, as in `video/webm;codecs=vp8,opus`."""
    return base64.b64decode(text.rpartition(",")[2] if text.startswith("data:") else text)


async def _fetch(address: str, field: str, config: Config) -> bytes:
    """Redirects are not followed: they could lead to a host that is not allowed."""
    limit, data = config.max_body_mb * 2**20, bytearray()
    try:
        url = URL(address)
        if url.scheme not in ("http", "https") or url.host not in [host.lower() for host in config.allowed_media_hosts]:
            raise BadRequest(field, "this URL's host is not in allowed_media_hosts; send the file or a data URL")
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(FETCH_TIMEOUT_S)) as session,
            session.get(url, allow_redirects=False) as reply,
        ):
            if reply.status != 200:
                raise BadRequest(field, f"its URL answered with status {reply.status}")
            async for chunk in reply.content.iter_any():
                data += chunk
                if len(data) > limit:
                    raise BadRequest(field, f"the file at its URL may be at most {config.max_body_mb} MiB")
    except BadRequest:
        raise
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise BadRequest(field, f"its URL could not be fetched ({type(error).__name__})") from None
    return bytes(data)
