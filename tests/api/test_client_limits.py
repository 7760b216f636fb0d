"""What one client sends, or fails to read, costs other clients nothing."""

import asyncio
import contextlib
import http.client
import io
import json
import random
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest

from graph.api.common import body_limits
from stagegraph.client import Client
from tests.support.api_client import (
    CHAT,
    EDITS,
    GENERATIONS,
    QUICK,
    decode_image,
    generate_image,
    images_of,
    pixel_distance,
    sse_events,
    wait_until,
)
from tests.support.models.qwen_reference import lora, run
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import refused_param

pytestmark = pytest.mark.slow

KEY, ROLLOUTS, MIB = "sesame", "/v1/rollouts", 2**20
FORM = {"content-type": "application/x-www-form-urlencoded"}


@pytest.fixture(scope="module")
def api(qwen):
    with serve_in_process(model=str(qwen.folder), admin_key=KEY, max_body_mb=8) as client:
        client.headers["authorization"] = f"Bearer {KEY}"
        yield client


@contextlib.contextmanager
def sent(api, path, body, length=None, method="POST", **headers):
    """A connection with a small receive buffer, on which `body` has been sent of the `length` that was promised."""
    with contextlib.closing(http.client.HTTPConnection(api.base_url.host, api.base_url.port)) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.settimeout(20)
        connection.sock.connect((api.base_url.host, api.base_url.port))
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers |= {"content-length": length or len(body), "authorization": f"Bearer {KEY}"}
        connection.request(method, path, body, headers)
        yield connection


@pytest.mark.parametrize("path", [GENERATIONS, CHAT, ROLLOUTS, "/v1/videos", "/v1/audio/speech", "/v1/weights"])
def test_too_many_json_items_are_refused_unparsed(api, path):
    lists = b'{"prompt": "a", "x": [' + b"[]," * MIB + b"[]]}"
    keys = b'{"prompt": "a",' + b",".join(b'"%x":0' % index for index in range(300_000)) + b"}"
    for body in (lists, keys, lists.decode().encode("utf-16"), json.dumps(dict.fromkeys(range(5000)))):
        reply = api.post(path, content=body)
        assert (refused_param(reply), "at most" in reply.text) == ("body", True)


def test_a_refusal_takes_little_memory(api):
    body = b'{"x": [' + b"[]," * 2 * MIB + b"[]]}"
    tracemalloc.start()
    try:
        refused_param(api.post(GENERATIONS, content=body))
        assert tracemalloc.get_traced_memory()[1] < 5 * len(body)  # the lists would take 20 times
    finally:
        tracemalloc.stop()


def test_only_items_outside_strings_count(monkeypatch):
    from stages.requests import json_limits

    def made(depth):
        if not depth:
            return "".join(rng.choices('\\"[{,a\n猫', k=rng.randint(0, 12)))
        items = [made(rng.randrange(depth)) for _ in range(rng.randint(1, 4))]
        return items if rng.random() < 0.5 else {f"{made(0)}{index}": item for index, item in enumerate(items)}

    def count(value):
        items = [] if isinstance(value, str) else value.values() if isinstance(value, dict) else value
        return len(items) + sum(map(count, items))

    rng = random.Random(0)
    for size in range(1, 200):
        monkeypatch.setattr(json_limits, "SLICE", 1 + size % 9)
        value = made(4)
        assert json_limits.parse_json(json.dumps(value).encode(), "body") == (value, count(value))


def test_only_a_rollouts_tensors_may_hold_many_numbers(api):
    many = [0] * 150_000
    assert api.post(ROLLOUTS, json=QUICK | {"prompt": None, "prompt_embeds": [[0.5] * 24] * 6000}).status_code == 200
    for path, field in ((ROLLOUTS, "seed"), (ROLLOUTS, "other"), (GENERATIONS, "prompt_embeds")):
        assert refused_param(api.post(path, json=QUICK | {field: many})) == "body"
    ids = {"prompt": None, "prompt_token_ids": [*many[:1000], "a" * 1000]}
    assert refused_param(api.post(ROLLOUTS, json=QUICK | ids)) == "prompt_token_ids"


def test_forms_have_the_same_limits(api, monkeypatch):
    from graph.api.common import forms

    array = json.dumps([0] * 60_000)
    assert refused_param(api.post(EDITS, files={"images": (None, json.dumps([[]] * 120_000))})) == "images"
    assert refused_param(api.post(EDITS, files={"images": (None, array), "lora": (None, array)})) == "body"
    assert refused_param(api.post(GENERATIONS, content=b"&" * MIB, headers=FORM)) == "body"
    prompt = "a 猫 & 100% of +%41"
    for size in (1, 2, 5):
        monkeypatch.setattr(forms, "SLICE", size)
        [ours] = images_of(api.post(GENERATIONS, content=urlencode(QUICK | {"prompt": prompt}), headers=FORM))
        assert pixel_distance(ours, generate_image(api, prompt=prompt)) == 0
    monkeypatch.setattr(forms, "MAX_CPU_S", 0.01)
    assert "to parse" in api.post(GENERATIONS, content=b"prompt=" + b"%41" * MIB, headers=FORM).text


