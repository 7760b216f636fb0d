"""What particular diffusers pipelines do that the usual ones do not. `test_pipeline_sweep.py` has the rest."""

import json
import sys

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import decoders

from stages.errors import BadRequest, BadSetup
from stages.families import open_model
from stages.models.generic.info import image_argument
from stages.models.generic.loading import signatures, source
from stages.models.generic.loading.errors import explained
from tests.support.mock_hub import mock_hub
from tests.support.pipelines import tiny_pipelines as tiny
from tests.support.pipelines.pipeline_parity import (
    QUICK,
    VIDEOS,
    distance,
    noise_image,
    pixels,
    post,
    recorded_frames,
    refusal,
    served,
    stock_pixels,
)
from tests.support.servers.in_process import serve_in_process

pytestmark = pytest.mark.slow


def save_modular(kind, parts, folder):
    pipeline = kind()
    pipeline.update_components(**parts)
    pipeline.save_pretrained(str(folder), overwrite_modular_index=True)
    return pipeline


def test_a_flag_that_the_pipeline_sets_in_an_encoders_config_reaches_its_stage(tmp_path, monkeypatch):
    """Ideogram 4.6 asks in that way for the last layer's output before the norm. Only its edits need OpenCV."""
    for name in ("Ideogram46Pipeline", "Ideogram46AutoBlocks"):  # their modules import OpenCV if that is installed
        getattr(diffusers, name)
    monkeypatch.setitem(sys.modules, "cv2", None)
    with served("Ideogram46ModularPipeline", tmp_path) as api:
        assert "text_encoder" in api.links
        assert distance(pixels(post(api)), stock_pixels(api.stock, **QUICK)) == 0
        assert "run: pip install opencv-python-headless" in refusal(post(api, image=noise_image(32, 32)))


def test_a_hook_on_an_encoder_keeps_a_pipeline_whole_unless_encode_prompt_adds_it():
    assert "register_forward_hook" in source.shared_state(diffusers.QwenImage21AutoBlocks, ["text_encoder"])
    assert source.shared_state(diffusers.QwenImage21Pipeline, ["text_encoder"]) is None


def test_a_default_cfg_schedule_is_stretched_to_the_steps_or_replaced_by_a_scale(tmp_path):
    fields = QUICK | {"num_inference_steps": 20, "max_sequence_length": 16}
    with served("Ideogram4Pipeline", tmp_path) as api:
        stretched = stock_pixels(api.stock, **fields, guidance_schedule=[7] * 18 + [3] * 2)
        assert distance(pixels(post(api, **fields)), stretched) == 0
        constant = stock_pixels(api.stock, **fields, guidance_scale=2, guidance_schedule=None)
        assert distance(pixels(post(api, **fields, guidance_scale=2)), constant) == 0


def test_a_pipeline_with_its_own_noise_levels_and_no_scheduler_is_served_and_takes_no_steps(tmp_path):
    stock = save_modular(diffusers.EchoModularPipeline, tiny.without(tiny.ltx_2(), "scheduler"), tmp_path)
    fields = {"prompt": "a cat", "seed": 1, "size": "32x32", "num_frames": 9, "max_sequence_length": 32}
    with serve_in_process(model=str(tmp_path)) as api, recorded_frames() as recorded:
        ours = recorded[api.post(VIDEOS, json=fields | {"num_inference_steps": 8}).raise_for_status().content]
        assert "has its own schedule" in refusal(api.post(VIDEOS, json=fields | {"num_inference_steps": 50}))
    assert distance(ours, stock_pixels(stock, **fields)) <= 1


def test_a_modular_pipeline_takes_the_usual_arguments_that_it_lists_without_a_type(tmp_path):
    fields = QUICK | {"negative_prompt": "blur", "prompt_2": "a dog", "original_size": [64, 48]}
    with served("StableDiffusionXLModularPipeline", tmp_path) as api:
        expected = stock_pixels(api.stock, **fields | {"original_size": (64, 48)})
        assert distance(pixels(post(api, **fields)), expected) == 0 < distance(pixels(post(api)), expected)


def test_the_modular_index_is_read_if_the_classic_one_names_a_class_that_diffusers_lacks(tmp_path):
    tiny.save_pipeline("FluxModularPipeline", tmp_path)
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "AcmePipeline"}))
    assert open_model(str(tmp_path)).tasks["images"].info.signatures["text"].class_name == "FluxModularPipeline"


def test_a_denoiser_that_needs_torchvision_only_to_run_stops_the_start(tmp_path, monkeypatch):
    tiny.save_pipeline("AnimaModularPipeline", tmp_path)
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(BadSetup, match=r"CosmosTransformer3DModel needs a package .* pip install torchvision$"):
        open_model(str(tmp_path))


def test_a_library_that_is_too_old_for_a_modular_pipeline_stops_the_start(tmp_path, monkeypatch):
    tiny.save_pipeline("Ideogram46ModularPipeline", tmp_path)
    monkeypatch.setattr("diffusers.modular_pipelines.ideogram4_6.encoders.is_transformers_version", lambda *_: True)
    with pytest.raises(BadSetup, match=r"needs `transformers>=5\.18"):
        open_model(str(tmp_path))


