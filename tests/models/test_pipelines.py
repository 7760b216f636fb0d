"""The generic family, which serves any diffusers pipeline. `test_pipeline_sweep.py` covers many more classes."""

import contextlib
import json
import logging
import pickle
import shutil
import subprocess
import sys
import threading

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from stagegraph.__main__ import main
from stages.errors import BadSetup, StageLost
from stages.execution.runtime import Runtime
from stages.families import open_model
from stages.models import glm_image
from stages.models.generic.messages import Ending
from stages.models.generic.running import turns
from stages.models.generic.running.dit import PipelineStage
from tests.support.api_client import (
    EDITS,
    GENERATIONS,
    batched_steps,
    data_url,
    encode_image,
    in_flight,
    sse_events,
    wait_until,
)
from tests.support.mock_hub import mock_hub
from tests.support.paths import ROOT
from tests.support.pipelines import tiny_pipelines as tiny
from tests.support.pipelines.pipeline_parity import (
    MASK,
    QUICK,
    VIDEOS,
    cancelled_request,
    distance,
    load_stock,
    noise_image,
    pixels,
    post,
    recorded_frames,
    refusal,
    served,
    sound_of,
    stock_output,
    stock_pixels,
)
from tests.support.servers.in_process import serve_in_process

pytestmark = pytest.mark.slow
SOURCE, STAGES = noise_image(32, 32), ("text_encoder", "dit", "vae")


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    with served("StableDiffusionPipeline", tmp_path_factory.mktemp("sd")) as api:
        yield api


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    with served("FluxPipeline", tmp_path_factory.mktemp("flux"), {"defaults": {"num_inference_steps": 1}}) as api:
        yield api


@pytest.fixture(scope="module")
def ltx(tmp_path_factory):
    with served("LTX2Pipeline", tmp_path_factory.mktemp("ltx"), {"defaults": {"max_sequence_length": 32}}) as api:
        yield api


def test_defaults_are_the_pipelines_own_and_each_image_has_its_seed(sd):
    reply = sd.post(GENERATIONS, json={"prompt": "a cat", "seed": 4, "n": 2})
    assert distance(pixels(reply, 1), stock_pixels(sd.stock, prompt="a cat", seed=5)) == 0
    assert [item["nsfw_content_detected"] for item in reply.json()["data"]] == [False, False]
    assert list(reply.json()["metrics"]["stage_durations"])[:3] == list(STAGES)


def test_plain_arguments_and_a_scheduler_reach_only_their_own_request(sd):
    extra = {"guidance_rescale": 0.7, "clip_skip": 1, "eta": 1, "negative_prompt": "[123]"}
    stock = load_stock(sd.folder)
    vars(stock.text_encoder)["text_model"] = getattr(stock.text_encoder, "text_model", stock.text_encoder)  # clip_skip
    stock.scheduler = diffusers.DDIMScheduler.from_config(stock.scheduler.config)
    assert (
        distance(pixels(post(sd, scheduler="DDIMScheduler", extra_params=extra)), stock_pixels(stock, **QUICK, **extra))
        == 0
    )
    assert distance(pixels(post(sd)), stock_pixels(sd.stock, **QUICK)) == 0


def test_a_size_off_the_grid_is_cut_from_the_centre(sd):
    expected = stock_pixels(sd.stock, **QUICK | {"size": "40x32"})[1:31, 3:37]
    assert distance(pixels(post(sd, size="34x30")), expected) == 0


def test_both_kinds_of_mask_in_a_form_match_the_inpainting_pipeline(sd):
    stock = diffusers.AutoPipelineForInpainting.from_pipe(sd.stock)
    expected = stock_pixels(stock, **QUICK, image=SOURCE, mask_image=MASK, strength=0.7)
    transparent = SOURCE.copy()
    transparent.putalpha(MASK.point(lambda value: 255 - value))
    for name, mask in (("mask", transparent), ("mask_image", MASK)):
        files = {"image": encode_image(SOURCE), name: encode_image(mask)}
        assert distance(pixels(sd.post(EDITS, data=QUICK | {"strength": "0.7"}, files=files)), expected) == 0


