"""While a server drains, open requests finish, new ones are refused, and jobs are handed back."""

import asyncio
import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from graph.api.app import create_app
from graph.api.middleware import draining
from graph.runtime.served_models import ServedModels
from graph.serve import shutdown
from tests.support.api_client import GENERATIONS, QUICK, in_flight, sse_events, wait_until
from tests.support.models.tiny_speech import save_qwen3_tts
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import SPEECH
from tests.support.videos import STAND_IN, VIDEOS, CountingStage

pytestmark = pytest.mark.slow

HELD = QUICK | {"prompt": "hold"}


@contextlib.contextmanager
def drainable(**settings):
    """A client of a server in this process. Its `drain()` starts draining, and gives a future for the end of that."""
    apps = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch("tests.support.servers.in_process.create_app", lambda *a: apps.append(create_app(*a)) or apps[0])
        )
        if "model" not in settings:
            stack.enter_context(
                mock.patch(
                    "tests.support.servers.in_process.open_served_models",
                    return_value=ServedModels({"stand-in": STAND_IN}),
                )
            )
        api = stack.enter_context(serve_in_process(**settings))
        drain = apps[0].state.drain

        def start():
            loop = drain.job_workers[0].get_loop()
            loop.call_soon_threadsafe(drain.start)
            wait_until(lambda: drain.deadline)
            return asyncio.run_coroutine_threadsafe(drain.wait(), loop)

        api.drain = start
        stack.callback(CountingStage.go.set)
        yield api


def test_open_requests_finish_and_new_ones_are_refused():
    with ThreadPoolExecutor(2) as pool, drainable() as api:
        CountingStage.go.clear()
        whole, stream = (pool.submit(api.post, GENERATIONS, json=HELD | {"stream": on}) for on in (False, True))
        wait_until(lambda: in_flight(api) == 2)
        drained = api.drain()
        health, new = api.get("/health"), api.post(GENERATIONS, json=QUICK)
        assert (health.status_code, health.json()) == (503, {"status": "draining"})
        assert (new.status_code, new.headers["x-should-retry"]) == (503, "true")
        assert "shutting down" in new.json()["error"]["message"]
        assert not drained.done()
        CountingStage.go.set()
        drained.result(30)
        assert sse_events(stream.result().text)[-1]["b64_json"] == whole.result().json()["data"][0]["b64_json"]


def test_past_the_grace_period_each_request_is_told():
    with ThreadPoolExecutor(2) as pool, drainable(drain_timeout_s=0.5) as api:
        CountingStage.go.clear()
        whole, stream = (pool.submit(api.post, GENERATIONS, json=HELD | {"stream": on}) for on in (False, True))
        wait_until(lambda: in_flight(api) == 2)
        api.drain().result(30)
        assert (whole.result().status_code, stream.result().status_code) == (503, 200)
        assert sse_events(stream.result().text)[-1]["error"] == whole.result().json()["error"]
        wait_until(lambda: not sum(api.links["core"].load()))


def test_jobs_are_handed_back_at_once(tmp_path):
    """The lease would outlast the test, so the second server can have the job only if it was released."""
    settings = {
        "database": str(tmp_path / "jobs.sqlite"),
        "results_store": str(tmp_path / "files"),
        "job_lease_s": 3600,
    }
    with drainable(**settings) as first:
        CountingStage.go.clear()
        name = first.post(VIDEOS, json={"prompt": "hold"}).json()["id"]
        wait_until(lambda: in_flight(first))
        first.drain().result(30)
        CountingStage.go.set()
        with drainable(**settings) as second:
            wait_until(lambda: second.get(f"{VIDEOS}/{name}").json()["status"] == "completed", 30)


def test_a_socket_finishes_its_utterance_and_an_idle_one_is_closed(tmp_path, monkeypatch):
    monkeypatch.setattr(draining, "IDLE_S", 0.05)
    with drainable(model=str(save_qwen3_tts(tmp_path, "CustomVoice")), aligner="none") as api:
        url = f"ws://{api.base_url.netloc.decode()}{SPEECH}/stream"
        with connect(url) as idle, connect(url) as busy:
            busy.send(json.dumps({"type": "session.config", "max_new_tokens": 2, "split_granularity": "sentence"}))
            busy.send(json.dumps({"type": "input.text", "text": "One. Two and"}))
            assert json.loads(busy.recv(60))["type"] == "audio.start"
            drained = api.drain()
            with pytest.raises(ConnectionClosed, match="1012"):
                idle.recv(30)
            time.sleep(0.2)
            busy.send(json.dumps({"type": "input.done"}))
            said = []
            with pytest.raises(ConnectionClosed, match="1012"):
                said.extend(json.loads(each) for each in busy if isinstance(each, str))
        assert (said[-1]["type"], said[-1]["total_sentences"]) == ("session.done", 2)
        drained.result(30)


def test_the_exit_waits_for_a_client_that_is_still_reading(monkeypatch):
    monkeypatch.setattr(shutdown, "LOOK_S", 0.15)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(2) as pool:
        with socket.create_connection(listener.getsockname()) as client, listener.accept()[0] as proxy:
            pool.submit(proxy.sendall, bytes(size := 32 * 2**20))
            waiting = pool.submit(shutdown._wait_for_slow_readers, listener.getsockname()[1], time.monotonic() + 60)
            time.sleep(1)
            early = waiting.done()
            client.makefile("rb").read(size)
            waiting.result(30)
        assert not early
