"""Sleeping stages on a head and two workers with logical GPUs, behind two ingresses."""

import asyncio
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.api_client import stage_status, wait_until
from tests.support.paths import ROOT
from tests.support.servers.fault_trials import disconnect_trial, kill_trial
from tests.support.servers.ray_serve import QUICK_DEATH, local_cluster, serving

QUICK = {"look_back_period_s": 1, "upscale_delay_s": 0.5, "downscale_delay_s": 1.5, "target_backlog_s": 2}
STAGES = {
    "ar": {"num_gpus": 1, "env": {"OF_AR": 7}, "autoscaling_config": {"max_replicas": 2, **QUICK}},
    "dit": {"num_gpus": 1, "autoscaling_config": {"max_replicas": 2, **QUICK}},
    "vae": {"num_gpus": 1, "autoscaling_config": {"min_replicas": 0, "max_replicas": 1, **QUICK}},
}


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    config = tmp_path_factory.mktemp("cluster") / "config.yaml"
    config.write_text(json.dumps({"stages": STAGES, "ingress_replicas": 2}))
    arguments = f"config={config}", "dit_step_s=0.05", "ar_s=0.05", "vae_s=0.05"
    with (
        local_cluster(3, 3, **QUICK_DEATH) as cluster,
        serving(
            *arguments, target="tests.support.servers.sleeping_stages:app", cluster=cluster, timeout_s=120
        ) as server,
        httpx.Client(base_url=server.url, timeout=90) as client,
    ):
        client.log, client.cluster = server.log, cluster
        yield client


def draw(client, headers=None, **fields):
    return client.post("/v1/images/generations", json={"prompt": "a", "seed": 1, **fields}, headers=headers)


def counts(client):
    return {name: len(stage["replicas"]) for name, stage in stage_status(client).items()}


def samples(client):
    return [
        sample for family in text_string_to_metric_families(client.get("/metrics").text) for sample in family.samples
    ]


def test_a_stage_at_zero_is_healthy_and_only_work_wakes_it(nodes):
    def polled():
        assert nodes.get("/health").status_code == nodes.get("/metrics").status_code == 200
        return counts(nodes)["vae"]

    assert [polled() for _ in range(8) if not time.sleep(0.25)] == [0] * 8
    assert draw(nodes).status_code == 200
    places = [(each["node"], each["device"]) for stage in stage_status(nodes).values() for each in stage["replicas"]]
    assert len(set(places)) == 3
    replicas = [each for stage in stage_status(nodes).values() for each in stage["replicas"]]
    assert [each["device"] for each in replicas] == [f"cuda:{gpu}" for each in replicas for gpu in each["gpus"]]
    wait_until(lambda: not polled(), 30)


def test_env_reaches_its_own_stage_only(nodes):
    ar, dit = (psutil.Process(stage_status(nodes)[name]["replicas"][0]["pid"]).environ() for name in ("ar", "dit"))
    assert (ar["OF_AR"], dit.get("OF_AR")) == ("7", None)


def test_one_id_is_in_the_reply_and_every_log_and_no_prompt_is(nodes):
    reply = draw(nodes, prompt="a secret walrus")
    failed = draw(nodes, {"x-request-id": "mine-1"}, prompt="raise in dit")
    assert (failed.status_code, failed.headers.get_list("x-request-id")) == (500, ["mine-1"])

    def logged(request):
        return set(re.findall(rf"default_(\w+) \w+ {request} --", nodes.log.read_text()))

    wait_until(lambda: logged(reply.headers["x-request-id"]) == {"ingress", "ar", "dit", "vae"}, 20)
    wait_until(lambda: logged("mine-1") == {"ingress", "ar", "dit"}, 20)
    assert "ArithmeticError" in nodes.log.read_text()
    assert not re.search("walrus|raise in dit", nodes.log.read_text())


def test_metrics_count_what_was_done_and_the_dashboard_asks_only_for_them(nodes):
    def total(name, stage):
        return sum(each.value for each in samples(nodes) if (each.name, each.labels.get("stage")) == (name, stage))

    names = ("stagegraph_step_seconds_count", "dit"), ("stagegraph_first_token_seconds_count", "ar")
    before = [total(*name) for name in names]
    draw(nodes, num_inference_steps=7, n=2).raise_for_status()
    assert [total(*name) - then for name, then in zip(names, before, strict=True)] == [14, 2]

    exported = {}
    for sample in (sample for _ in range(8) for sample in samples(nodes)):  # from either ingress
        exported.setdefault(sample.name, set()).update(sample.labels)
    panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
    assert len(panels) >= 6
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        labels = {label for group in re.findall(r"by \((.*?)\)", query) for label in group.split(", ")}
        assert (used := re.findall(r"stagegraph_\w+", query))
        assert all(labels <= exported[name] for name in used), query


def test_a_backlog_adds_denoisers_that_take_a_share_of_it_and_then_go(nodes, tmp_path):
    """The backlog stays until a second denoiser has taken some of it, since a replica may start slowly."""
    assert counts(nodes)["dit"] == 1
    shared = tmp_path / "shared"
    fields = {"prompt": f"repeat in dit until {shared}", "size": "2048x2048", "num_inference_steps": 7}
    with ThreadPoolExecutor(12) as pool:
        replies = [pool.submit(draw, nodes, **fields) for _ in range(12)]
        seen = []
        while not all(reply.done() for reply in replies):
            seen.append(counts(nodes))
            if stage_status(nodes)["dit"]["running"] == 2:
                shared.touch()
            time.sleep(0.3)
    assert len({reply.result().json()["data"][0]["b64_json"] for reply in replies}) == 1
    assert {name: max(each[name] for each in seen) for name in STAGES} == {"ar": 1, "dit": 2, "vae": 1}
    wait_until(lambda: counts(nodes)["dit"] == 1, 30)
    ran = set(re.findall(r"default_dit (\w+) (\S+) -- Stage sleepy/dit ran for [1-9]", nodes.log.read_text()))
    assert len(ran) == 12
    assert len({replica for replica, _ in ran}) == 2  # though all were sent before the second began


def test_clients_that_leave_harm_no_other_and_leave_no_work(nodes):
    assert asyncio.run(disconnect_trial(str(nodes.base_url), 30)) == {"patient": {200: 6}, "work_left": 0}


def test_results_are_undisturbed_by_killing_each_stage_and_a_node(nodes):
    figures = asyncio.run(kill_trial(str(nodes.base_url), 80, nodes.cluster))
    assert figures == {"requests": 80, "distinct": 80, "killed": ["ar", "dit", "vae", "node"], "wrong": []}
