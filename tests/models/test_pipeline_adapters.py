"""LoRAs and ControlNets on a diffusers pipeline. A LoRA's reference is the stock pipeline with it merged in."""

import json

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from stages.errors import BadSetup
from tests.support.api_client import GENERATIONS, batched_steps, encode_image, wait_until
from tests.support.pipelines import pipeline_files as files
from tests.support.pipelines import tiny_pipelines as tiny
from tests.support.pipelines.pipeline_parity import (
    MASK,
    QUICK,
    VIDEOS,
    distance,
    load_stock,
    noise_image,
    pixels,
    post,
    recorded_frames,
    refusal,
    served_pixels,
    stock_pixels,
)
from tests.support.servers.in_process import serve_in_process
from tests.support.servers.live import admin, change, live_server

pytestmark = pytest.mark.slow
SOURCE, EDGES, DEPTH = (noise_image(32, 32, seed) for seed in range(3))
CLIP_LAYERS = "q_proj|out_proj|fc1"
STYLE = {"unet": r"to_[qv]|to_out\.0|ff\.net\.2|proj_in|conv1|downsamplers", "text_encoder": CLIP_LAYERS}
DETAIL = {"unet": "to_[kv]", "text_encoder_2": CLIP_LAYERS}


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    root = tmp_path_factory.mktemp("sdxl")
    stock = load_stock(folder := tiny.save_pipeline("StableDiffusionXLPipeline", root / "model"))
    loras = {"style": files.random_lora(stock, STYLE, 1), "detail": files.random_lora(stock, DETAIL, 2, rank=3)}
    paths = {
        "style": files.save_kohya(loras["style"], root / "style.safetensors"),
        "detail": files.save_peft(loras["detail"], root / "detail.safetensors"),
    }
    nets = {name: files.save_controlnet(stock, root / name, seed) for seed, name in enumerate(("edges", "depth"))}
    with serve_in_process(model=str(folder), loras=paths, controlnets={name: str(root / name) for name in nets}) as api:
        api.folder, api.stock, api.loras, api.paths, api.nets = folder, stock, loras, paths, nets
        yield api


def merged(api, **scales):
    stock = load_stock(api.folder)
    for name, scale in scales.items():
        files.merge(stock, api.loras[name], scale)
    return stock


def with_controlnet(kind, stock, controlnet):
    pipeline = kind(**stock.components, controlnet=controlnet)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def test_a_lora_that_is_added_while_the_pipeline_runs_reaches_all_its_stages(sdxl):
    allowed = {"allowed_model_dirs": [str(sdxl.folder.parent)], "server_name": "live"}
    with live_server(1, model=str(sdxl.folder), loras={"detail": sdxl.paths["detail"]}, **allowed) as server:
        [api] = server.ingresses
        change(api, "POST", "loras", name="style", source="style.safetensors")
        change(api, "POST", "replicas", stage="text_encoder", num_replicas=2)
        expected = stock_pixels(merged(sdxl, style=0.8, detail=1), **QUICK)
        for _ in range(2):
            assert distance(pixels(post(api, loras=[{"name": "style", "scale": 0.8}, "detail"])), expected) <= 1
        save_file({"unet.nowhere.lora_A.weight": torch.ones(2, 2)}, sdxl.folder.parent / "other.safetensors")
        assert "no such layer" in admin(api, "POST", "loras", name="other", source="other.safetensors").text


def test_two_loras_beside_a_request_with_one_and_a_request_with_none(sdxl):
    both = [{"name": "style", "scale": 0.8}, {"name": "detail", "scale": -0.5}]
    results = served_pixels(sdxl, [QUICK | {"loras": both}, QUICK, QUICK | {"lora": "detail"}])
    expected = [
        stock_pixels(merged(sdxl, **scales), **QUICK) for scales in ({"style": 0.8, "detail": -0.5}, {}, {"detail": 1})
    ]
    assert [distance(*pair) <= 1 for pair in zip(results, expected, strict=True)] == [True] * 3
    assert distance(results[1], expected[1]) == 0
    assert min(distance(results[0], results[1]), distance(results[2], results[1])) > 10


