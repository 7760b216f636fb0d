"""Upgrades a server under load as docs/operations/upgrading.md says, and counts the requests that were lost.

It needs nginx and ss. The server has the demo model and Piper, and each result is compared with the old server's.
"""

import argparse
import contextlib
import io
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
from PIL import Image

from tests.support.api_client import GENERATIONS, QUICK, decode_image, in_flight, sse_events
from tests.support.paths import ROOT
from tests.support.servers.ray_serve import Process, free_port, quiet_environment
from tests.support.speech_client import SPEECH, SpeechSocket, narration_files, same_audio, start_narration

SENTENCE = "The ferry leaves at a quarter to eight. "
AUDIO = {"seed": 1, "response_format": "pcm", "normalize_loudness": False}  # the first release normalised none
SETTLE_S = 5  # between the proxy's reload and the old server's SIGTERM
WAIT_UNTIL_IDLE = "timeout 600 sh -c 'while ss -Htn state established sport = :{} | grep -q .; do sleep 1; done'"
NGINX = "daemon off; pid {0}/pid; error_log stderr; events {{}} http {{ access_log off; {1} include {0}/site.conf; }}"


def image(api: httpx.Client) -> bytes:
    reply = api.post(GENERATIONS, json=QUICK).raise_for_status()
    return bytes(decode_image(reply.json()["data"][0]["b64_json"]).tobytes())


def streamed_image(api: httpx.Client) -> bytes:
    reply = api.post(GENERATIONS, json=QUICK | {"stream": True, "n": 2, "num_inference_steps": 12}).raise_for_status()
    pictures = sorted(decode_image(each["b64_json"]).tobytes() for each in sse_events(reply.text) if "b64_json" in each)
    return b"".join(pictures)


def image_by_url(api: httpx.Client) -> bytes:
    reply = api.post(GENERATIONS, json=QUICK | {"response_format": "url"}).raise_for_status()
    time.sleep(2)  # so that some are fetched from the other server
    return Image.open(io.BytesIO(api.get(reply.json()["data"][0]["url"]).raise_for_status().content)).tobytes()


def speech(api: httpx.Client) -> bytes:
    fields = {"input": SENTENCE, "stream_format": "audio", **AUDIO}
    return api.post(SPEECH, json=fields).raise_for_status().content


def socket_speech(api: httpx.Client) -> bytes:
    with SpeechSocket(api, **AUDIO) as socket:
        return b"".join(message.get("data", b"") for message in socket.utter(SENTENCE))


def narration_job(api: httpx.Client) -> bytes:
    job = start_narration(api, 20 * SENTENCE, **AUDIO)
    return bytes(next(iter(narration_files(api, job, 240).values())))


KINDS = (image, streamed_image, image_by_url, speech, socket_speech, narration_job)


def is_same(kind: Callable[[httpx.Client], bytes], result: bytes, expected: bytes) -> bool:
    """Releases give the same audio only to within rounding."""
    if "image" in kind.__name__:
        return result == expected
    return bool(same_audio(np.frombuffer(result, np.int16), np.frombuffer(expected, np.int16)))


@contextlib.contextmanager
def server(checkout: Path, home: Path, port: int) -> Iterator[Process]:
    environment = quiet_environment(home) | {"PYTHONPATH": str(checkout), "XDG_DATA_HOME": str(home / "data")}
    command = [sys.executable, "-m", "stagegraph", "serve", f"--port={port}", "aligner=none"]
    process, began = Process(command, environment, home / f"{port}.log", checkout), time.monotonic()
    try:
        process.wait_for("stagegraph is ready", 300)
        memory = sum(each.memory_full_info().pss for each in psutil.Process(process.popen.pid).children(recursive=True))
        print(f"A server is ready after {time.monotonic() - began:.0f} s, with {memory / 1e9:.1f} GB", flush=True)
        yield process
    finally:
        process.kill()


@contextlib.contextmanager
def proxy(nginx: str, home: Path, port: int, first: int) -> Iterator[Callable[[int], None]]:
    """deploy/nginx.conf on other ports. It gives the function that switches to another server."""

    def configure(upstream: int) -> None:
        site, ports = (ROOT / "deploy/nginx.conf").read_text(), {"8000": port, "8001": upstream}
        (home / "site.conf").write_text(re.sub("800[01]", lambda found: str(ports[found[0]]), site))

    def switch(upstream: int) -> None:
        configure(upstream)
        process.popen.send_signal(signal.SIGHUP)

    configure(first)
    folders = (f"{kind}_temp_path {home}/{kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (home / "nginx.conf").write_text(NGINX.format(home, " ".join(folders)))
    process = Process([nginx, "-e", "stderr", "-c", str(home / "nginx.conf")], os.environ, home / "nginx.log")
    try:
        time.sleep(1)
        yield switch
    finally:
        process.kill()


def keep_asking(
    api: httpx.Client, kind: Callable[[httpx.Client], bytes], expected: bytes, done: threading.Event
) -> Counter[str]:
    """Nothing is retried. The last request begins after `done`, so the new server answers each kind."""
    outcomes, is_last = Counter[str](), False
    assert expected
    while not is_last:
        is_last = done.wait(0.2)
        try:
            outcomes["same" if is_same(kind, kind(api), expected) else "changed"] += 1
        except Exception as error:
            outcomes[f"lost ({error!r:.120})"] += 1
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--old", type=Path, default=ROOT, help="a checkout to upgrade from; by default this one")
    parser.add_argument("--nginx", default="nginx")
    args = parser.parse_args()
    public, old_port, new_port, done = free_port(), free_port(), free_port(), threading.Event()
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        old = stack.enter_context(server(args.old.resolve(), home, old_port))
        switch = stack.enter_context(proxy(args.nginx, home, public, old_port))
        api = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{public}", timeout=240))
        is_version_1 = api.get("/v1/jobs").status_code == 404  # of the store. It has no narration, and does not drain
        kinds = [kind for kind in KINDS if not (is_version_1 and kind is narration_job)]
        references = {kind: kind(api) for kind in kinds}
        with ThreadPoolExecutor(len(kinds)) as pool:
            clients = [pool.submit(keep_asking, api, kind, references[kind], done) for kind in kinds]
            try:
                stack.enter_context(server(ROOT, home, new_port))
                switch(new_port)
                time.sleep(SETTLE_S)
                if is_version_1:
                    subprocess.run(WAIT_UNTIL_IDLE.format(old_port), shell=True, check=True)
                with httpx.Client(base_url=f"http://127.0.0.1:{old_port}", timeout=60) as direct:
                    calls, began = in_flight(direct), time.monotonic()
                old.popen.terminate()
                status, took_s = old.popen.wait(630), time.monotonic() - began
                print(f"The old server had {calls} calls at SIGTERM, and exited with {status} after {took_s:.0f} s")
            finally:
                done.set()
    outcomes = {kind.__name__: dict(client.result()) for kind, client in zip(kinds, clients, strict=True)}
    print(*(f"{name}: {counts}" for name, counts in outcomes.items()), sep="\n")
    sys.exit(any(counts.keys() != {"same"} for counts in outcomes.values()))


if __name__ == "__main__":
    main()
