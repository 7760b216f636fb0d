"""Configuration, placement, checkpoints and the packages' boundaries."""

import logging
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import graph
from graph.config.files import SHIPPED
from graph.config.load import load_config
from graph.deploy.plan import plan_stages
from graph.runtime.served_models import ServedModels
from stages.errors import BadSetup
from stages.families import open_model
from stages.sizes import Size
from tests.support.api_client import pixel_distance
from tests.support.models.glm_stages import GlmStages, request
from tests.support.paths import ROOT


def planned(**args):
    return {each.spec.name: each for each in plan_stages(load_config(args), ServedModels({"m": open_model(None)}))}


@pytest.mark.parametrize(
    ("args", "shares"),
    [
        ({"num_gpus": 0}, [0, 0, 0]),
        ({"num_gpus": 1}, [0.33, 0.33, 0.33]),
        ({"num_gpus": 2}, [1, 0.495, 0.495]),
        ({"num_gpus": 8}, [1, 1, 1]),
        ({"num_gpus": 1, "stages": {"vae": {"num_gpus": 0}}}, [0.495, 0.495, 0]),
        ({"num_gpus": 4, "stages": {"dit": {"num_replicas": 2}}}, [1, 1, 0.99]),
        ({"num_gpus": 2, "cfg_parallel_size": 2}, [0.0025, 0.99, 0.0025]),
        ({"num_gpus": 5, "cfg_parallel_size": 2, "ulysses_degree": 2}, [0.495, 1, 0.495]),
    ],
)
def test_placement(args, shares):
    plans = planned(**args)
    assert [each.share for each in plans.values()] == shares
    assert plans["ar"].holds_for == ("m/dit" if 0 < shares[0] < 1 and shares[1] < 1 else None)


def test_a_key_reaches_the_stages_that_have_it_and_a_stages_own_wins(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_bytes(
        b"\xef\xbb\xbfquantization: int8\r\nenforce_eager: true\r\nstages: {dit: {quantization: none}}\r\n"
    )
    plans = planned(config=str(file), quantization="fp8", num_gpus="0").values()
    assert [(each.options.quantization, each.options.enforce_eager) for each in plans] == [
        ("fp8", True),
        (None, True),
        (None, True),
    ]


def test_shipped_configs_load_and_exact_is_the_default():
    assert all(planned(config=path.stem, num_gpus=1) for path in SHIPPED.glob("*.yaml"))
    assert planned(config="exact", num_gpus=1) == planned(num_gpus=1)
    assert planned(config="fast", num_gpus=1)["dit"].options.cache.scm_steps_mask_policy == "fast"


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"model": "/no/such/folder"}, "model: '/no/such/folder' is neither"),
        ({"model": str(ROOT / "tests")}, "not in the layout"),
        ({"modle": "x"}, "modle: unknown config key; did you mean model?"),
        ({"stages.ar.max_num_seqs": 4}, "stages.ar.max_num_seqs: a key cannot have dots"),
        ({"config": "nothing"}, "config: 'nothing' is neither"),
        ({"stages": {"unet": {}}}, "stages.unet: this model has no such stage"),
        ({"stages": {"vae": {"max_num_seqs": 4}}}, "stages.vae.max_num_seqs"),
        ({"quantization": "fp4"}, "quantization: Input should be"),
        ({"cache_config": "{"}, "cache_config"),
        ({"cache_config": '{"Fn_blocks": 1}'}, "did you mean Fn_compute_blocks?"),
        ({"cache_config": {"Fn_compute_blocks": 0}}, "Fn_compute_blocks may be 0 only with"),
        ({"cache_backend": "cache_dit", "cache_config": {"Fn_compute_blocks": 8}}, "none of the 6 blocks"),
        ({"ulysses_degree": 2, "num_gpus": 1}, "2 ranks need a GPU each"),
        ({"engine": "vllm", "deterministic": True}, "deterministic: engine vllm cannot"),
    ],
)
def test_a_bad_setup_is_refused_in_one_line(args, words):
    with pytest.raises(graph.StartRefused) as refusal:
        graph.app(args)
    assert words in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_seeds_repeat_unless_the_start_says_otherwise(caplog, monkeypatch):
    monkeypatch.setattr("graph.deploy.plan.check_options", lambda options: None)  # vLLM is not installed
    monkeypatch.setattr(logging.getLogger("ray.serve"), "propagate", True)
    for args in ({}, {"config": "fast"}, {"speculative_tokens": 4}):
        assert all(each.options.deterministic for each in planned(**args).values())
    assert "same seed" not in caplog.text
    planned(engine="vllm", stages={"dit": {"deterministic": False}})
    assert "Stage m/ar may give another result for the same seed, as its engine is vllm" in caplog.text
    assert "Stage m/dit may give another result for the same seed, as its deterministic is false" in caplog.text


def test_damaged_weights_are_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy")
    [file] = folder.glob("vision_language_encoder/*.safetensors")
    save_file(dict(list(load_file(file).items())[1:]), file.with_suffix(".new"))
    file.with_suffix(".new").replace(file)
    with pytest.raises(BadSetup, match="lacks 1 weights"):
        GlmStages(folder)
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(BadSetup, match="cannot read"):
        open_model(str(folder))


def test_a_hub_id_in_the_cache(checkpoint, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    shutil.copytree(checkpoint, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert pixel_distance(GlmStages("someone/tiny").generate(request()), GlmStages(checkpoint).generate(request())) == 0
    with pytest.raises(BadSetup, match="the hub did not give it"):
        open_model("someone/else")


def test_random_weights_need_only_the_configs(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    assert np.asarray(GlmStages(folder, dummy=True).generate(request())).std() > 10
    assert open_model("zai-org/GLM-Image", dummy=True).checkpoint.revision is None


def test_every_size_has_a_canvas_that_covers_it_and_every_source_fits():
    sizes, rng = open_model("zai-org/GLM-Image", dummy=True).tasks["images"].sizes, random.Random(0)
    for _ in range(3000):
        size = Size(rng.randint(32, 2048), rng.randint(32, 2048))
        assert all(
            drawn % 32 == 0 and 0 <= drawn - side < 32
            for drawn, side in zip(sizes.frame(size).canvas, size, strict=True)
        )
        width = rng.randint(1, 8000)
        source = Size(width, rng.randint(-(-width // 4), 4 * width))
        fitted = sizes.for_source(source)
        assert fitted.width % 32 == fitted.height % 32 == 0
        assert max(fitted) <= min(2048, 4 * min(fitted))
        assert sizes.frame(sizes.like(source)).size.width / sizes.like(source).height == pytest.approx(
            width / source.height, rel=0.03
        )


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import graph; graph.app({'config': 'fast', 'num_gpus': '0'})", ["torch", "transformers", "av"]),
        ("import graph; graph.app({'speech_model': 'none', 'num_gpus': '0'})", ["ml_dtypes", "graph.api.app"]),
        ("import stages.runtime, stages.flow.denoiser", ["transformers", "diffusers", "accelerate"]),
        (
            "import stages.families, stages.models.glm_image.ar, stages.models.glm_image.dit, stages.execution.ranks",
            ["ray", "graph"],
        ),
    ],
)
@pytest.mark.slow
def test_the_packages_keep_to_their_sides(code, absent):
    check = f"{code}; import sys; print([name for name in {absent} if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", check], cwd=ROOT, text=True).splitlines()[-1] == "[]"
