"""The loads of `benchmarks.isolation`: each is one client that sends too much, too slowly, or reads nothing.

Each load runs, calls `run_other_client` at its peak, and returns the statuses of its own requests.
"""

import asyncio
import base64
import contextlib
import functools
import io
import json
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import aiohttp
import av
import numpy as np
import safetensors.numpy
from PIL import Image
from yarl import URL

MIB = 2**20
GENERATIONS, ADMIN_KEY = "/v1/images/generations", "isolation-trial"
PICTURES, VIDEOS = "pictures", "videos"  # served names: a model that cannot edit, and one that takes video input
OtherClient = Callable[[], Awaitable[None]]


@functools.cache
def bodies() -> dict[str, bytes]:
    """Builds the large request bodies. It is called before the trial, so that it delays no measurement."""
    picture, clip = io.BytesIO(), io.BytesIO()
    Image.new("RGB", (8192, 8192), "teal").save(picture, "png")
    with av.open(clip, "w", "mp4") as file:
        stream = file.add_stream("libx264", 12, options={"preset": "ultrafast"})
        stream.width, stream.height, stream.pix_fmt = 1920, 1080, "yuv420p"
        frame = av.VideoFrame.from_ndarray(np.full((1080, 1920, 3), 99, np.uint8), "rgb24").reformat(format="yuv420p")
        for frame.pts in range(69):
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    urls = [f"data:;base64,{base64.b64encode(each.getvalue()).decode()}" for each in (picture, clip)]
    parts = [*[{"type": "video_url", "video_url": {"url": urls[1]}}] * 4, {"type": "text", "text": "What happens?"}]
    chat = {"model": VIDEOS, "messages": [{"role": "user", "content": parts}], "max_tokens": 2}
    return {
        "keys": b'{"prompt":"a",' + b",".join(b'"%x":0' % index for index in range(5_700_000)) + b"}",
        "lists": b'{"prompt":"a","x":[' + b"[]," * 20_000_000 + b"[]]}",
        "numbers": b'{"prompt":"a","latents":[' + b"0.1234567," * 5_900_000 + b"0]}",
        "edit": json.dumps({"model": PICTURES, "prompt": "a", "image": [urls[0]] * 3}).encode(),
        "clips": json.dumps(chat | {"resolution": "video_192p"}).encode(),
    }


async def post(session: aiohttp.ClientSession, path: str, body: bytes) -> int:
    async with session.post(path, data=io.BytesIO(body)) as reply:
        await reply.read()
        return reply.status


@contextlib.asynccontextmanager
async def raw_request(url: URL, body: bytes, length: int, *headers: str) -> AsyncIterator[Callable[[], Awaitable[int]]]:
    """Sends `body` with a content-length of `length`. Yields a function that reads only the response's status."""
    loop, lines = asyncio.get_running_loop(), [f"host: {url.authority}", f"content-length: {length}", *headers]

    async def status() -> int:
        return int((await loop.sock_recv(connection, 12))[9:])

    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setblocking(False)
        await loop.sock_connect(connection, (url.host, url.port))
        await loop.sock_sendall(connection, "\r\n".join([f"POST {GENERATIONS} HTTP/1.1", *lines, "", ""]).encode())
        await loop.sock_sendall(connection, body)
        yield status


async def large_json(session: aiohttp.ClientSession, url: URL, run_other_client: OtherClient) -> list[Any]:
    async def send() -> list[int]:
        refused = [post(session, GENERATIONS, bodies()[name]) for name in ("keys", "lists")]
        return [*await asyncio.gather(*refused), await post(session, "/v1/rollouts", bodies()["numbers"])]

    return (await asyncio.gather(send(), run_other_client()))[0]


async def huge_pictures(session: aiohttp.ClientSession, url: URL, run_other_client: OtherClient) -> list[Any]:
    edits = asyncio.gather(*(post(session, "/v1/images/edits", bodies()["edit"]) for _ in range(3)))
    return [*(await asyncio.gather(edits, run_other_client()))[0]]


async def stalled_uploads(session: aiohttp.ClientSession, url: URL, run_other_client: OtherClient) -> list[Any]:
    async with contextlib.AsyncExitStack() as stack:
        half = b" " * 50 * MIB
        for _ in range(10):
            await stack.enter_async_context(raw_request(url, half, 60 * MIB))
        status = await stack.enter_async_context(raw_request(url, b"{", 1000, "x-request-timeout: 2"))
        await run_other_client()
        return [await asyncio.wait_for(status(), 10)]


async def unread_stream(session: aiohttp.ClientSession, url: URL, run_other_client: OtherClient) -> list[Any]:
    """Opens a stream and never reads it. A trainer's commit of a no-op LoRA must still succeed."""
    fields = {"model": PICTURES, "prompt": "a", "size": "192x192", "n": 6, "num_inference_steps": 2, "stream": True}
    body, admin = json.dumps(fields | {"partial_images": 1}).encode(), {"authorization": f"Bearer {ADMIN_KEY}"}
    shapes = {"img_in.lora_A.weight": (1, 64), "img_in.lora_B.weight": (32, 1)}
    bucket = safetensors.numpy.save({name: np.zeros(shape, np.float32) for name, shape in shapes.items()})
    async with raw_request(url, body, len(body)) as status:
        opened = await status()
        async with session.post("/v1/weights/updates", headers=admin) as reply:
            path = f"/v1/weights/updates/{(await reply.json())['id']}"
        (await session.put(f"{path}/buckets/0", data=bucket, headers=admin)).raise_for_status()
        commit = session.post(f"{path}/commit", json={"buckets": 1}, headers=admin)
        return [opened, (await asyncio.gather(commit, run_other_client()))[0].status]


async def waiting_sockets(session: aiohttp.ClientSession, url: URL, run_other_client: OtherClient) -> list[Any]:
    """Leaves speech WebSockets idle in mid-sentence. Speech requests must succeed then, and after they close."""
    speech = json.dumps({"input": "Hello.", "seed": 1}).encode()
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(8):
            websocket = await stack.enter_async_context(session.ws_connect("/v1/audio/speech/stream"))
            await websocket.send_json({"type": "session.config", "split_granularity": "sentence"})
            await websocket.send_json({"type": "input.text", "text": "Good morning. This is only half of"})
        await asyncio.gather(run_other_client(), asyncio.sleep(8))
        during = await post(session, "/v1/audio/speech", speech)
    return [during, await post(session, "/v1/audio/speech", speech)]


async def large_clips(session: aiohttp.ClientSession, url: URL, run_other_client: OtherClient) -> list[Any]:
    return [(await asyncio.gather(post(session, "/v1/chat/completions", bodies()["clips"]), run_other_client()))[0]]


# Each load, with the statuses that its requests should get.
LOADS = {
    large_json: [400, 400, 400],
    huge_pictures: [400, 400, 400],
    stalled_uploads: [504],
    unread_stream: [200, 200],
    waiting_sockets: [200, 200],
    large_clips: [200],
}
