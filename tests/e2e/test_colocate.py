"""Three sleeping stages in one replica must answer as they do apart."""

import base64
import hashlib
import io
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.api_client import GENERATIONS, sse_events, stage_status, wait_until
from tests.support.servers.ray_serve import serving

STAGES = ["ar", "dit", "vae"]


@pytest.fixture(scope="module")
def api():
    arguments = "colocate=ar,dit,vae", "num_gpus=0", "dit_step_s=0.01"
    with (
        serving(*arguments, target="tests.support.servers.sleeping_stages:app") as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        client.log = server.log
        yield client


def draw(api, prompt, **fields):
    return api.post(GENERATIONS, json={"prompt": prompt, "seed": 1, **fields})


def assert_right(image, prompt):
    digest = f"1 1024x1024 {prompt}".encode()
    for name in ["ar"] * 4 + ["dit"] * 4 + ["vae"]:
        digest = hashlib.sha256(digest + name.encode()).digest()
    assert Image.open(io.BytesIO(base64.b64decode(image))).tobytes() == hashlib.shake_128(digest).digest(768)


def test_each_stage_keeps_its_name_progress_and_metrics(api):
    reply = draw(api, "a").json()
    assert_right(reply["data"][0]["b64_json"], "a")
    assert (reply["usage"]["output_tokens"], reply["metrics"]["stage_durations"]["dit"] >= 0.04) == (4, True)

    *progress, last = sse_events(draw(api, "b", stream=True, progress=True).text)
    assert_right(last["b64_json"], "b")
    assert [each["stage"] for each in progress if each["step"] == each["steps"]] == STAGES

    status = stage_status(api)
    assert (list(status), len({stage["replicas"][0]["pid"] for stage in status.values()})) == (STAGES, 1)
    assert "Placement: sleepy/ar+dit+vae on the CPU" in api.log.read_text()
    samples = [each for family in text_string_to_metric_families(api.get("/metrics").text) for each in family.samples]
    runs = {each.labels["stage"]: each.value for each in samples if each.name == "stagegraph_run_seconds_count"}
    assert runs == dict.fromkeys(STAGES, 2)


def test_a_failure_or_a_client_that_leaves_ends_only_its_request(api, tmp_path):
    assert draw(api, "raise in dit").status_code == 500
    wait_until(lambda: "stage sleepy/dit failed: ArithmeticError" in api.log.read_text(), 60)
    body = {"prompt": f"repeat in dit until {tmp_path / 'never'}", "stream": True, "progress": True}
    with api.stream("POST", GENERATIONS, json=body) as reply:
        lines = (json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data:"))
        next(each for each in lines if each["stage"] == "dit" and each["step"])
    wait_until(lambda: not stage_status(api)["dit"]["running"], 60)
    assert_right(draw(api, "a").json()["data"][0]["b64_json"], "a")


def test_a_lost_replica_is_retried_and_no_usage_counts_twice(api, tmp_path):
    prompt = f"repeat in dit until {tmp_path / 'go'}"
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(draw, api, prompt, stream=True)  # a stream is sent the first stage's report at once
        wait_until(lambda: stage_status(api)["dit"]["running"], 60)
        os.kill(stage_status(api)["dit"]["replicas"][0]["pid"], signal.SIGKILL)
        (tmp_path / "go").touch()
        [event] = sse_events(reply.result().text)
    assert_right(event["b64_json"], prompt)
    assert event["usage"]["output_tokens"] == 4
    wait_until(lambda: "was lost" in api.log.read_text(), 60)