def test_an_edit_off_the_grid_stays_aligned_with_its_source(sd):
    source = noise_image(34, 30)
    padded = Image.fromarray(np.pad(np.asarray(source), ((1, 1), (3, 3), (0, 0)), "edge"))
    stock = diffusers.AutoPipelineForImage2Image.from_pipe(sd.stock)
    expected = stock_pixels(stock, **QUICK | {"size": None}, image=padded)[1:31, 3:37]
    assert distance(pixels(post(sd, image=source, size=None)), expected) == 0


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"extra_params": {"guidance_rescal": 1}}, "extra_params.guidance_rescal: is not an argument of Stable"),
        ({"extra_params": {"eta": "high"}}, "extra_params.eta: must be a number, got 'high'"),
        ({"extra_params": {"clip_skip": 1.5}}, "extra_params.clip_skip: must be an integer"),
        ({"extra_params": {"sigmas": [1, True]}}, "extra_params.sigmas: must be a list in which each item is a number"),
        ({"extra_params": {"num_images_per_prompt": 2}}, "extra_params.num_images_per_prompt: cannot be given"),
        ({"clip_skip": 50}, "clip_skip: must be from 0 to 1"),
        ({"scheduler": "os.system"}, "scheduler: must be one of DDIMScheduler"),
        ({"flow_shift": 3}, "flow_shift: would change the result"),
        ({"strength": 0.5}, "strength: would change the result"),
        ({"lora": "style"}, "lora: 'style' is not registered; this server has none"),
        ({"control_image": "x"}, "control_image: this server has no ControlNet"),
        ({"ip_adapter_image": "x"}, "ip_adapter_image: cannot be given"),
        ({"mask": MASK}, "mask: needs an image"),
        ({"image": SOURCE, "strength": 2}, "strength: must be from 0 to 1"),
        ({"image": SOURCE, "strength": 0.1}, "strength: 0.1 of 3 steps is less than one step"),
        ({"image": [SOURCE, SOURCE]}, "image: this model takes at most 1"),
        ({"image": SOURCE, "mask": MASK}, "mask: has no alpha channel"),
        ({"image": SOURCE, "mask_image": MASK.resize((16, 32))}, "mask_image: must have the image's size, 32x32"),
        ({"image": SOURCE, "mask_image": "AAAA"}, "mask_image: is not a picture"),
    ],
)
def test_bad_input_is_refused_before_any_stage_runs(sd, fields, words):
    before = [batched_steps(sd, stage) for stage in STAGES]
    assert refusal(post(sd, **fields)).startswith(words)
    assert [batched_steps(sd, stage) for stage in STAGES] == before


def test_the_pipelines_own_check_of_its_arguments_is_a_400(sd):
    assert "Only one of `timesteps` or `sigmas`" in refusal(post(sd, timesteps=[900, 1], sigmas=[2, 0]))
    assert sd.post(VIDEOS, json={"prompt": "a cat"}).status_code in (400, 404)


def test_a_prompt_is_never_cut_silently_or_logged(sd, flux, monkeypatch):
    logged = []
    for handler in logging.getLogger("diffusers").handlers:
        monkeypatch.setattr(handler, "emit", lambda record: logged.append(record.getMessage()))
    assert refusal(post(sd, negative_prompt="ugly " * 250)).startswith("negative_prompt: fills 17 chunks")
    past_clip = QUICK | {"prompt": "cat " * 30}
    assert distance(pixels(post(flux, **past_clip)), stock_pixels(flux.stock, **past_clip)) == 0
    assert "may have at most 512" in refusal(post(flux, prompt="x" * 512))
    reply = post(flux, **past_clip, max_sequence_length=16)
    assert reply.json()["notice"] == "The prompt of 121 tokens was cut to 16 (max_sequence_length)."
    assert distance(pixels(reply), stock_pixels(flux.stock, **past_clip, max_sequence_length=16)) == 0
    assert [line for line in logged if "truncated" in line] == []


def test_a_negative_prompt_that_has_no_effect_is_reported(flux):
    assert post(flux, negative_prompt="blur").headers["x-ignored-fields"] == "negative_prompt"
    fields = {"negative_prompt": "blur", "true_cfg_scale": 3, "guidance_scale": 2}
    assert "x-ignored-fields" not in (reply := post(flux, **fields)).headers
    assert distance(pixels(reply), stock_pixels(flux.stock, **QUICK, **fields)) == 0


