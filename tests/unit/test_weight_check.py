"""`stagegraph check` compares weight names and shapes with what the stages load, from headers alone."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stagegraph.__main__ import main
from stages.checkpoint import Checkpoint
from stages.contract import StageOptions, StageSpec
from stages.core.step_loop import load_stage
from stages.families import open_model
from stages.models.bagel.vae import VaeStage
from stages.weights.check import check_weights
from tests.support.mock_hub import mock_hub
from tests.support.models.mot_stages import BAGEL, LANCE
from tests.support.models.tiny_speech import save_qwen3_aligner, save_qwen3_tts


@pytest.fixture(scope="module")
def folders(checkpoint, qwen, tmp_path_factory):
    tts = save_qwen3_tts(tmp_path_factory.mktemp("tts"), "Base")
    return {"glm": checkpoint, "qwen": qwen.folder, "bagel": BAGEL, "lance": LANCE, "tts": tts}


def check(capsys, model, *keys):
    status = main(["check", str(model), "num_gpus=0", *(keys or ["aligner=none"])])
    return status, capsys.readouterr().out


@pytest.mark.parametrize("family", ["glm", "qwen", "bagel", "lance", "tts"])
def test_a_sound_model_on_the_hub_passes_and_no_weights_are_fetched(folders, family, tmp_path, capsys):
    with mock_hub(tmp_path) as hub:
        hub.publish("some/model", folders[family])
        status, said = check(capsys, "some/model")
    assert status == 0
    assert said.count(" match, 0 are missing, 0 have another shape") == len([*folders[family].rglob("*.safetensors")])
    assert said.count("not checked") == said.count("Wan2.2_VAE.pth: not checked") == (family == "lance")
    assert not [name for name in hub.downloads if name.endswith((".safetensors", ".pth"))]


@pytest.mark.parametrize(
    ("family", "file"),
    [
        ("glm", "vision_language_encoder/model.safetensors"),
        ("glm", "transformer/diffusion_pytorch_model.safetensors"),
        ("qwen", "text_encoder/model.safetensors"),
        ("bagel", "ae.safetensors"),
        ("lance", "Lance_3B_Video/model.safetensors"),
        ("tts", "speech_tokenizer/model.safetensors"),
    ],
)
def test_a_renamed_and_a_reshaped_weight_are_named_as_loading_would_refuse_them(
    folders, family, file, tmp_path, capsys
):
    folder = shutil.copytree(folders[family], tmp_path / "copy")
    weights = {name: values.clone() for name, values in load_file(folder / file).items()}
    *_, renamed, reshaped = (name for name in sorted(weights) if "q_proj" in name or "to_q" in name or ".q." in name)
    weights["stray"], weights[reshaped] = weights.pop(renamed), torch.zeros(7, 3)
    save_file(weights, folder / file, {"format": "pt"})
    with mock_hub(tmp_path / "cache") as hub:
        hub.publish("some/model", folder)
        for model in (folder, "some/model"):
            status, said = check(capsys, model)
            assert status == 1
            assert said.count("1 are missing, 1 have another shape") == 1
            assert f"{renamed.partition('.')[2]}\n" in said
            assert f"{reshaped.partition('.')[2]} is [7, 3]" in said
            assert "not used: stray" in said
    model = open_model(str(folder))
    with pytest.raises((ValueError, RuntimeError)):
        [load_stage(spec, StageOptions(model.checkpoint)) for spec in model.stages]


def test_shards_are_read_by_their_index_and_a_config_with_more_layers_is_refused(qwen, tmp_path, capsys):
    folder = shutil.copytree(qwen.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("transformer"))
    qwen.transformer.save_pretrained(folder / "transformer", max_shard_size="20KB")
    assert len([*folder.glob("transformer/*.safetensors")]) > 1
    config = json.loads((folder / "transformer/config.json").read_text())
    deeper = {"transformer/config.json": json.dumps(config | {"num_layers": config["num_layers"] + 1}).encode()}
    with mock_hub(tmp_path / "cache") as hub:
        hub.publish("some/model", folder)
        hub.publish("some/model", folder, "deeper", **deeper)
        assert f"transformer: {len(qwen.transformer.state_dict())} match, 0 are" in check(capsys, "some/model")[1]
        status, said = check(capsys, "some/model", "revision=deeper")
    assert status == 1
    assert f"missing: transformer_blocks.{config['num_layers']}." in said


def test_an_aligner_beside_a_voice_is_checked_too(folders, tmp_path, capsys):
    status, said = check(capsys, folders["tts"], f"aligner={save_qwen3_aligner(tmp_path)}")
    assert status == 0
    assert f"weights: {len(load_file(tmp_path / 'model.safetensors'))} match, 0 are missing" in said


def test_a_damaged_tokenizer_fails_the_check(tmp_path, capsys):
    folder = shutil.copytree(BAGEL, tmp_path / "copy")
    (folder / "tokenizer.json").write_text("{")
    assert main(["check", str(folder), "num_gpus=0"]) == 1
    assert "stage mot cannot be built" in capsys.readouterr().err


class ReadsItsWeights(VaeStage):
    def __init__(self, options):
        super().__init__(options)
        self.first = next(self.model.parameters()).flatten()[0].item()


def test_a_stage_that_needs_its_weights_values_is_checked_as_far_as_it_gets():
    report = check_weights(Checkpoint(str(BAGEL)), [StageSpec("vae", f"{__name__}:ReadsItsWeights", 1)])
    assert report.parts["ae.safetensors"].matched == load_file(BAGEL / "ae.safetensors").keys()
    assert list(report.unchecked) == ["the rest of stage vae"]