@pytest.mark.long
def test_loras_have_the_effect_that_they_have_in_diffusers(sdxl, tmp_path):
    """All alphas are equal here. Otherwise diffusers gives the commonest to every attention layer of a kohya file."""
    pytest.importorskip("peft")
    stock, style = load_stock(sdxl.folder), {key: (down, up, 3.0) for key, (down, up, _) in sdxl.loras["style"].items()}
    paths = sdxl.paths | {"style": files.save_kohya(style, tmp_path / "style.safetensors")}
    for name, path in paths.items():
        stock.load_lora_weights(path, adapter_name=name)
    stock.set_adapters(["style", "detail"], [0.8, 0.5])
    with serve_in_process(model=str(sdxl.folder), loras=paths) as api:
        reply = post(api, lora=[{"name": "style", "scale": 0.8}, {"name": "detail", "scale": 0.5}])
    assert distance(pixels(reply), stock_pixels(stock, **QUICK)) <= 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"unet.mid_block.attentions.0.proj_in.dora_scale": torch.ones(8)}, "is part of a DoRA"),
        ({"unet.nowhere.lora_A.weight": torch.ones(2, 8)}, "unet has no such layer"),
        ({"unet.conv_out.lora_A.weight": torch.ones(2, 8)}, r"has the shape \[2, 8\]"),
        ({"unet.time_embedding.linear_1.lora_A.weight": torch.ones(2, 8)}, "needs both lora_A and lora_B"),
        ({"unet.time_embedding.linear_1.lora_A.weight": torch.full((2, 8), torch.nan)}, "NaN"),
    ],
)
def test_a_lora_that_cannot_be_applied_whole_stops_the_start(sdxl, tmp_path, change, words):
    save_file(load_file(sdxl.paths["detail"]) | change, file := tmp_path / "lora.safetensors")
    with (
        pytest.raises(BadSetup, match=f"^loras.odd: .*{words}"),
        serve_in_process(model=str(sdxl.folder), loras={"odd": file}),
    ):
        pass


def test_flux_takes_pefts_own_file_and_says_what_diffusers_leaves_out_of_kohyas(tmp_path, caplog):
    stock = load_stock(folder := tiny.save_pipeline("FluxPipeline", tmp_path / "model"))
    lora = files.random_lora(stock, {"transformer": r"^transformer_blocks.0.attn.to_out.0"}, 0)
    [(down, up, _)], layer = lora.values(), "base_model.model.transformer_blocks.0.attn.to_out.0"
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up / 2}, tmp_path / "peft.safetensors")
    kohya = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(1.0)}
    layers = "lora_unet_double_blocks_0_img_attn_proj", "lora_te1_text_model_embeddings_position_embedding"
    save_file({f"{a}.{b}": kohya[b].clone() for a in layers for b in kohya}, tmp_path / "kohya.safetensors")
    files.merge(stock, lora, 8)
    paths = {name: tmp_path / f"{name}.safetensors" for name in ("peft", "kohya")}
    with serve_in_process(model=str(folder), loras=paths) as api:
        for name in paths:
            assert distance(pixels(post(api, lora={"name": name, "scale": 8})), stock_pixels(stock, **QUICK)) <= 1
        assert distance(pixels(post(api)), stock_pixels(stock, **QUICK)) > 1
    assert "diffusers leaves out 2 tensors of the LoRA" in caplog.text