def test_the_server_answers_while_a_large_body_is_parsed(api, monkeypatch):
    parsing, answered, loads = threading.Event(), threading.Event(), json.loads

    def slowly(text, **options):
        if len(text) > 5 * MIB:
            parsing.set()
            assert answered.wait(20)
        return loads(text, **options)

    monkeypatch.setattr(json, "loads", slowly)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(generate_image, api, user="a" * 6 * MIB)
        assert parsing.wait(20)
        medium = generate_image(api, user="a" * MIB)
        answered.set()
        assert pixel_distance(large.result(), medium) == 0


def test_a_body_that_trickles_meets_its_deadline(api):
    bucket = f"/v1/weights/updates/{api.post('/v1/weights/updates').json()['id']}/buckets/0"
    for method, path in (("POST", GENERATIONS), ("PUT", bucket)):
        with sent(api, path, b"{", 1000, method, x_request_timeout="0.2") as connection:
            assert connection.getresponse().status == 504


def test_a_body_that_stalls_needs_no_deadline(api, monkeypatch):
    monkeypatch.setattr(body_limits, "PROGRESS_S", 0.3)
    with sent(api, GENERATIONS, b" " * MIB, 2 * MIB) as connection:
        assert connection.getresponse().status == 408


def test_half_sent_bodies_stay_out_of_memory_and_give_way(api):
    half, expected = b" " * 7 * MIB, generate_image(api)
    tracemalloc.start()
    try:
        with contextlib.ExitStack() as stack:
            stalled = [stack.enter_context(sent(api, GENERATIONS, half, 8 * MIB)) for _ in range(20)]  # over 16 x 8 MiB
            assert tracemalloc.get_traced_memory()[0] < 30 * MIB
            tracemalloc.stop()
            assert pixel_distance(generate_image(api, user="a" * 7 * MIB), expected) == 0
            oldest = stalled[0].getresponse()
            assert (oldest.status, oldest.headers["x-should-retry"]) == (429, "true")
            stalled[-1].send(json.dumps(QUICK).ljust(MIB).encode())
            assert stalled[-1].getresponse().status == 200
    finally:
        tracemalloc.stop()


def test_a_large_reply_comes_whole(api, monkeypatch):
    from graph.api.common import replies

    expected = generate_image(api)
    monkeypatch.setattr(replies, "PIECE_BYTES", 1000)
    assert pixel_distance(generate_image(api), expected) == 0


LONG_STREAM = json.dumps(QUICK | {"size": "192x192", "n": 6, "stream": True, "partial_images": 1}).encode()


def test_a_stream_that_is_not_read_holds_up_no_commit(api, qwen, monkeypatch):
    monkeypatch.setattr("graph.runtime.weight_versions.DRAIN_S", 20)
    with Client(str(api.base_url), admin_key=KEY) as trainer, sent(api, GENERATIONS, LONG_STREAM) as connection:
        reply = connection.getresponse()
        trainer.update_weights(lora(qwen.transformer, 1))
        trainer.load_weights(remove_lora=True)
        done = {event["index"]: event for event in sse_events(reply.read().decode()) if "seed" in event}
    assert {event["weights_version"] for event in done.values()} == {0}
    assert pixel_distance(decode_image(done[5]["b64_json"]), run(qwen, "a cat", size=(192, 192), steps=2, seed=6)) <= 1


def test_a_stream_that_is_not_read_ends_at_its_deadline(api):
    def ended():
        return [line for line in api.get("/metrics").text.splitlines() if line.startswith("stagegraph_requests_total")]

    before = ended()
    with sent(api, GENERATIONS, LONG_STREAM, x_request_timeout="4") as connection:
        assert connection.getresponse().status == 200
        wait_until(lambda: ended() != before, 20)


def test_a_request_that_waits_for_a_commit_meets_its_deadline(api, monkeypatch):
    updater, adopting, answered = api.links["dit"].stage.updater, threading.Event(), threading.Event()
    adopt, in_time = updater.adopt, []
    monkeypatch.setattr(
        updater, "adopt", lambda weights: (adopting.set(), in_time.append(answered.wait(10)), adopt(weights))
    )
    with ThreadPoolExecutor() as pool:
        commit = pool.submit(api.post, "/v1/weights", json={"remove_lora": True})
        assert adopting.wait(20)
        reply = api.post(GENERATIONS, json=QUICK, headers={"x-request-timeout": "0.2"})
        answered.set()
        assert (reply.status_code, commit.result().status_code, in_time) == (504, 200, [True])


def test_a_body_is_taken_in_while_its_first_write_is_under_way():
    class SlowDisk(io.BytesIO):
        def write(self, data):
            assert all_taken.wait(10)
            sizes.append(len(data))
            return super().write(data)

    async def upload():
        async with body_limits.BatchedWriter(file) as writer:
            for chunk in chunks:
                await writer.write(chunk)
                await asyncio.sleep(0)
            all_taken.set()

    all_taken, sizes, file = threading.Event(), [], SlowDisk()
    chunks = [bytes([index]) * (MIB // 2) for index in range(20)]
    asyncio.run(upload())
    assert (file.getvalue(), sizes) == (b"".join(chunks), [MIB // 2, 19 * MIB // 2])