def test_a_stream_reports_the_denoisers_steps(sd, monkeypatch):
    monkeypatch.setattr("stages.core.step_loop.PROGRESS_PERIOD_S", 0)
    events = sse_events(post(sd, stream=True, progress=True).text)
    assert {(each["step"], each["steps"]) for each in events if each.get("stage") == "dit"} == {
        (i, 3) for i in range(4)
    }
    assert events[-1]["type"] == "image_generation.completed"


def test_a_cancelled_request_frees_its_thread(flux):
    def threads():
        return sum(each.name == "pipeline" for each in threading.enumerate()) - len(turns._idle_threads)

    before = batched_steps(flux, "dit")
    with cancelled_request(flux, QUICK, video=False):
        wait_until(lambda: batched_steps(flux, "dit") > before + 3)
        assert threads()
    wait_until(lambda: not in_flight(flux) and not threads())
    assert batched_steps(flux, "dit") < before + 200


def test_a_prompt_is_encoded_during_the_last_step_of_the_request_that_is_two_ahead(flux, monkeypatch):
    released, seen = [], []
    start, release = PipelineStage.start, PipelineStage.release
    monkeypatch.setattr(PipelineStage, "start", lambda *args: (seen.append(len(released)), start(*args)))
    monkeypatch.setattr(PipelineStage, "release", lambda *args: (released.append(True), release(*args)))
    post(flux, n=8, num_inference_steps=10).raise_for_status()
    assert len(seen) == 8
    assert seen[-1] <= 5


@pytest.mark.parametrize(("stage", "outputs"), [("text_encoder", 0), ("dit", 1), ("dit", 2), ("vae", 0)])
def test_a_stage_that_is_lost_in_mid_request_gives_the_same_image(flux, stage, outputs, monkeypatch):
    handle, tries = flux.links[stage], []
    submit = handle.submit

    async def losing(message, *call):
        tries.append(message)
        seen = 0
        async with contextlib.aclosing(submit(message, *call)) as items:
            async for item in items:
                seen += type(item).__module__.startswith("stages.models.generic")
                if len(tries) == 1 and seen > outputs - (stage != "dit"):
                    raise StageLost(stage)
                yield item

    expected = post(flux, image=SOURCE).json()["data"]
    monkeypatch.setattr(handle, "submit", losing)
    assert post(flux, image=SOURCE).json()["data"] == expected
    assert len(tries) == 2 + (stage == "vae")  # an edit calls the VAE twice
    assert stage != "vae" or isinstance(tries[-1], Ending)


def test_a_video_has_the_pipelines_frames_and_sound(ltx):
    fields = QUICK | {"num_frames": 9, "image": SOURCE}
    stock = diffusers.LTX2ImageToVideoPipeline(**ltx.stock.components)
    expected = stock_output(stock, **fields, max_sequence_length=32, frame_rate=12.0)
    with recorded_frames() as recorded:
        reply = ltx.post(VIDEOS, json=fields | {"image": data_url(SOURCE), "num_frames": 8, "fps": 12})
    assert reply.status_code == 200, reply.text
    assert distance(recorded[reply.content], np.asarray(expected["frames"][0][:8], int)) == 0
    (ours, rate), theirs = sound_of(reply.content), expected["audio"][0].numpy()
    assert (len(ours), rate) == (2, 16000)
    assert np.corrcoef(ours[:, : theirs.shape[1]].ravel(), theirs.ravel())[0, 1] > 0.9  # AAC is lossy


def test_flow_shift_sets_the_schedulers_shift(ltx):
    stock, fields = load_stock(ltx.folder), QUICK | {"num_frames": 3}
    stock.scheduler = stock.scheduler.from_config(stock.scheduler.config, shift=4.0)
    with recorded_frames() as recorded:
        video = ltx.post(VIDEOS, json=fields | {"flow_shift": 4}).content
    assert distance(recorded[video], stock_pixels(stock, **fields, max_sequence_length=32)) == 0
    assert refusal(ltx.post(VIDEOS, json=fields | {"prompt": "x" * 40})).startswith("prompt: has 40 tokens")


