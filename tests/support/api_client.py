"""A client's side of the image routes and of `/v1/stages`, and comparisons of images."""

import base64
import contextlib
import http.client
import io
import json
import time

import numpy as np
from PIL import Image

GENERATIONS, EDITS, CHAT = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"
QUICK = {"prompt": "a cat", "size": "64x64", "num_inference_steps": 2, "seed": 1}


def opened(text):
    """A picture from base64 or a data URL."""
    return Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])))


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


def pictures(reply):
    assert reply.status_code == 200, reply.text
    return [opened(item["b64_json"]) for item in reply.json()["data"]]


def draw(client, **fields):
    return pictures(client.post(GENERATIONS, json=QUICK | fields))[0]


def edit(client, *files, **fields):
    return client.post(EDITS, data=QUICK | fields, files=[("image[]", ("upload", file)) for file in files])


def distance(a, b):
    """The largest difference in grey levels."""
    assert a.size == b.size
    return np.abs(np.asarray(a, int) - np.asarray(b, int)).max()


def events(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def stages(client):
    return {row["name"]: row for row in client.get("/v1/stages").json()["data"]}


@contextlib.contextmanager
def leaving(client, fields):
    """Sends a request, reads nothing, and hangs up at the end of the block."""
    with contextlib.closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        connection.request("POST", GENERATIONS, json.dumps(fields))
        yield


def in_flight(api):
    return sum(row["running"] + row["queued"] for row in stages(api).values())
