"""The planner, against a model of how Ray assigns GPUs. `benchmarks.cluster.placement` checks it on real Ray."""

import itertools
import logging
import os

import pytest

import graph
from graph.config import devices
from graph.config.load import load_config
from graph.deploy import gpus
from graph.deploy.layouts import Demand
from graph.deploy.placement import Gpus, place
from graph.deploy.plan import plan_stages
from stages.errors import BadSetup
from tests.support.raylet import Raylets, after_kills, empty, replicas_of
from tests.support.servers import sleeping_stages

GLM = {"ar": 23, "dit": 16, "vae": 6}
QWEN = {"text_encoder": 16, "dit": 41, "vae": 4}
TTS = {"talker": 10, "code2wav": 2, "aligner": 3}


def demands(first, second=None, **keys):
    """`keys` has the fields of `Demand` for stages of the first model."""
    stages = [Demand(name, weight, **keys.get(name, {})) for name, weight in first.items()]
    return stages + [Demand(f"tts/{name}", weight) for name, weight in (second or {}).items()]


def replicas(most, least=None):
    return {"min_replicas": least or most, "initial_replicas": least or most, "max_replicas": most}


def check(stages, nodes, kills=1):
    """Starts the stages in every order, then kills and scales them. Gives the placements, and the last outcomes."""
    placements = place(stages, Gpus(sum(nodes), one_node=len(nodes) == 1, limit=sum(nodes)))
    raylets, clusters = Raylets(placements), {empty(*nodes)}
    heavy = {stage.name for stage in stages if 2 * stage.weight > max(other.weight for other in stages)}
    for added in range(1 + max(placements[stage.name].max_replicas - stage.min_replicas for stage in stages)):
        counts = {s.name: min(s.min_replicas + added, placements[s.name].max_replicas) * s.ranks for s in stages}
        complete = all(counts[stage.name] == placements[stage.name].max_replicas * stage.ranks for stage in stages)
        clusters = killed = raylets.outcomes(clusters, counts)
        for _ in range(kills):
            killed = after_kills(killed)
        clusters = clusters | raylets.outcomes(killed, counts)
        for used in map(replicas_of, clusters):
            for names in used:
                assert all(used) or sum(complete or name in heavy for name in names) < 2, (nodes, used)
                for name, other in itertools.permutations(names, 2):
                    assert other in placements[name].neighbours, (nodes, used, placements[name])
    return placements, [sorted(replicas_of(cluster)) for cluster in clusters]


@pytest.mark.parametrize(("first", "second"), [(GLM, None), (QWEN, None), (GLM, TTS), (QWEN, GLM), (GLM, GLM)])
def test_on_one_machine_every_plan_starts_where_the_log_says_with_no_gpu_idle_beside_a_shared_one(first, second):
    for count, denoisers in itertools.product(range(1, 9), repeat=2):
        placements, _ = check(demands(first, second, dit=replicas(denoisers)), [count], kills=2)
        assert placements["dit"].max_replicas == denoisers


@pytest.mark.parametrize(("first", "second"), [(GLM, None), (QWEN, None), (GLM, TTS)])
def test_that_holds_at_each_step_of_scaling_up(first, second):
    for count, most in itertools.product(range(1, 9), range(2, 9)):
        for least in {1, most - 1}:
            placements, _ = check(demands(first, second, dit=replicas(most, least)), [count])
            assert placements["dit"].max_replicas >= min(most, count - bool(second))


@pytest.mark.parametrize("nodes", [(1, 1), (1, 2), (1, 1, 1), (2, 2), (1, 1, 1, 1), (1, 4), (4, 4)])
def test_that_holds_on_several_nodes_whichever_node_serve_picks(nodes):
    for first, denoisers in itertools.product((GLM, QWEN), range(1, 9)):
        check(demands(first, dit=replicas(denoisers)), nodes)
        check(demands(first, dit=replicas(denoisers, 1)), nodes)
        check(demands(first, {"lm": 10}, dit=replicas(denoisers)), nodes)