def test_a_video_job_gives_the_bytes_of_the_request_and_refuses_a_video_to_edit(ltx):
    fields = QUICK | {"num_frames": 5, "negative_prompt": "7", "guidance_rescale": 0.5}
    video, job = ltx.post(VIDEOS, json=fields).content, ltx.post("/v1/videos", json=fields).json()["id"]
    wait_until(lambda: ltx.get(f"/v1/videos/{job}").json()["status"] in ("completed", "failed"))
    assert ltx.get(f"/v1/videos/{job}/content").content == video
    for name in ("video", "input_reference"):
        assert refusal(ltx.post(VIDEOS, data=QUICK, files={name: video})).startswith(f"{name}: editing a video is not")


def test_a_flagged_image_is_black_and_reported(tmp_path):
    with served("StableDiffusionPipeline", tmp_path, **tiny.safety_checker(-2)) as api:
        reply = post(api)
    assert pixels(reply).max() == 0
    assert reply.json()["data"][0]["nsfw_content_detected"] is True
    assert "safety checker" in reply.json()["notice"]


def test_a_pipeline_that_changes_its_model_runs_whole_and_survives_a_cancellation(tmp_path, capsys, caplog):
    reason = "runs whole in one stage, one request at a time, since it changes a model during a call"
    with caplog.at_level(logging.WARNING), served("StableDiffusionPAGPipeline", tmp_path) as api:
        assert list(api.links) == ["dit"]
        with cancelled_request(api, QUICK | {"pag_scale": 3}, video=False):
            wait_until(lambda: batched_steps(api, "dit") > 2)
        assert distance(pixels(post(api, pag_scale=0)), stock_pixels(api.stock, **QUICK, pag_scale=0)) == 0
    assert reason in caplog.text
    assert main(["check", str(tmp_path)]) == 0
    assert reason in capsys.readouterr().out


def test_a_vae_that_the_pipeline_casts_in_mid_call_is_cast_in_its_stage(tmp_path, monkeypatch):
    """In bfloat16, as on a GPU, SDXL encodes an input image in float32."""
    init = Runtime.__init__
    monkeypatch.setattr(
        Runtime, "__init__", lambda self, options: (init(self, options), setattr(self, "dtype", torch.bfloat16))[0]
    )
    with served("StableDiffusionXLPipeline", tmp_path) as api:
        ours = pixels(post(api, image=SOURCE, strength=0.7))
    stock = diffusers.StableDiffusionXLImg2ImgPipeline.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert distance(ours, stock_pixels(stock, **QUICK | {"size": None}, image=SOURCE, strength=0.7)) == 0


def test_family_diffusers_serves_qwen_image_with_the_stock_code(qwen):
    fields = QUICK | {"size": "64x64", "negative_prompt": "blur"}
    assert "qwen_image" in open_model(str(qwen.folder)).stages[1].target
    with serve_in_process(model=str(qwen.folder), family="diffusers") as api:
        assert "generic" in api.links["dit"].spec.target
        assert distance(pixels(post(api, **fields)), stock_pixels(load_stock(qwen.folder), **fields)) == 0


@pytest.mark.long
def test_family_diffusers_serves_glm_image_whose_pipeline_samples_tokens_in_another_stage():
    fields = QUICK | {"size": "256x256"}
    with serve_in_process(family="diffusers", speech_model="none") as api:
        assert distance(pixels(post(api, **fields)), stock_pixels(load_stock(glm_image.DEMO), **fields)) == 0


def test_vae_use_tiling_is_diffusers_tiling(flux):
    fields, stock = QUICK | {"size": "64x64"}, load_stock(flux.folder)
    whole = stock_pixels(stock, **fields)
    stock.vae.enable_tiling()
    with serve_in_process(model=str(flux.folder), vae_use_tiling=True) as api:
        ours = pixels(post(api, **fields))
    assert distance(ours, stock_pixels(stock, **fields)) == 0 < distance(ours, whole)


