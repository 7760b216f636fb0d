"""Models from a hub on loopback: revisions, gated models, and starts from the cache."""

import json
import pkgutil
import shutil
import socket

import numpy as np
import pytest
from huggingface_hub import constants, snapshot_download
from safetensors.numpy import load_file, save
from transformers import T5EncoderModel

from graph.config.load import load_config
from graph.runtime.served_models import open_served_models
from stagegraph import Pipeline
from stagegraph.__main__ import parse
from stages.contract import StageOptions
from stages.errors import BadSetup
from stages.execution.runtime import Runtime
from stages.families import open_model
from stages.models.glm_image import DEMO
from tests.support.api_client import pixel_distance
from tests.support.mock_hub import mock_hub
from tests.support.models.glm_stages import GlmStages, request
from tests.support.models.mot_stages import BAGEL, LANCE
from tests.support.models.tiny_speech import save_qwen3_aligner, save_qwen3_tts

pytestmark = pytest.mark.slow

NAME = "someone/tiny"
VAE = "vae/diffusion_pytorch_model.safetensors"
UNNEEDED = {"trainer_state.json": b"{}", "vae/diffusion_pytorch_model.fp16.safetensors": b"never read"}


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "cache") as server:
        yield server


@pytest.fixture(scope="module")
def picture(checkpoint):
    return GlmStages(checkpoint).generate(request())


@pytest.fixture(params=["HF_HUB_OFFLINE", "hub down"])
def go_offline(request, hub, monkeypatch):
    if request.param == "hub down":
        return lambda: setattr(hub, "down", True)
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def refusal(name, **options):
    with pytest.raises(BadSetup) as caught:
        open_model(name, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_cache_that_lacks_only_unneeded_files_starts_offline(hub, checkpoint, picture, go_offline):
    hub.publish(NAME, checkpoint, **UNNEEDED)
    snapshot_download(NAME, ignore_patterns=list(UNNEEDED))
    go_offline()
    assert pixel_distance(GlmStages(NAME).generate(request()), picture) == 0


def test_a_cache_filled_by_commit_or_left_behind_by_the_branch_starts_offline(hub, checkpoint, go_offline):
    first = hub.publish(NAME, checkpoint)
    snapshot_download(NAME, revision=first)
    hub.publish(NAME, checkpoint, "other")
    snapshot_download(NAME, revision="other")
    hub.down = True
    assert open_model(NAME).checkpoint.revision == first
    hub.down, second = False, hub.publish(NAME, checkpoint)
    assert open_model(NAME).checkpoint.revision == second  # which fetches its configs alone
    go_offline()
    assert open_model(NAME).checkpoint.revision == first
    assert open_model(NAME, revision="main").checkpoint.revision == second


@pytest.mark.parametrize("name", ["vision_language_encoder/generation_config.json", "processor/tokenizer.json", VAE])
def test_a_needed_file_that_the_cache_lacks_is_named_and_never_replaced_by_defaults(hub, go_offline, name):
    hub.publish(NAME, DEMO)
    snapshot_download(NAME, ignore_patterns=[name])
    go_offline()
    with pytest.raises(BadSetup, match=f"the hub did not give {name.replace('diffusion_pytorch_model', '.')}"):
        GlmStages(NAME)


@pytest.mark.timeout(60)
def test_a_hub_that_never_answers_does_not_hold_up_a_start(hub, checkpoint, monkeypatch):
    commit = hub.publish(NAME, checkpoint)
    snapshot_download(NAME)
    monkeypatch.setattr("stages.hub.TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert open_model(NAME).checkpoint.revision == commit


def test_a_gated_model_names_hf_token_and_starts_with_it(hub, checkpoint, picture, monkeypatch):
    hub.publish(NAME, checkpoint, **{"LICENSE.txt": b"Terms"})
    hub.token = "hf_right"
    snapshot_download(NAME, allow_patterns=["LICENSE.txt"])
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    message = refusal(NAME)
    assert all(words in message for words in ("gated", "HF_TOKEN", "Access to this model is restricted."))
    assert "hf_wrong" not in message
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    assert pixel_distance(GlmStages(NAME).generate(request()), picture) == 0


def test_a_refusal_keeps_the_hubs_own_message(hub, checkpoint):
    hub.publish(NAME, checkpoint)
    assert all(words in refusal("someone/else") for words in ("Repository Not Found", "HF_TOKEN"))
    assert "Revision Not Found" in refusal(NAME, revision="v9")
    assert "Invalid username or password" in refusal("en_US-john-medium")


def test_a_starting_stage_logs_each_of_its_phases(hub, checkpoint, caplog):
    hub.publish(NAME, checkpoint)
    caplog.set_level("INFO", "stages")
    with Pipeline(NAME, num_gpus=0):
        phases = [line.partition(" is ")[2] for line in caplog.messages if line.startswith(f"Stage {NAME}/ar ")]
    downloading = f"downloading vision_language_encoder/*.safetensors of {NAME}"
    changes = [each for each in phases if not each.startswith("still")]
    assert changes == ["loading", downloading, "loading", "warming up", "ready on cpu"]


def test_a_revision_pins_every_stage_online_and_offline(hub, checkpoint, go_offline):
    def image(model, **keys):
        with Pipeline(model, num_gpus=0, **keys) as pipeline:
            return pipeline.images("a cat", size="64x64", seed=1, num_inference_steps=2)[0]

    commit = hub.publish(NAME, checkpoint, "v1")
    hub.publish(NAME, checkpoint, **{VAE: save({key: -each for key, each in load_file(checkpoint / VAE).items()})})
    expected = image(checkpoint)
    assert pixel_distance(image(NAME, revision="v1"), expected) == 0 < pixel_distance(image(NAME), expected)
    go_offline()
    for revision in ("v1", commit):
        settings = parse(["serve", NAME, "--revision", revision])[1].settings
        assert open_served_models(load_config(settings)).models[NAME].checkpoint.revision == commit
    assert "the hub did not give" in refusal(NAME, revision="v2")


def test_each_model_of_a_server_has_its_own_revision(hub, tmp_path):
    voice, aligner = tmp_path / "voice", tmp_path / "aligner"
    for folder, save_model in ((voice, save_qwen3_tts), (aligner, save_qwen3_aligner)):
        folder.mkdir()
        save_model(folder)
    folders = {"some/lance": LANCE, "some/voice": voice, "some/aligner": aligner}
    commits = {name: hub.publish(name, folder, "v1") for name, folder in folders.items()}
    entry = {"model": "some/lance/Lance_3B", "speech_model": "some/voice", "aligner": "some/aligner"}
    entry |= dict.fromkeys(("revision", "speech_model_revision", "aligner_revision"), "v1")
    lance, speech = open_served_models(load_config({"models": [entry]})).models.values()
    found = lance.checkpoint, speech.checkpoint, speech.stages[-1].checkpoint
    assert {each.source: each.revision for each in found} == commits


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model": str(DEMO), "revision": "v1"}, "^revision: only a hub id has revisions"),
        ({"model": NAME, "revision": "../v1"}, "^revision: "),
        ({"model": str(DEMO), "aligner_revision": "v1"}, "^aligner_revision: .* aligner"),
    ],
)
def test_a_revision_that_cannot_be_honoured_is_refused(hub, keys, words):
    with pytest.raises(BadSetup, match=words):
        open_served_models(load_config(keys))