def test_a_flux_lora_changes_both_text_encoders_in_each_trainers_naming(tmp_path):
    stock = load_stock(folder := tiny.save_pipeline("FluxPipeline", tmp_path / "model"))
    patterns = {"transformer": r"^transformer_blocks.0.attn.to_out.0", "text_encoder": CLIP_LAYERS}
    lora, t5 = files.random_lora(stock, patterns, 0), files.random_lora(stock, {"text_encoder_2": r"\.(q|v|wo)$"}, 1)
    namings = {  # the denoiser's layer, the prefixes of the CLIP and the T5, and what joins the parts of a name
        "kohya": ("lora_unet_double_blocks_0_img_attn_proj", "lora_te1_text_model_", "lora_te3_", "_"),
        "onetrainer": ("lora_transformer_transformer_blocks_0_attn_to_out_0", "lora_te1_text_model_", "lora_te2_", "_"),
        "comfyui": (
            "diffusion_model.double_blocks.0.img_attn.proj",
            "text_encoders.clip_l.transformer.text_model.",
            "text_encoders.t5xxl.transformer.",
            ".",
        ),
        "mixed": ("lora_unet_double_blocks_0_img_attn_proj", "text_encoder.", "text_encoder_2.", "."),
    }
    for naming, (denoiser_layer, clip_prefix, t5_prefix, joiner) in namings.items():
        tensors = {}
        for (owner, name), (down, up, alpha) in (lora | t5).items():
            name = name.removeprefix("text_model.").replace(".", joiner)
            key = {"text_encoder": clip_prefix + name, "text_encoder_2": t5_prefix + name}.get(owner, denoiser_layer)
            tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
            tensors[f"{key}.alpha"] = torch.tensor(alpha)
        save_file(tensors, tmp_path / f"{naming}.safetensors")
    plain = stock_pixels(stock, **QUICK)
    files.merge(stock, lora, 3)
    without_t5 = stock_pixels(stock, **QUICK)
    files.merge(stock, t5, 3)
    whole = stock_pixels(stock, **QUICK)
    assert distance(whole, without_t5) > 2
    with serve_in_process(model=str(folder), loras={each: tmp_path / f"{each}.safetensors" for each in namings}) as api:
        errors = {each: distance(pixels(post(api, lora={"name": each, "scale": 3})), whole) for each in namings}
        assert max(errors.values()) <= 1, errors
        assert distance(pixels(post(api)), plain) <= 1


def test_a_video_job_takes_a_lora_with_a_file_for_each_expert(tmp_path):
    stock = load_stock(folder := tiny.save_pipeline("WanPipeline", tmp_path / "model"))
    high, low = (files.random_lora(stock, {"transformer": "to_q|ffn"}, seed) for seed in range(2))
    paths = {"fast": files.save_peft(high, tmp_path / "a.safetensors")}
    paths["fast@transformer_2"] = files.save_peft(low, tmp_path / "b.safetensors")
    bias, layer = torch.linspace(-1, 1, 24), "blocks.0.attn1.to_q"
    save_file(load_file(paths["fast"]) | {f"transformer.{layer}.lora_B.bias": bias}, paths["fast"] + ".new")
    paths["fast"] += ".new"
    files.merge(stock, high, 2)
    stock.transformer.get_submodule(layer).bias.data += 2 * bias
    files.merge(stock, low, 2, {"transformer": "transformer_2"})
    fields, lora = QUICK | {"num_frames": 5}, {"lora": {"name": "fast", "scale": 2}}
    with serve_in_process(model=str(folder), loras=paths) as api, recorded_frames() as recorded:
        job = api.post("/v1/videos", json=fields | lora).json()["id"]
        wait_until(lambda: api.get(f"/v1/videos/{job}").json()["status"] in ("completed", "failed"))
        ours, plain = (
            recorded[api.get(f"/v1/videos/{job}/content").content],
            recorded[api.post(VIDEOS, json=fields).content],
        )
        assert refusal(api.post("/v1/videos", json=fields | {"lora": "slow"})).startswith(
            "lora: 'slow' is not registered"
        )
    assert distance(ours, stock_pixels(stock, **fields)) <= 1 < distance(ours, plain)


