"""The Python API and the `stagegraph` command, against diffusers and the HTTP routes."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from graph.runtime.served_models import ServedModels
from stagegraph import Graph, Pipeline, RequestError
from stagegraph.__main__ import main, parse
from tests.support.api_client import QUICK, pixel_distance
from tests.support.models.qwen_reference import picture, run
from tests.support.models.tiny_glm import photo
from tests.support.servers.in_process import serve_in_process
from tests.support.videos import STAND_IN, decode_video

pytestmark = pytest.mark.slow

SMALL = ("-s", "size=64x64", "-s", "num_inference_steps=2")


def test_pictures_and_edits_inside_a_running_event_loop(checkpoint, reference):
    async def cell():
        with Pipeline(checkpoint, num_gpus=0, api_keys="unneeded") as pipeline:
            with pytest.raises(RequestError) as refusal:
                pipeline.images("a cat", size="9999x64")
            assert (refusal.value.status, refusal.value.field) == (400, "size")
            with pytest.warns(UserWarning, match="ignored: colour"):
                edited = pipeline.edit(image=photo(96, 64), temperature=0, colour=1, **QUICK)
            return pipeline.images(n=2, temperature=0, **QUICK)[1], edited[0]

    drawn, edited = asyncio.run(cell())
    assert drawn.info["seed"] == 2
    assert pixel_distance(drawn, reference.generate("a cat", 64, 64, seed=2, steps=2, guidance=1.5)) <= 1
    assert pixel_distance(edited, reference.edit("a cat", [photo(96, 64)], 64, 64, seed=1, steps=2, guidance=1.5)) <= 1


def test_rollouts_chat_and_video(qwen):
    with Pipeline(qwen.folder, num_gpus=0) as pipeline:
        assert pixel_distance(picture(pipeline.rollouts(**QUICK).image[0]), run(qwen, "a cat", steps=2)) <= 1
        assert pipeline.chat("a cat", size="32x32", num_inference_steps=1)["choices"][0]["message"]["images"]
    with pytest.raises(RuntimeError, match="closed"):
        pipeline.images("a cat")
    with (
        mock.patch("graph.user.assembly.open_served_models", return_value=ServedModels({"s": STAND_IN})),
        Pipeline() as pipeline,
    ):
        assert len(decode_video(pipeline.video("a cat", num_frames=5))[0]) == 5


def test_a_flow_gets_the_video_that_a_client_would():
    graph = Graph()
    camera = graph.model("unread", name="camera")

    @graph.flow(task="video")
    async def film(request):
        return await camera.video(request.prompt, num_frames=13, seed=1)

    with (
        mock.patch("graph.user.assembly.open_served_models", return_value=ServedModels({"camera": STAND_IN})),
        Pipeline(graph) as pipeline,
    ):
        through_flow = pipeline.video("a cat", model="film")
        assert through_flow == pipeline.video("a cat", model="camera", num_frames=13, seed=1)
    assert len(decode_video(through_flow)[0]) == 13


def test_the_help_imports_nothing_heavy():
    code = "import sys, stagegraph.__main__ as m; m.parse(['serve']); print({'ray', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) == b"set()\n"


def test_flags_become_config_keys(capsys):
    words = "serve a/b --omni --deploy-config x.yaml num_gpus=0 --cache-backend cache_dit --api-key k --api-key l"
    expected = {"model": "a/b", "config": "x.yaml", "num_gpus": "0", "cache_backend": "cache_dit"}
    assert parse(words.split())[1].settings == expected | {"api_keys": ["k", "l"]}
    assert main(["check", "modle=x"]) == 1
    assert capsys.readouterr().err == "stagegraph: modle: unknown config key; did you mean model?\n"


def test_generate_resumes(qwen, tmp_path, capsys):
    (tmp_path / "p.csv").write_text("prompt,seed,n\na cat,3\n../a dog,4,2\nrefused,1,99\n")
    words = ["generate", str(qwen.folder), "num_gpus=0", "-f", f"{tmp_path}/p.csv", "-o", f"{tmp_path}/out", *SMALL]
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt):
        assert main([*words, "-c", "1"]) == 130
    assert not list(tmp_path.glob("out/*.png"))
    assert main(words) == 1
    cat, *dogs = sorted(tmp_path.glob("out/*.png"))
    assert pixel_distance(Image.open(cat), run(qwen, "a cat", seed=3, steps=2)) <= 1
    cat.unlink()
    assert (main(words), len(dogs), cat.exists()) == (1, 2, True)
    said = capsys.readouterr()
    assert "1 made, 1 already there, 1 failed" in said.out
    assert "'refused': n:" in said.err


def test_bench(qwen, tmp_path, capsys):
    with serve_in_process(model=str(qwen.folder), api_keys="k") as api:
        words = ["bench", f"{api.base_url}/v1", "-n", "5", *SMALL, "--json", f"{tmp_path}/r.json"]
        assert main(words) == 1
        assert "failed with 401" in capsys.readouterr().err
        assert main([*words, "--api-key", "k", "--plot", f"{tmp_path}/r.png"]) == 0
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["seconds"].keys() == {"latency", "text_encoder", "dit", "vae", "queue_wait"}
    assert report["seconds"]["dit"]["p50"] == sorted(each["dit"] for each in report["requests"])[2] > 0
    assert np.asarray(Image.open(tmp_path / "r.png")).std() > 0


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_check_counts_the_weights(qwen, capsys, load_format):
    assert main(["check", str(qwen.folder), "num_gpus=3", "--load-format", load_format]) == 0
    said = capsys.readouterr().out
    assert "text_encoder -> dit -> vae" in said
    assert said.count("its own GPU") == 3
    assert f" {sum(each.numel() for each in qwen.transformer.parameters()):,} values" in said


def test_check_against_reference(checkpoint, qwen, capsys):
    words = ["num_gpus=0", "--against-reference", *SMALL]
    assert main(["check", str(checkpoint), *words]) == main(["check", str(qwen.folder), *words]) == 0
    with mock.patch("stages.flow.decoder.fit_to_frame", lambda image, _: image.rotate(90)):
        assert main(["check", str(qwen.folder), *words]) == 1
    assert main(["check", "ByteDance-Seed/BAGEL-7B-MoT", "load_format=dummy", *words]) == 1
    said = capsys.readouterr()
    assert (said.out.count("agrees with"), said.out.count("differs from")) == (2, 1)
    assert "diffusers has no pipeline" in said.err
