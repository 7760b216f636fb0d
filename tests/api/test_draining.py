"""What a signal does to a server: open requests finish, new ones are refused, and jobs are handed back."""

import asyncio
import contextlib
import json
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import psutil
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from graph.api.app import create_app
from graph.api.middleware import draining
from graph.runtime.served_models import ServedModels
from graph.serve import shutdown
from tests.support.api_client import GENERATIONS, QUICK, events, stages, until
from tests.support.models.tiny_speech import save_qwen3_tts
from tests.support.servers.ray_serve import SERVE_ON_PORT, Process, free_port, local_cluster, quiet_environment
from tests.support.speech_client import SPEECH, serving_here
from tests.support.videos import STAND_IN, VIDEOS, Worker

HELD = QUICK | {"prompt": "hold"}
# `stagegraph serve`, with stages that only sleep.
SLEEPY = (
    "import sys, graph; from tests.support.servers import sleeping_stages; from stagegraph.__main__ import main; "
    "graph.application = lambda args, local: sleeping_stages.app(args); sys.exit(main())"
)


@contextlib.contextmanager
def drainable(**settings):
    """A client of a server in this process. Its `drain()` starts draining, and gives a future for the end of that."""
    apps = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch("tests.support.speech_client.create_app", lambda *a: apps.append(create_app(*a)) or apps[0])
        )
        if "model" not in settings:
            stack.enter_context(
                mock.patch(
                    "tests.support.speech_client.open_served_models", return_value=ServedModels({"stand-in": STAND_IN})
                )
            )
        api = stack.enter_context(serving_here(**settings))
        drain = apps[0].state.drain

        def start():
            loop = drain.job_workers[0].get_loop()
            loop.call_soon_threadsafe(drain.start)
            until(lambda: drain.deadline)
            return asyncio.run_coroutine_threadsafe(drain.wait(), loop)

        api.drain = start
        stack.callback(Worker.go.set)
        yield api


def in_flight(api):
    return sum(row["running"] + row["queued"] for row in stages(api).values())


def test_open_requests_finish_and_new_ones_are_refused():
    with ThreadPoolExecutor(2) as pool, drainable() as api:
        Worker.go.clear()
        whole, stream = (pool.submit(api.post, GENERATIONS, json=HELD | {"stream": on}) for on in (False, True))
        until(lambda: in_flight(api) == 2)
        drained = api.drain()
        health, new = api.get("/health"), api.post(GENERATIONS, json=QUICK)
        assert (health.status_code, health.json()) == (503, {"status": "draining"})
        assert (new.status_code, new.headers["x-should-retry"]) == (503, "true")
        assert "shutting down" in new.json()["error"]["message"]
        assert not drained.done()
        Worker.go.set()
        drained.result(30)
        assert events(stream.result().text)[-1]["b64_json"] == whole.result().json()["data"][0]["b64_json"]


def test_past_the_grace_period_each_request_is_told():
    with ThreadPoolExecutor(2) as pool, drainable(drain_timeout_s=0.5) as api:
        Worker.go.clear()
        whole, stream = (pool.submit(api.post, GENERATIONS, json=HELD | {"stream": on}) for on in (False, True))
        until(lambda: in_flight(api) == 2)
        api.drain().result(30)
        assert (whole.result().status_code, stream.result().status_code) == (503, 200)
        assert events(stream.result().text)[-1]["error"] == whole.result().json()["error"]
        until(lambda: not sum(api.links["core"].load()))


def test_jobs_are_handed_back_at_once(tmp_path):
    """The lease would outlast the test, so the second server can have the job only if it was released."""
    settings = {
        "database": str(tmp_path / "jobs.sqlite"),
        "results_store": str(tmp_path / "files"),
        "job_lease_s": 3600,
    }
    with drainable(**settings) as first:
        Worker.go.clear()
        name = first.post(VIDEOS, json={"prompt": "hold"}).json()["id"]
        until(lambda: in_flight(first))
        first.drain().result(30)
        Worker.go.set()
        with drainable(**settings) as second:
            until(lambda: second.get(f"{VIDEOS}/{name}").json()["status"] == "completed", 30)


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


@contextlib.contextmanager
def running(command, home, *settings, environment=None):
    port = free_port()
    words = ["-c", SLEEPY, "serve", f"--port={port}"]
    words = (
        ["-c", SERVE_ON_PORT % port, "run", "tests.support.servers.sleeping_stages:app"]
        if command == "serve run"
        else words
    )
    server = Process(
        [sys.executable, *words, "num_gpus=0", *settings], environment or quiet_environment(home), home / "log"
    )
    try:
        server.wait_for("is ready at" if command == "serve run" else "stagegraph is ready", 280)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=200) as api:
            yield server, api
    finally:
        server.kill()


def assert_all_end(processes):
    def alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    until(lambda: not any(map(alive, processes)), 30)


def picture_of(api, seed, stream):
    reply = api.post(GENERATIONS, json={"prompt": "a cat", "seed": seed, "num_inference_steps": 2, "stream": stream})
    assert reply.status_code == 200, reply.text
    return (events(reply.text)[-1] if stream else reply.json()["data"][0])["b64_json"]


@pytest.mark.long
@pytest.mark.parametrize("command", ["stagegraph serve", "serve run"])
def test_sigterm_under_50_requests_and_streams_loses_none(command, tmp_path):
    """All 50 are in one batch of the first stage, or behind it, when the signal comes."""
    with ThreadPoolExecutor(50) as pool, running(command, tmp_path, "ar_s=12", "max_num_seqs=64") as (server, api):
        children = psutil.Process(server.popen.pid).children(recursive=True)
        calls = [pool.submit(picture_of, api, index // 2, bool(index % 2)) for index in range(50)]
        until(lambda: in_flight(api) == 50)
        server.popen.terminate()
        until(lambda: api.get("/health").status_code == 503)
        assert api.post(GENERATIONS, json=QUICK).status_code == 503
        assert not all(call.done() for call in calls)
        made = [call.result() for call in calls]
        assert (made[::2], len(set(made))) == (made[1::2], 25)
        assert server.popen.wait(25) == 0
        assert_all_end(children)
        assert "Traceback" not in server.log.read_text()


@pytest.mark.long
@pytest.mark.parametrize("command", ["stagegraph serve", "serve run"])
def test_a_second_signal_ends_it_at_once(command, tmp_path):
    with ThreadPoolExecutor(1) as pool, running(command, tmp_path, "ar_s=500") as (server, api):
        children = psutil.Process(server.popen.pid).children(recursive=True)
        call = pool.submit(picture_of, api, 0, False)
        until(lambda: in_flight(api))
        server.popen.send_signal(signal.SIGINT)
        until(lambda: api.get("/health").status_code == 503)
        server.popen.terminate()
        assert server.popen.wait(5) == 128 + signal.SIGTERM
        assert_all_end(children)
        assert call.exception(30)


@pytest.mark.long
def test_on_a_cluster_it_drains_and_takes_only_its_application_away(tmp_path):
    with (
        ThreadPoolExecutor(1) as pool,
        local_cluster() as cluster,
        running("stagegraph serve", tmp_path, "ar_s=6", environment=cluster.environment) as (server, api),
    ):
        call = pool.submit(picture_of, api, 0, True)
        until(lambda: in_flight(api))
        server.popen.terminate()
        assert call.result()
        assert server.popen.wait(60) == 0
        assert api.get("/health").status_code == 404  # from the cluster's proxy