def test_that_holds_where_every_stage_scales():
    for nodes in ([2], [4], [6], [2, 2], [1, 2, 2]):
        check(demands(GLM, ar=replicas(2, 1), dit=replicas(12, 1), vae=replicas(2, 1)), nodes)


@pytest.mark.parametrize(
    ("stages", "count", "expected"),
    [
        (demands(GLM), 1, "ar dit vae"),
        (demands(GLM), 2, "ar | dit vae"),
        (demands(QWEN, dit=replicas(4)), 4, "dit | dit | dit | dit text_encoder vae"),
        (demands(QWEN, dit=replicas(8)), 8, "dit | " * 7 + "dit text_encoder vae"),
        (demands(QWEN, dit=replicas(4)), 2, "dit dit | dit dit text_encoder vae"),
        (demands(GLM, TTS), 3, "ar | dit | tts/aligner tts/code2wav tts/talker vae"),
        (demands(GLM, vae={"share": 0.25}), 2, "ar | dit vae"),
        (demands(GLM, dit=replicas(3), vae={"share": 0.25}), 4, "ar | dit | dit | dit vae"),
        (demands(GLM, ar={"share": 1}), 2, "ar | dit vae"),
    ],
)
def test_the_heaviest_are_kept_apart(stages, count, expected):
    _, outcomes = check(stages, [count])
    assert [" | ".join(map(" ".join, outcome)) for outcome in outcomes] == [expected]


def test_a_stated_whole_gpu_is_not_lost_to_fractions_that_reach_its_node_first():
    placements, _ = check(demands(GLM, ar={"share": 1}), [1, 1])
    assert placements["ar"].where == "a separate GPU, which vae may join"