def test_a_controlnet_two_controlnets_and_none_in_flight_together(sdxl):
    kind, nets = diffusers.StableDiffusionXLControlNetPipeline, sdxl.nets
    one = {"controlnet_conditioning_scale": 0.6, "control_guidance_end": 0.7}
    two = {"controlnet_conditioning_scale": [0.5, 1.5]}
    requests = [
        QUICK | one | {"controlnet": "depth", "control_image": DEPTH},
        QUICK | two | {"controlnet": ["edges", "depth"], "control_image": [EDGES, DEPTH]},
        QUICK,
    ]
    expected = [
        stock_pixels(with_controlnet(kind, sdxl.stock, nets["depth"]), **QUICK, **one, image=DEPTH),
        stock_pixels(with_controlnet(kind, sdxl.stock, [*nets.values()]), **QUICK, **two, image=[EDGES, DEPTH]),
        stock_pixels(sdxl.stock, **QUICK),
    ]
    assert [*map(distance, served_pixels(sdxl, requests), expected)] == [0, 0, 0]
    assert distance(expected[0], expected[2]) > 10


def test_a_controlnet_guides_an_inpainting_with_a_lora(sdxl):
    fields = {"image": SOURCE, "mask_image": MASK, "control_image": EDGES, "strength": 0.7}
    kind = diffusers.StableDiffusionXLControlNetInpaintPipeline
    stock = with_controlnet(kind, merged(sdxl, style=1), sdxl.nets["edges"])
    ours = pixels(post(sdxl, **fields, controlnet="edges", lora="style"))
    assert distance(ours, stock_pixels(stock, **QUICK, **fields)) <= 1


def test_a_form_names_no_controlnet_if_there_is_one_and_gets_the_control_images_size(tmp_path):
    stock = load_stock(folder := tiny.save_pipeline("FluxPipeline", tmp_path / "model"))
    stock = with_controlnet(diffusers.FluxControlNetPipeline, stock, files.save_controlnet(stock, tmp_path / "net", 0))
    control, fields = noise_image(64, 32), {"prompt": "a cat", "seed": 1, "num_inference_steps": 2}
    with serve_in_process(model=str(folder), controlnets=json.dumps({"edges": str(tmp_path / "net")})) as api:
        ours = pixels(api.post(GENERATIONS, data=fields, files={"control_image": encode_image(control)}))
    assert distance(ours, stock_pixels(stock, **fields, size="64x32", control_image=control)) == 0


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"lora": ["style", "oil"]}, "lora: 'oil' is not registered; this server has style, detail"),
        ({"lora": ["style"] * 17}, "lora: Tuple should have at most 16 items"),
        ({"control_image": EDGES}, "controlnet: is needed with control_image; this server has edges, depth"),
        ({"controlnet": "pose", "control_image": EDGES}, "controlnet: 'pose' is not registered"),
        ({"controlnet": "edges"}, "control_image: must have one image for each of 1"),
        ({"controlnet": "edges", "control_image": "AAAA"}, "control_image: is not a picture"),
        ({"controlnet": ["edges"] * 5, "control_image": [EDGES] * 5}, "controlnet: may name at most 4"),
        ({"controlnet_conditioning_scale": 0.5}, "controlnet_conditioning_scale: cannot be given"),
        (
            {"controlnet": "edges", "control_image": EDGES, "controlnet_conditioning_scale": [1, 2]},
            "controlnet_conditioning_scale: must have one value for each of 1",
        ),
    ],
)
def test_bad_input_is_refused_before_any_stage_runs(sdxl, fields, words):
    before = batched_steps(sdxl, "dit")
    assert refusal(post(sdxl, **fields)).startswith(words)
    assert batched_steps(sdxl, "dit") == before


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("StableDiffusionPipeline", "is for another model: its cross_attention_dim is 32"),
        ("FluxPipeline", "is a ControlNetModel"),
    ],
)
def test_a_controlnet_for_another_model_stops_the_start(sdxl, tmp_path, model, words):
    settings = {
        "model": str(tiny.save_pipeline(model, tmp_path)),
        "controlnets": {"a": str(sdxl.folder.parent / "edges")},
    }
    with pytest.raises(BadSetup, match=f"^controlnets.a: {words}"), serve_in_process(**settings):
        pass
