"""What `stagegraph generate` makes again, and what it does with a result that is cut or has a notice."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from graph.runtime.served_models import ServedModels
from stagegraph import Pipeline
from stagegraph.__main__ import main
from stages.outputs import Modality, Output
from tests.support.api_client import pixel_distance
from tests.support.models.mot_stages import LANCE
from tests.support.models.tiny_glm import photo
from tests.support.models.tiny_speech import save_qwen3_tts
from tests.support.videos import FLOW_REQUESTS, STAND_IN, numbered_frames


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Serves the stand-in, with these of its tasks replaced."""
    monkeypatch.chdir(tmp_path)

    def serve(**tasks):
        served = ServedModels({"s": dataclasses.replace(STAND_IN, **tasks)})
        monkeypatch.setattr("stagegraph.pipeline.open_served_models", lambda _: served)
        monkeypatch.setattr("stagegraph.cli.fingerprints.open_served_models", lambda _: served, raising=False)

    return serve


def test_a_changed_config_source_or_weight_file_makes_the_result_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(LANCE, "lance")
    config, weights = tmp_path / "config.yaml", tmp_path / "lance/Lance_3B/model.safetensors"
    config.write_text("defaults: {num_inference_steps: 1, extra_params: {resolution: image_256res}}")
    photo(48, 32).save("source.png")
    words = "generate lance/Lance_3B num_gpus=0 --config config.yaml -o lance/out -p cat -s image=source.png -s seed=1"

    def generate():
        assert main([*words.split(), "-s", "size=48x32"]) == 0
        *files, summary = capsys.readouterr().out.splitlines()
        assert summary.startswith("1 made" if files else "0 made, 1 already there")
        return [Image.open(file) for file in files]

    made = generate()
    for change in (
        lambda: config.write_text(config.read_text().replace("steps: 1", "steps: 2")),
        lambda: photo(48, 32, seed=1).save("source.png"),
        lambda: save_file({name: values + values for name, values in load_file(weights).items()}, weights),
    ):
        assert generate() == []
        change()
        made += generate()
    assert len(made) == 4
    assert min(map(pixel_distance, made, made[1:])) > 0


def test_a_notice_is_shown_and_recorded(stand_in, tmp_path, capsys):
    stand_in(images=dataclasses.replace(STAND_IN.tasks["images"], edit_notice="It does not edit."))
    photo(48, 32).save("source.png")
    assert main(["generate", "-p", "a cat", "-s", "image=source.png"]) == 0
    assert "'a cat': It does not edit." in capsys.readouterr().err
    assert json.loads((tmp_path / "outputs/index.jsonl").read_text())["notice"] == "It does not edit."


def test_a_cut_answer_fails_its_row_unless_the_row_set_the_limit(stand_in, tmp_path, capsys):
    async def cut(request, stages):
        yield Output(Modality.TEXT, "Half of", (1, 2), finish_reason="length")

    stand_in(text=dataclasses.replace(STAND_IN.tasks["text"], flow=cut))
    assert main(["generate", "--task", "text", "-p", "Why?"]) == 1
    assert ("set max_tokens" in capsys.readouterr().err, list(tmp_path.glob("outputs/*"))) == (True, [])
    assert main(["generate", "--task", "text", "-p", "Why?", "-s", "max_tokens=2"]) == 0
    assert [file.read_text() for file in tmp_path.glob("outputs/*.txt")] == ["Half of"]


def test_cut_speech_fails_its_row(tmp_path, capsys):
    save_qwen3_tts(tmp_path / "voice", endless=True)
    words = ["generate", f"{tmp_path}/voice", "num_gpus=0", "-o", f"{tmp_path}/out", "-p", "The ferry leaves soon."]
    assert main([*words, "-s", "max_new_tokens=3", "-s", "seed=1"]) == 1
    assert ("speech was cut off" in capsys.readouterr().err, list(tmp_path.glob("out/*"))) == (True, [])


def test_a_question_is_asked_about_the_rows_picture(stand_in, tmp_path):
    stand_in()
    Image.fromarray(numbered_frames(4)[3]).save("card.png")
    assert main(["generate", "--task", "text", "-p", "What?", "-s", "image=card.png"]) == 0
    assert [json.loads(file.read_text()) for file in tmp_path.glob("outputs/*.txt")] == [[[["64x48", 3], "What?"]]]


@pytest.mark.parametrize("name", ["http_cat.png", "https.png", "data:1.png"])
def test_a_file_whose_name_begins_like_a_url_is_a_file(stand_in, name):
    stand_in()
    photo(48, 32).save(name)
    with Pipeline() as pipeline:
        pipeline.edit("a cat", name)
    assert np.array_equal(*FLOW_REQUESTS[-1].sources, photo(48, 32))