@pytest.mark.parametrize("nodes", [[2], [3], [4], [5], [1, 1], [2, 2], [1, 4]])
def test_two_ranks_never_share_a_gpu(nodes):
    for count, share in itertools.product(range(1, sum(nodes) // 2 + 1), (None, 0.6)):
        for outcome in check(demands(GLM, dit={"ranks": 2, "share": share, **replicas(count)}), nodes)[1]:
            assert max(names.count("dit") for names in outcome) == 1


def test_a_model_that_is_added_later_finds_room_and_moves_no_other():
    for count, denoisers in itertools.product(range(1, 9), (1, 2, 4, 8)):
        stages = demands(GLM, TTS, dit=replicas(denoisers))
        before = place(stages[:3], Gpus(count, limit=count))
        after = place(stages, Gpus(count, limit=count), before)
        assert {name: after[name] for name in before} == before
        counts = {name: each.max_replicas for name, each in after.items()}
        running = Raylets(before).outcomes({empty(count)}, {name: counts[name] for name in before})
        outcomes = Raylets(after).outcomes(running, counts)
        for used in map(replicas_of, Raylets(after).outcomes(after_kills(outcomes), counts)):
            assert all(used) or max(map(len, used)) == 1
            assert all(
                other in after[name].neighbours or "tts/" in other
                for names in used
                for name, other in itertools.permutations(names, 2)
            )


def planned(available, **args):
    return {each.deployment: each for each in plan_stages(load_config(args), sleeping_stages.served(), available)}


def test_a_scaling_limit_that_the_gpus_cannot_hold_is_lowered():
    dit = planned(Gpus(3), stages={"dit": {"autoscaling_config": {"max_replicas": 8}}})["dit"]
    assert dit.config.autoscaling_config.max_replicas == 3
    stages = {"dit": {"num_gpus": 1, "autoscaling_config": {"max_replicas": 8}}}
    assert planned(Gpus(3, limit=3), stages=stages)["dit"].config.max_replicas == 2
    assert planned(Gpus(3, one_node=False), stages=stages)["dit"].config.max_replicas == 8  # nodes may be added


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ({"dit": {"num_gpus": 1, "num_replicas": 3}}, r"stages.dit.num_gpus: .* need 3 GPU\(s\), and there are 2"),
        ({name: {"num_gpus": 0.6} for name in GLM}, r"need 3 GPU\(s\), and there are 2"),
        ({"dit": {"num_gpus": 1, "num_replicas": 2}}, "stages.ar.num_gpus: the other stages take all 2"),
    ],
)
def test_what_cannot_fit_is_refused(stages, words):
    with pytest.raises(BadSetup, match=words):
        planned(Gpus(2, limit=2), stages=stages)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes nvidia-smi list that many GPUs."""

    def having(count):
        listing = "".join(f"echo 'GPU {index}: A GPU (UUID: GPU-{index})'\n" for index in range(count))
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{listing}")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv(devices.VISIBLE, "")  # so that it is put back
    monkeypatch.delenv(devices.VISIBLE)
    return having


@pytest.mark.parametrize(
    ("count", "visible", "after", "used"),
    [(4, None, "2,3", 2), (8, "7,6,5,4", "5,4", 2), (3, None, None, 2), (1, None, None, 1)],
)
def test_the_devices_of_a_vllm_omni_file_are_used_or_else_folded(
    machine, tmp_path, caplog, count, visible, after, used
):
    machine(count)
    os.environ.update({devices.VISIBLE: visible} if visible else {})
    (file := tmp_path / "omni.yaml").write_text("stages: [{stage_id: 0, devices: '2'}, {stage_id: 1, devices: '2,3'}]")
    logging.getLogger("ray.serve").addHandler(caplog.handler)
    try:
        graph.app({"config": str(file), "speech_model": "none"})
    finally:
        logging.getLogger("ray.serve").removeHandler(caplog.handler)
    assert os.environ.get(devices.VISIBLE) == after
    assert ("the file names GPU 2, 3" in caplog.text) == (after is None)
    assert ("ar on its own GPU" in caplog.text) == (used == 2)


def test_a_start_on_one_machine_is_refused_if_it_would_wait_for_gpus_for_ever(machine, monkeypatch):
    machine(1)
    with pytest.raises(graph.StartRefused, match=r"need 2 GPU\(s\), and there are 1"):
        graph.application(
            {"speech_model": "none", "stages": {name: {"num_gpus": 1} for name in ("ar", "dit")}}, local=True
        )
    assert gpus.find_gpus(4, local=True) == Gpus(1, limit=1)
    machine(0)
    monkeypatch.setattr(gpus.ray_internals, "detected_gpus", lambda: 0)
    with pytest.raises(graph.StartRefused, match="num_gpus: is 2, and this machine shows no"):
        graph.application({"speech_model": "none", "num_gpus": "2"}, local=True)


def test_ranks_with_a_share_that_lets_two_onto_one_gpu_are_refused(machine):
    machine(2)
    with pytest.raises(graph.StartRefused, match=r"stages\.dit\.num_gpus: its 2 ranks need a GPU each"):
        graph.app({"speech_model": "none", "stages": {"dit": {"cfg_parallel_size": 2, "num_gpus": 0.5}}})


@pytest.mark.parametrize(
    ("counts", "labels", "stated", "expected"),
    [
        ([0, 4], {}, None, Gpus(4, one_node=True, limit=4)),
        ([0, 2, 2], {}, None, Gpus(4, one_node=False, limit=4)),
        ([0, 2], {}, 8, Gpus(8, one_node=False, limit=None)),
        ([0, 1], {"ray.io/node-group": "gpu"}, None, Gpus(1, one_node=False, limit=None)),
    ],
)
def test_on_a_cluster_the_gpus_are_rays_and_not_this_machines(machine, monkeypatch, counts, labels, stated, expected):
    machine(7)
    nodes = [{"Alive": True, "Resources": {"GPU": float(count)}, "Labels": labels} for count in counts]
    monkeypatch.setattr(gpus.ray, "is_initialized", lambda: True)
    monkeypatch.setattr(gpus.ray, "nodes", lambda: [*nodes, {"Alive": False, "Resources": {"GPU": 8.0}, "Labels": {}}])
    assert gpus.find_gpus(stated) == expected
