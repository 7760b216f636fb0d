"""Which web pages and host names may call a server. Every page and server here is the test's own, on loopback."""

import contextlib
import http.server
import threading
from unittest import mock

import openai
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from graph.api.app import create_app
from graph.config.load import load_config
from graph.runtime.served_models import ServedModels
from stagegraph.__main__ import parse
from stages.errors import BadSetup
from tests.support.api_client import GENERATIONS, QUICK
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import SPEECH, VOICES
from tests.support.videos import FLOW_REQUESTS, STAND_IN, VIDEOS

APP = "https://app.example"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
# What a page can try with no help from the server. A `no-cors` request is sent, though its reply cannot be read.
ATTEMPTS = """async (server) => {
    const outcome = (attempt) => attempt.catch(() => "blocked");
    const body = JSON.stringify({prompt: "from a page"});
    await outcome(fetch(`${server}/v1/videos/sync`, {method: "POST", mode: "no-cors", body}));
    const json = {method: "POST", body, headers: {"content-type": "application/json"}};
    const socket = new WebSocket(`${server.replace("http", "ws")}/v1/audio/speech/stream`);
    const opened = new Promise((done, fail) => { socket.onopen = () => done("open"); socket.onerror = fail; });
    return {
        socket: await outcome(opened),
        model: await outcome(fetch(`${server}/v1/videos/sync`, json).then((reply) => reply.headers.get("x-model"))),
        list: await outcome(fetch(`${server}/v1/videos`).then((reply) => reply.json()).then((page) => page.object)),
    };
}"""


@contextlib.contextmanager
def serving(**settings):
    served = ServedModels({"stand-in": STAND_IN})
    with (
        mock.patch("tests.support.servers.in_process.open_served_models", return_value=served),
        serve_in_process(**settings) as client,
    ):
        FLOW_REQUESTS.clear()
        yield client


@pytest.fixture(scope="module")
def api():
    with serving() as client:
        yield client


def socket_opens(client, **options):
    try:
        with connect(f"ws://{client.base_url.netloc.decode()}{SPEECH}/stream", **options):
            return True
    except InvalidStatus as refusal:
        assert refusal.response.status_code == 403  # noqa: PT017
        return False


@pytest.mark.parametrize(
    "origin",
    [
        APP,
        "null",
        "",
        "http://localhost:1",
        "http://127.0.0.1",
        "http://127.0.0.1.example:{port}",
        "http://[",
        "file://",
    ],
)
def test_a_foreign_origin_is_refused_before_any_work(api, origin):
    headers, before = {"origin": origin.format(port=api.base_url.port)}, len(FLOW_REQUESTS)
    for method, path in (("POST", GENERATIONS), ("POST", VOICES), ("GET", VIDEOS), ("OPTIONS", VIDEOS)):
        reply = api.request(method, path, json=QUICK, headers=headers | PREFLIGHT)
        assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (403, False)
        assert "allowed_origins" in reply.json()["error"]["message"]
    assert not socket_opens(api, additional_headers=headers)
    assert len(FLOW_REQUESTS) == before


@pytest.mark.parametrize(
    "host", ["app.example:8000", "localhost.example", "127.0.0.1.example", "a@localhost", "10.0.0.7"]
)
def test_a_foreign_host_is_refused(api, host):
    """A page whose own domain leads to 127.0.0.1 is of the same origin, and may add any header."""
    for more in ({}, {"origin": f"http://{host}", "sec-fetch-site": "same-origin", "x-forwarded-host": "localhost"}):
        reply = api.get(VIDEOS, headers={"host": host} | more)
        assert (reply.status_code, reply.json()["error"]["message"][:5]) == (403, "Host:")


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"host": "LOCALHOST:9000", "origin": "http://localhost:9000"},  # through a tunnel
        {"host": "[::1]:8000", "origin": "http://[::1]:8000"},
        {"host": "127.0.0.1:8000", "origin": "http://localhost:8000"},
        {"host": "0.0.0.0:8000"},
        {"host": "host.docker.internal:8000"},  # Open WebUI's back end, in a container
        {"origin": APP, "x-forwarded-host": "app.example"},  # behind proxies that rewrite Host
        {"origin": APP, "sec-fetch-site": "same-origin"},
    ],
)
def test_the_servers_own_pages_and_plain_clients_are_served(api, headers):
    assert api.post(GENERATIONS, json=QUICK, headers=headers).status_code == 200


