import io
import json
import socket
import struct
import zlib

import pytest
from PIL import Image

from tests.support.api_client import CHAT, EDITS, GENERATIONS, QUICK, edit, encode_image, generate_image
from tests.support.models.tiny_glm import photo


def refused(reply, field, rule):
    assert reply.status_code == 400, reply.text[:300]
    error = reply.json()["error"]
    assert (error["type"], error["param"], error["code"]) == ("invalid_request_error", field, 400)
    assert error["message"].startswith(field)
    assert rule in error["message"]
    assert reply.headers["x-should-retry"] == "false"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("field", "value", "rule"),
    [
        ("prompt", None, "required"),
        ("prompt", " \n", "empty"),
        ("prompt", 5, "string"),
        ("prompt", "\ud800", "unicode"),
        pytest.param("prompt", "a" * 32_001, "at most 32000", id="long prompt"),
        pytest.param("prompt", '"' + "é" * 1024 + '"', "at most 2047 bytes", id="long quotation"),
        pytest.param("prompt", '""' * 5000, "at most 256 quotations", id="many quotations"),
        ("size", "0x0", "from 32 to 2048"),
        ("size", "big", "WIDTHxHEIGHT"),
        ("size", "4096x64", "from 32 to 2048"),
        ("size", "-64x64", "WIDTHxHEIGHT"),
        ("width", 0, "from 32 to 2048"),
        ("n", 0, "greater than or equal to 1"),
        ("n", 11, "less than or equal to 10"),
        ("n", True, "boolean"),
        ("num_inference_steps", 0, "greater than or equal to 1"),
        ("guidance_scale", float("nan"), "finite"),
        ("temperature", float("inf"), "finite"),
        ("top_p", 0, "greater than 0"),
        ("seed", 2**64, "less than"),
        ("seed", 1.5, "integer"),
        ("output_format", "svg", "'png'"),
        ("model", "another", "only 'tiny'"),
        ("negative_prompt", "blurry", "cannot honour"),
        ("lora", {"name": "x"}, "cannot honour"),
        ("background", "transparent", "cannot honour"),
        ("extra_params", [], "object"),
    ],
)
def test_a_bad_field_is_named_with_its_rule(client, field, value, rule, stream):
    refused(client.post(GENERATIONS, content=json.dumps(QUICK | {field: value, "stream": stream})), field, rule)


@pytest.mark.parametrize("route", [GENERATIONS, EDITS, CHAT])
@pytest.mark.parametrize(
    ("body", "rule"),
    [(b"", "JSON"), (b'{"prompt": "a', "JSON"), (b"[]", "object"), (b"\xff\xfe\xfa", "JSON"), (b"[" * 10**5, "JSON")],
    ids=["empty", "cut off", "a list", "not text", "deep"],
)
def test_a_body_that_is_no_object(client, route, body, rule):
    refused(client.post(route, content=body), "body", rule)


def test_an_oversized_body_is_refused_before_it_is_read(client, server):
    refused(client.post(GENERATIONS, content=(b" " * 2**20 for _ in range(9))), "body", "at most 8 MiB")
    refused(edit(client, b"x" * 9 * 2**20), "body", "at most 8 MiB")
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as connection:
        connection.sendall(f"POST {EDITS} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {2**33}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)


def claiming(side):
    """A tiny PNG whose header claims this size."""
    data = bytearray(encode_image(Image.new("1", (8, 8))))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("make", "rule"),
    [
        (lambda: encode_image(photo(96, 96))[:2000], "cut off"),
        (lambda: encode_image(photo(256, 256), "JPEG")[:3000], "cut off"),
        (lambda: b"%PDF-1.7", "not a picture"),
        (io.BytesIO, "not a picture"),
        (lambda: claiming(9000), "at most 67108864 pixels"),
        (lambda: claiming(100_000), "at most 67108864 pixels"),
        (lambda: encode_image(photo(400, 64)), "at most 4 times"),
    ],
)
def test_a_bad_upload(client, make, rule):
    refused(edit(client, make()), "image", rule)


def test_an_edit_that_cannot_be_honoured(client):
    source = encode_image(photo(64, 64))
    refused(client.post(EDITS, data=QUICK), "image", "at least one")
    refused(edit(client, *[source] * 17), "image", "at most 16")
    refused(client.post(EDITS, data=QUICK, files={"image": source, "mask": source}), "mask", "cannot honour")
    refused(client.post(EDITS, json=QUICK | {"image": "data:image/png;base64,a"}), "image", "base64")


def test_bad_chat(client):
    hello = [{"role": "user", "content": "a cat"}]
    refused(client.post(CHAT, json={"messages": "a cat"}), "messages", "list")
    refused(client.post(CHAT, json={"messages": []}), "messages", "empty")
    refused(client.post(CHAT, json={"messages": hello, "modalities": ["text"]}), "modalities", "pictures only")
    refused(client.post(CHAT, json={"messages": hello, "seed": 1, "extra_body": {"seed": 1}}), "seed", "twice")


def test_the_next_request_works(client):
    refused(client.post(GENERATIONS, json=QUICK | {"prompt": " "}), "prompt", "empty")
    assert generate_image(client).size == (64, 64)