def test_an_undefined_name_is_reported_as_the_package_that_has_it():
    with pytest.raises(BadSetup, match=r"pip install torchvision$"), explained("OmniGenPipeline"):
        raise NameError("name 'transforms' is not defined")


@pytest.mark.parametrize(("name", "expected"), [("image", "a"), ("images", ["a"]), ("reference_images", [["a"]])])
def test_an_image_is_nested_as_its_parameter_needs(name, expected):
    assert image_argument(name, ["a"]) == {name: expected}
    assert image_argument(name, []) == {}


@pytest.mark.parametrize(
    ("kind", "name", "usual", "huge"),
    [
        ("HeliosPipeline", "history_sizes", [32, 2, 1], [16384] * 3),
        ("HeliosPipeline", "history_sizes", [32, 2, 1], [32] * 256),
        ("HeliosPyramidPipeline", "pyramid_num_inference_steps_list", [20] * 3, [20] * 256),
        ("LTX2Pipeline", "prompt_max_new_tokens", 1024, 16384),
    ],
)
def test_an_argument_that_multiplies_the_work_is_bounded(kind, name, usual, huge):
    argument = signatures.plain_arguments(signatures.parameters_of(object.__new__(getattr(diffusers, kind))))[name]
    assert argument.checked(name, usual) == usual
    with pytest.raises(BadRequest, match=name):
        argument.checked(name, huge)


@pytest.mark.parametrize("part", ["text_encoder", "transformer"])
def test_a_file_with_comfyuis_scales_is_refused_in_a_folder_and_on_the_hub_too(part, tmp_path):
    folder = tiny.save_pipeline("ChromaPipeline", tmp_path / "model")
    (file,) = folder.glob(f"{part}/*.safetensors")
    weights = {key: values.clone() for key, values in load_file(file).items()}
    save_file(weights | {f"{max(weights).rpartition('.')[0]}.weight_scale": torch.ones(())}, file)
    with mock_hub(tmp_path) as hub:
        hub.publish("acme/scaled", folder)
        for model in (str(folder), "acme/scaled"):
            with pytest.raises(BadSetup, match=f"{part} is quantised in a format that"), serve_in_process(model=model):
                pass


@pytest.mark.long
def test_a_modular_pipeline_whose_safety_checker_is_in_another_library_stops_the_start(tmp_path):
    sizes = {"num_refiner_layers": 1, "text_embed_dim": tiny.WIDTH, "rope_axes_dim": (4, 6, 6)}
    denoiser = diffusers.PAN2Transformer3DModel(in_channels=9, out_channels=4, **tiny.HEADS, **sizes)
    save_modular(diffusers.PAN2ModularPipeline, tiny.flow_matching(denoiser, tiny.wan_vae()), tmp_path)
    with pytest.raises(BadSetup, match="needs a safety checker from another library"):
        open_model(str(tmp_path))


@pytest.mark.long
def test_a_size_that_the_pipeline_would_round_down_is_cropped_from_the_next_one(tmp_path):
    pytest.importorskip("torchvision")
    with served("QwenImage21Pipeline", tmp_path, sample_sigmas=[1.0, 0.7, 0.2]) as api:
        expected = stock_pixels(api.stock, **QUICK | {"size": "64x64"})
        assert distance(pixels(post(api, size="48x48")), expected[8:56, 8:56]) == 0
        assert "has its own schedule" in refusal(post(api, num_inference_steps=40))


@pytest.mark.long
def test_a_prompt_that_the_pipeline_would_cut_by_itself_is_refused(tmp_path):
    pytest.importorskip("torchvision")
    (words := tiny.longcat()["tokenizer"]).add_tokens(["bb"])
    words.backend_tokenizer.decoder = decoders.ByteLevel()
    with served("LongCatImagePipeline", tmp_path, tokenizer=words) as api:
        for prompt in ("a" * 512, "b" * 1024, f'"{"b" * 510}"'):  # within quotes, each letter is a token
            assert post(api, prompt=prompt, enable_prompt_rewrite=False).status_code == 200
        for prompt in ("a" * 513, "a" * 511 + "é", f'"{"b" * 600}"'):
            assert "may have at most 512" in refusal(post(api, prompt=prompt, enable_prompt_rewrite=False))


@pytest.mark.long
def test_a_rewritten_prompt_that_the_pipeline_rejects_is_a_400_and_is_not_logged(tmp_path, caplog):
    pytest.importorskip("torchvision")
    rewriter = tiny.qwen_with_processor()
    parts = {"prompt_upsampler": rewriter["text_encoder"], "prompt_upsampler_processor": rewriter["processor"]}
    with served("PImageOSSModularPipeline", tmp_path, **parts) as api:
        assert "Raise `max_new_tokens`" in refusal(post(api, max_new_tokens=2, num_inference_steps=None))
    assert "usable prompt" not in caplog.text


@pytest.mark.long
def test_the_model_that_rewrites_prompts_can_be_left_out_and_an_edit_takes_several_images(tmp_path):
    pytest.importorskip("torchvision")
    images = [noise_image(64, 64, seed) for seed in (0, 1)]
    with served("Flux3ModularPipeline", tmp_path, {"components": {"prompt_upsampler": "none"}}) as api:
        api.stock._blocks.sub_blocks.pop("prompt_upsampler")
        assert distance(pixels(post(api, image=images)), stock_pixels(api.stock, **QUICK, image=images)) == 0