def test_random_weights_of_a_released_model_need_no_hub(hub):
    hub.down = True
    assert open_model("zai-org/GLM-Image", dummy=True, revision="v1").tasks["images"]


def test_bagel_with_a_trailing_comma_in_its_config_gives_the_same_picture(tmp_path):
    folder = shutil.copytree(BAGEL, tmp_path / "bagel")
    body = (BAGEL / "config.json").read_text().rstrip().removesuffix("}")
    (folder / "config.json").write_text(body + ', "note": "a,}",\n}')
    assert open_model(str(folder)).checkpoint.read("config.json")["note"] == "a,}"
    pictures = []
    for each in (BAGEL, folder):
        with Pipeline(each, num_gpus=0) as pipeline:
            pictures += pipeline.images("a cat", size="32x32", seed=1, num_inference_steps=2)
    assert np.array_equal(*pictures)


def test_that_config_is_kept_from_a_tokenizer_of_the_released_size(tmp_path):
    """transformers parses the config.json beside any tokenizer of over 100,000 tokens."""
    folder = shutil.copytree(BAGEL, tmp_path / "bagel")
    (folder / "config.json").write_text((BAGEL / "config.json").read_text().rstrip().removesuffix("}") + ",\n}")
    content = json.loads((folder / "tokenizer.json").read_text())
    content["model"]["vocab"] |= {f"filler{index}": index for index in range(1000, 102_000)}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    model = open_model(str(folder))
    assert len(pkgutil.resolve_name(model.stages[0].target)(StageOptions(model.checkpoint)).tokenizer) > 100_000


def test_no_model_is_set_to_fetch_and_run_kernels_from_the_hub(checkpoint):
    runtime = Runtime(StageOptions(open_model(str(checkpoint)).checkpoint))
    assert not runtime.load(T5EncoderModel, "text_encoder").use_kernels


def test_a_stages_revision_in_a_vllm_omni_file_is_honoured(hub, checkpoint, tmp_path):
    commit = hub.publish(NAME, checkpoint, "v1")
    stages = "[{stage_id: 0, stage_type: llm, engine_args: {revision: v1}}, {stage_id: 1, stage_type: diffusion}]"
    (file := tmp_path / "theirs.yaml").write_text(f"stage_args: {stages}")
    assert open_served_models(load_config({"config": file, "model": NAME})).models[NAME].checkpoint.revision == commit
