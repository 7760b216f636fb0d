"""A flow that calls a task of a second model, on Ray Serve."""

import contextlib
import json
import os
import signal

import httpx

from tests.support.api_client import CHAT
from tests.support.paths import ROOT
from tests.support.servers.ray_serve import serving


def chat(model, text, **fields):
    return {"model": model, "messages": [{"role": "user", "content": text}], **fields}


@contextlib.contextmanager
def numbers_from(api, model, text):
    with api.stream("POST", CHAT, json=chat(model, text, stream=True)) as reply:
        assert reply.status_code == 200
        chunks = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))
        yield (int(text) for chunk in chunks if (text := chunk["choices"][0]["delta"].get("content")))


def stage_of(api, model):
    [stage] = [each for each in api.get("/v1/stages").json()["data"] if each["model"] == model]
    return stage


def test_a_chain_is_admitted_once_and_its_stage_takes_input_through_a_kill(tmp_path, monkeypatch):
    (info := tmp_path / "adding-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: adding\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[stagegraph.families]\nadding = tests.support.adding_family\n")
    (tmp_path / "config.json").write_text('{"adding": true}')
    models = [{"model": str(tmp_path), "served_model_name": name} for name in ("adder", "counter")]
    (config := tmp_path / "server.yaml").write_text(json.dumps({"models": models, "max_requests": 1, "num_gpus": 0}))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(tmp_path)]))
    gate = tmp_path / "gate"

    with (
        serving(f"config={config}") as server,
        httpx.Client(base_url=server.url, timeout=120) as api,
        numbers_from(api, "counter", f"count {gate}") as counted,
    ):
        assert next(counted) == 1
        assert api.post(CHAT, json=chat("counter", f"count {config}")).status_code == 429

        with numbers_from(api, "adder", f"add counter {gate}") as sums:  # though the counter takes no more requests
            assert (next(sums), next(sums)) == (1, 3)
            assert api.post(CHAT, json=chat("adder", f"add counter {config}")).status_code == 429
            [replica] = (stage := stage_of(api, "adder"))["replicas"]
            assert stage["running"] == 1
            os.kill(replica["pid"], signal.SIGKILL)
            gate.touch()
            assert list(sums) == [6, 10]

        assert list(counted) == [2, 3, 4]
        assert [each["pid"] for each in stage_of(api, "adder")["replicas"]] != [replica["pid"]]
    assert (tmp_path / "gate.asked").read_text() == "counter\n"  # the retry replayed its inputs, and did not ask again
