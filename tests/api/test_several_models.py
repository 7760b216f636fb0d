"""Several models in one server."""

import json
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from graph.config.load import load_config
from graph.deploy.plan import plan_stages
from graph.runtime.served_models import open_served_models
from stages.errors import BadSetup
from tests.support.api_client import GENERATIONS, QUICK, generate_image, pixel_distance
from tests.support.models.qwen_reference import run
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import refused_param


def planned(**args):
    config = load_config(args)
    return {each.deployment: each for each in plan_stages(config, open_served_models(config))}


def test_the_name_picks_the_model(checkpoint, reference, qwen):
    models = [
        {"model": str(checkpoint), "served_model_name": "g"},
        {"model": str(qwen.folder), "served_model_name": "q"},
    ]
    with serve_in_process(models=json.dumps(models)) as api:
        exact = reference.generate("a cat", 64, 64, seed=1, steps=2, guidance=1.5)
        assert pixel_distance(generate_image(api, model="g", temperature=0), exact) <= 1
        assert pixel_distance(generate_image(api, temperature=0), exact) <= 1
        assert pixel_distance(generate_image(api, model="q"), run(qwen, "a cat", steps=2)) <= 1
        assert pixel_distance(generate_image(api, extra_body={"model": "q"}), run(qwen, "a cat", steps=2)) <= 1
        assert api.post("/v1/rollouts", json=QUICK).status_code == 200
        assert refused_param(api.post(GENERATIONS, json=QUICK | {"model": "other"})) == "model"
        assert [card["id"] for card in api.get("/v1/models").json()["data"]] == ["g", "q"]
        rows = [(row["model"], row["name"]) for row in api.get("/v1/stages").json()["data"]]
        assert rows == [("g", "ar"), ("g", "dit"), ("g", "vae"), ("q", "text_encoder"), ("q", "dit"), ("q", "vae")]


def test_two_models_of_one_family_are_served_together(checkpoint, caplog):
    models = [{"model": str(checkpoint), "served_model_name": name} for name in ("painter", "org/sketcher")]
    with caplog.at_level(logging.INFO, "stages"), serve_in_process(models=json.dumps(models)) as api:
        first = generate_image(api, model="painter")
        assert ("Stage painter/dit ran" in caplog.text, "sketcher/dit ran" in caplog.text) == (True, False)
        assert pixel_distance(generate_image(api, model="org/sketcher"), first) == 0
        assert "Stage org/sketcher/dit ran" in caplog.text
        rows = [(row["model"], row["name"]) for row in api.get("/v1/stages").json()["data"]]
        assert rows == [(name, stage) for name in ("painter", "org/sketcher") for stage in ("ar", "dit", "vae")]
        families = text_string_to_metric_families(api.get("/metrics").text)
        runs = [each for family in families for each in family.samples if each.name == "stagegraph_run_seconds_count"]
        assert [(each.labels["model"], each.labels["stage"], each.value) for each in runs] == [(*r, 1) for r in rows]


def test_deployments_have_their_stages_names_and_no_two_have_the_same():
    names = ("a", "org/b", "org b", "/" + "long/" * 60)
    plans = planned(num_gpus=1, models=[{"model": "stagegraph-demo", "served_model_name": name} for name in names])
    assert list(plans)[:6] == ["ar", "dit", "vae", "org-b_ar", "org-b_dit", "org-b_vae"]
    assert [each.address for each in plans.values()] == [
        f"{m}/{stage}" for m in names for stage in ("ar", "dit", "vae")
    ]
    assert all(len(name) < 80 and "/" not in name for name in plans)
    assert plans["org-b_ar"].holds_for == "org/b/dit"


def test_each_has_its_own_stages_and_settings():
    second = {"model": "Qwen/Qwen-Image", "quantization": "none", "stages": {"dit": {"num_replicas": 3}}}
    plans = planned(config="glm_image_dummy", quantization="fp8", num_gpus=8, models=[second])
    assert [(name, each.replicas, each.options.quantization) for name, each in plans.items() if "dit" in name] == [
        ("dit", 1, "fp8"),
        ("Qwen-Qwen-Image_dit", 3, None),
    ]
    assert [each.share for each in plans.values()] == [1] * 5 + [0.99]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"models": [{}]}, "models: each entry needs a model"),
        ({"models": [{"model": "stagegraph-demo"}] * 2}, "models: two are served as 'stagegraph-demo'"),
        ({"models": [{"model": "stagegraph-demo"}], "served_model_name": "a"}, "served_model_name: belongs to one"),
        ({"models": [{"model": "stagegraph-demo", "stages": {"lm": {}}}]}, "stages.lm: this model has no such stage"),
        ({"models": [{"model": "stagegraph-demo", "modle": 1}]}, "models.0.modle: unknown config key"),
    ],
)
def test_mistakes_stop_the_start(args, message):
    with pytest.raises(BadSetup, match=message):
        planned(**args, num_gpus=0)
