"""The autoscaler's policy, the router's estimate, the keys and the cluster files, without starting Ray."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from deploy import generate
from graph.config.load import load_config
from graph.deploy.plan import plan_stages
from graph.serve.autoscaling import BacklogAutoscalingPolicy
from graph.serve.router import waits
from stages.core.load import Load
from stages.core.metrics import StageMetrics
from stages.errors import BadSetup
from stages.messages import Backlog, Report, Usage
from tests.support.capacity import STAGE_S, best_replicas
from tests.support.paths import ROOT
from tests.support.servers import sleeping_stages


def wanted(*replicas, queued=0):
    metrics = {name: dict(enumerate(each[name] for each in replicas)) for name in (replicas[0] if replicas else ())}
    return BacklogAutoscalingPolicy(30)(SimpleNamespace(aggregated_metrics=metrics, total_queued_requests=queued))[0]


def holding(*work):
    return Load(1).for_scaling(Backlog(work, 2.5), len(work))


def test_replicas_follow_the_work_and_not_the_count_of_calls():
    assert wanted(holding(*[1] * 6)) == 1
    assert wanted(holding(*[8] * 6)) == 4
    assert wanted(holding(1000)) == 1
    assert (wanted(holding(), holding()), wanted(), wanted(queued=1)) == (0, 0, 1)


@pytest.mark.parametrize(("batch", "max_batch", "kept"), [(1, 1, 4), (8, 32, 1)])
def test_replicas_that_just_keep_up_are_kept_unless_their_batches_have_room(batch, max_batch, kept):
    load = Load(max_batch, iter([0, 10]).__next__)
    load.stepped(batch, 9)
    assert wanted(*[load.for_scaling(Backlog((), 1), 0)] * 4) == kept


def test_one_large_call_is_a_longer_wait_than_three_small_ones():
    large, small = {"backlog_s": 40, "calls": 1, "call_s": 4}, {"backlog_s": 6, "calls": 3, "call_s": 2}
    untimed = {"backlog_s": 0, "calls": 2, "call_s": 0}
    assert waits([large, small, untimed, {}], [0, 1, 0, 0]) == [40, 9, 6, 0]


def test_cache_hits_are_counted_by_branch_and_step():
    gauges = StageMetrics("cuda:0")
    gauges.finished(Report(0, 1, Usage(), 0, [[2, 3], [3]]), 5)
    values = {each.name: each.value for family in gauges.collect(Backlog((), 0), 2) for each in family.samples}
    names = "cache_hits_total", "cache_lookups_total", "peak_memory_bytes"
    assert [values[f"stagegraph_{name}"] for name in names] == [3, 10, 2**21]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"autoscaling_config": {"min_replicas": 3, "max_replicas": 2}}, "in that order"),
        ({"autoscaling_config": {}}, "max_replicas"),
        ({"autoscaling_config": {"max_replicas": 2, "target_ongoing_requests": 2}}, "target_backlog_s"),
        ({"autoscaling_config": {"max_replicas": 2}, "num_replicas": 2}, "not both"),
    ],
)
def test_bad_scaling_keys_are_named(keys, words):
    with pytest.raises(BadSetup, match=f"stages.dit.*{words}"):
        load_config({"stages": {"dit": keys}})


def test_the_calculated_replicas_are_the_best_of_all():
    def rate(counts):
        return min(count / seconds for count, seconds in zip(counts, STAGE_S.values(), strict=True))

    splits = ((ar, 64 - ar - vae, vae) for ar, vae in itertools.product(range(1, 30), repeat=2))
    assert best_replicas(64)[2] == max(map(rate, splits))


def test_the_generated_files_are_current():
    for name, text in generate.files().items():
        assert (ROOT / "deploy" / name).read_text() == text, "run python deploy/generate.py"


def test_the_launcher_config_fits_rays_schema_and_opens_no_port():
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    jsonschema.validate(config, json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text()))
    assert config["auth_mode"] == "token"
    assert "security_group" not in config["provider"]
    assert "--dashboard-host=127.0.0.1" in " ".join(config["head_start_ray_commands"])


def test_both_serve_configs_fit_serves_schema_and_the_gpus_that_their_clusters_may_have():
    policy, *_, service = yaml.safe_load_all((ROOT / "deploy/rayservice.yaml").read_text())
    cluster = service["spec"]["rayClusterConfig"]
    for text in ((ROOT / "deploy/serve.yaml").read_text(), service["spec"]["serveConfigV2"]):
        config = load_config(ServeDeploySchema.model_validate(yaml.safe_load(text)).applications[0].args)
        plans = plan_stages(config.model_copy(update={"num_gpus": 0}), sleeping_stages.served())  # as built on the head
        assert [each.share for each in plans] == [1, 1, 1]
        assert sum(each.config.max_replicas for each in plans) <= cluster["workerGroupSpecs"][1]["maxReplicas"]
    assert [rule["ports"] for rule in policy["spec"]["ingress"] if "from" not in rule] == [[{"port": 8000}]]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert group["template"]["metadata"]["labels"] == policy["spec"]["podSelector"]["matchLabels"]
    assert f"ray[serve]=={cluster['rayVersion']}" in (ROOT / "Dockerfile").read_text()