def test_the_sdk_and_sockets_are_served(api):
    with openai.OpenAI(base_url=f"{api.base_url}/v1", api_key="unused") as sdk:
        assert sdk.models.list().data[0].id == "stand-in"
    assert socket_opens(api)
    assert socket_opens(api, origin=f"http://{api.base_url.netloc.decode()}")


def test_a_server_that_was_opened_takes_any_host_but_no_foreign_origin():
    """Its proxy may well reach it over loopback, so the address that it listens on decides."""

    def opened(*arguments):
        (app := create_app(*arguments)).state.listen_host = "0.0.0.0"
        return app

    with mock.patch("tests.support.servers.in_process.create_app", opened), serving() as api:
        for origin, status in ((APP, 200), ("https://other.example", 403), (f"{APP}:8443", 403)):
            assert api.get(VIDEOS, headers={"host": "app.example", "origin": origin}).status_code == status


@pytest.mark.parametrize("keys", [[], ["k"]])
def test_allowed_origins_turn_on_cors(keys):
    with serving(allowed_origins="HTTPS://App.Example:443/,tauri://localhost", api_keys=keys) as api:
        for origin in (APP, "tauri://localhost"):
            asked = api.options(GENERATIONS, headers={"origin": origin} | PREFLIGHT)
            assert (asked.status_code, asked.headers["access-control-allow-origin"]) == (200, origin)
            assert asked.headers["access-control-allow-headers"] == PREFLIGHT["access-control-request-headers"]
        unkeyed = api.get(VIDEOS, headers={"origin": APP, "host": "app.example"})
        assert (unkeyed.status_code, unkeyed.headers["access-control-allow-origin"]) == (401 if keys else 200, APP)
        other = api.options(GENERATIONS, headers={"origin": "http://app.example"} | PREFLIGHT)
        assert (other.is_error, "access-control-allow-origin" in other.headers) == (True, False)


def test_with_keys_the_key_decides():
    with serving(api_keys="k") as api:
        foreign = {"origin": APP, "host": "proxy.example"}
        assert api.get(VIDEOS, headers=foreign).status_code == 401
        assert api.get(VIDEOS, headers=foreign | {"authorization": "Bearer k"}).status_code == 200
        assert socket_opens(api, origin=APP, subprotocols=["realtime", "openai-insecure-api-key.k"])
        assert not socket_opens(api, origin=APP)


def test_any_origin_as_vllm_writes_it():
    with serving(**parse(["serve", "--allowed-origins", '["*"]'])[1].settings) as api:
        assert api.get(VIDEOS, headers={"origin": APP}).headers["access-control-allow-origin"] == "*"


@pytest.mark.parametrize("given", ["localhost:3000", f"{APP}/page", "https://*.example", "null", "http://a:b", '["', 7])
def test_what_is_not_an_origin_stops_the_start(given):
    with pytest.raises(BadSetup, match=r"^allowed_origins: "):
        load_config({"allowed_origins": given})


class BlankPage(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(b"<!doctype html><title>Another site</title>")


@pytest.mark.slow
def test_in_chromium_another_origin_can_do_nothing_until_it_is_allowed():
    from tests.support.browser import chromium

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as site, chromium() as browser:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        try:
            page, origin = browser.new_page(), f"http://localhost:{site.server_port}"
            page.goto(origin)
            with serving() as api:
                outcomes = page.evaluate(ATTEMPTS, f"http://127.0.0.1:{api.base_url.port}")
                assert (outcomes, FLOW_REQUESTS) == (dict.fromkeys(("socket", "model", "list"), "blocked"), [])
            with serving(allowed_origins=origin) as api:
                outcomes = page.evaluate(ATTEMPTS, f"http://127.0.0.1:{api.base_url.port}")
                assert outcomes == {"socket": "open", "model": "stand-in", "list": "list"}
                assert [request.prompt for request in FLOW_REQUESTS] == ["from a page"] * 2
        finally:
            site.shutdown()