def test_from_the_hub_only_the_weights_in_use_are_downloaded(flux, tmp_path):
    spare = {"flux.safetensors": b"-", "vae/diffusion_pytorch_model.fp16.safetensors": b"-", "vae/model.bin": b"-"}
    with mock_hub(tmp_path) as hub:
        hub.publish("acme/flux", flux.folder, **spare)
        open_model("acme/flux")
        assert not [name for name in hub.downloads if name.endswith(".safetensors")]
        with serve_in_process(model="acme/flux") as api:
            assert post(api).json()["data"] == post(flux).json()["data"]
    assert spare.keys().isdisjoint(hub.downloads)


def test_the_ingress_needs_no_torch(flux):
    code = "import pickle, sys; sys.modules['torch'] = None; pickle.load(sys.stdin.buffer).tasks['images'].abilities()"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(open_model(str(flux.folder))), cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("model_index.json", {"vae": ["evil", "Vae"]}, "only diffusers' and transformers' own classes"),
        ("model_index.json", {"_class_name": ["evil", "Pipeline"]}, "may be custom code"),
        ("model_index.json", {"_class_name": "NextPipeline"}, "the installed diffusers does not have"),
        ("model_index.json", {"vae": ["transformers", "Trainer"]}, "not a class that a component can have"),
        ("model_index.json", {"_class_name": "StableAudioPipeline"}, "StableAudioPipeline makes only audio"),
        ("model_index.json", {"_class_name": "QwenImageLayeredPipeline"}, "makes several layers"),
        ("model_index.json", {"_class_name": "LLaDA2Pipeline"}, "makes text"),
        ("model_index.json", {"_class_name": "FluxControlPipeline"}, "needs a control image"),
        ("text_encoder/config.json", {"attn_implementation": "acme/kernel"}, "names a kernel"),
        ("text_encoder/config.json", {"configuration_files": ["config.1.0.0.json"]}, "or further files"),
        (
            "vae/diffusion_pytorch_model.safetensors.fp16.index.json",
            {"weight_map": {"a": "a.txt"}},
            "only .safetensors",
        ),
        ("vae/config.json", {"quantization_config": {"quant_method": "gguf"}}, "is saved quantised"),
        ("transformer/config.json", {"quantization_config": {"quant_method": "entropack"}}, "is saved quantised"),
        ("text_encoder/config.json", {"text_config": {"quantization_config": {"quant_method": "fp8"}}}, "quantised"),
        ("text_encoder/model.safetensors.index.json", {"weight_map": {"a": "a.bin"}}, "only .safetensors files"),
    ],
)
def test_a_checkpoint_that_names_code_or_a_pickle_is_refused(flux, tmp_path, monkeypatch, file, changes, words):
    folder = shutil.copytree(flux.folder, tmp_path / "model")
    (folder / "evil.py").write_text("raise SystemExit('the checkpoint ran code')")
    monkeypatch.syspath_prepend(folder)
    config = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(config | changes))
    with pytest.raises(BadSetup, match=words):
        open_model(str(folder))


def test_the_class_names_of_older_checkpoints_are_understood(sd, tmp_path):
    index = shutil.copytree(sd.folder, tmp_path / "model") / "model_index.json"
    index.write_text(
        json.dumps(json.loads(index.read_text()) | {"feature_extractor": ["transformers", "CLIPFeatureExtractor"]})
    )
    assert "images" in open_model(str(index.parent)).tasks


def test_weights_in_a_pickle_are_refused(flux, tmp_path):
    flux.stock.vae.save_pretrained(shutil.copytree(flux.folder, tmp_path / "model") / "vae", safe_serialization=False)
    (tmp_path / "model/vae/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(BadSetup, match=r"vae has no \.safetensors file"):
        open_model(str(tmp_path / "model"))


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("WanImageToVideoPipeline", "pipelines.wan.pipeline_wan_i2v"),
        ("Wan22ModularPipeline", "modular_pipelines.wan.encoders"),
    ],
)
def test_a_missing_optional_package_stops_the_start(name, module, tmp_path, monkeypatch):
    monkeypatch.delattr(f"diffusers.{module}.ftfy", raising=False)
    with pytest.raises(BadSetup, match="run: pip install ftfy"):
        open_model(str(tiny.save_pipeline(name, tmp_path)))
