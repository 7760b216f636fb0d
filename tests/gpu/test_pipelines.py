"""Diffusers pipelines with compiled blocks, our attention kernel and CUDA graphs, against the stock ones in float32."""

import copy
import functools

import diffusers
import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.execution.offload_manager import OffloadManager
from stages.execution.runtime import Runtime
from stages.models.generic.compiling.cuda_graphs import GraphedPasses
from tests.support.api_client import wait_until
from tests.support.pipelines import pipeline_files as files
from tests.support.pipelines import tiny_pipelines as tiny
from tests.support.pipelines.pipeline_parity import (
    QUICK,
    as_request,
    error,
    load_stock,
    noise_image,
    noise_in_float32,
    pixels,
    post,
    recorded_frames,
    stock_pixels,
)
from tests.support.pipelines.pipeline_rollouts import (
    FLOW_GRPO,
    VELOCITIES,
    perturb,
    roll_out,
    served_for_training,
    worst_error,
)
from tests.support.pipelines.traced_blocks import small_warm_up
from tests.support.servers.in_process import serve_in_process

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WIDE_HEADS = {"attention_head_dim": 32, "axes_dims_rope": (8, 12, 12)}


def wide_unet():
    config = dict(tiny.sdxl()["unet"].config) | {"block_out_channels": [64, 64]}
    return {"unet": diffusers.UNet2DConditionModel.from_config(config)}


CASES = {
    "flux": ("FluxPipeline", lambda: tiny.flux(num_layers=2, num_single_layers=2, **WIDE_HEADS), {}),
    "flux-offloaded": ("FluxPipeline", lambda: tiny.flux(num_layers=2), {"enable_layerwise_offload": True}),
    "sdxl": ("StableDiffusionXLPipeline", wide_unet, {}),
    "sdxl-offloaded": ("StableDiffusionXLPipeline", wide_unet, {"enable_cpu_offload": True}),
    "z-image": ("ZImagePipeline", dict, {}),
    "wan": ("WanPipeline", lambda: tiny.wan_2_2(attention_head_dim=32), {}),
    "ltx": ("LTXPipeline", dict, {}),
}
WITH_LORA = ("flux", "sdxl")


@pytest.fixture(autouse=True)
def own_device_lock(tmp_path, monkeypatch):
    """Offloaded servers that are tested in parallel would otherwise take turns on the GPU."""
    monkeypatch.setattr("stages.execution.offload.LOCKS", tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_new_sizes_and_loras_are_as_accurate_as_stock_bfloat16_and_compile_nothing(case, tmp_path, monkeypatch):
    """Each request is sent twice, since a graph is captured only once its shapes have been seen."""
    monkeypatch.setattr(torch, "randn", noise_in_float32(torch.randn))
    name, parts, settings = CASES[case]
    torch.manual_seed(0)
    folder = tiny.save_pipeline(name, tmp_path / "model", **parts())
    exact, video = load_stock(folder), "num_frames" in tiny.CASES[name].fields
    lora = files.random_lora(
        exact,
        {"unet": r"\.to_v$|conv1$", "text_encoder": "v_proj"} if "sdxl" in case else {"transformer": r"\.to_v$"},
        0,
    )
    loras = {"a": files.save_peft(lora, tmp_path / "a.safetensors")} if case in WITH_LORA else {}
    settings = settings | {"loras": loras, "num_gpus": 1}
    graphs, install = [], GraphedPasses.install
    monkeypatch.setattr(GraphedPasses, "install", lambda own, *args: (graphs.append(own.graphs), install(own, *args)))
    with small_warm_up(), serve_in_process(model=str(folder), **settings) as api, recorded_frames() as recorded:
        compiled = counters["stats"]["unique_graphs"]
        for size, adapted in (("32x64", False), ("64x64", bool(loras)), ("32x64", bool(loras)), ("64x64", False)):
            fields = tiny.CASES[name].fields | {"prompt": "a cat" * len(size), "seed": 1, "size": size}
            fields["num_inference_steps"] = 4
            route, body = as_request(fields | ({"lora": "a"} if adapted else {}), video=video)
            replies = [api.post(route, json=body).raise_for_status() for _ in range(2)]
            first, second = (recorded[each.content] if video else pixels(each) for each in replies)
            assert np.array_equal(first, second)

            stock = load_stock(folder)
            if adapted:
                files.merge(stock, lora, 1)
            expected = stock_pixels(stock, **fields)
            usual = error(stock_pixels(stock.to("cuda", torch.bfloat16), **fields), expected)
            assert error(first, expected) <= 1.5 * usual + 0.5
            assert not adapted or error(first, expected) < error(first, stock_pixels(exact, **fields))
        assert counters["stats"]["unique_graphs"] == compiled > 0
        if case != "sdxl-offloaded":  # whose graphs have left the GPU with its weights
            assert [bool(each._graphs) for each in dict.fromkeys(graphs)] == [True] * (1 if "offloaded" in case else 2)


def test_a_controlnet_is_replayed_with_each_requests_own_image_and_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "randn", noise_in_float32(torch.randn))
    folder = tiny.save_pipeline("StableDiffusionPipeline", tmp_path / "model", safety_checker=None)
    stock = load_stock(folder)
    files.save_controlnet(stock, tmp_path / "edges", 0)
    controlnet = diffusers.ControlNetModel.from_pretrained(tmp_path / "edges")
    stock = diffusers.StableDiffusionControlNetPipeline(**stock.components, controlnet=controlnet)
    requests = [(noise_image(32, 32, seed), scale) for seed, scale in ((0, 1.0), (1, 1.0), (1, 3.0))]
    expected = [stock_pixels(stock, **QUICK, image=image, controlnet_conditioning_scale=by) for image, by in requests]
    controlnets = {"edges": str(tmp_path / "edges")}
    with small_warm_up(), serve_in_process(model=str(folder), controlnets=controlnets, num_gpus=1) as api:
        for index, (image, scale) in enumerate(requests):
            ours = pixels(post(api, control_image=image, controlnet_conditioning_scale=scale))
            assert np.argmin([error(ours, each) for each in expected]) == index


def with_gguf_denoiser(folder):
    """Returns the server's settings, and the stock pipeline with the same rounded weights."""
    pytest.importorskip("gguf")
    stock = load_stock(folder)
    file = files.save_gguf(stock.transformer, folder.with_name("q8.gguf"))
    return {"model": str(folder), "components": {"transformer": file}}, stock


def saved_by_bitsandbytes(folder, bits):
    """As `with_gguf_denoiser`."""
    pytest.importorskip("bitsandbytes")
    names, stock = ["transformer", "text_encoder_2"], load_stock(folder)
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16, f"load_in_{bits}bit": True}
    config = diffusers.PipelineQuantizationConfig(f"bitsandbytes_{bits}bit", settings, names)
    packed = diffusers.DiffusionPipeline.from_pretrained(folder, quantization_config=config, torch_dtype=torch.bfloat16)
    packed.save_pretrained(saved := folder.with_name("packed"))
    stock.transformer.load_state_dict(packed.transformer.dequantize().state_dict())
    stock.text_encoder_2.load_state_dict(packed.text_encoder_2.dequantize(torch.bfloat16).state_dict())
    return {"model": str(saved)}, stock


QUANTISED = {
    "gguf": with_gguf_denoiser,
    "4 bits": functools.partial(saved_by_bitsandbytes, bits=4),
    "8 bits": functools.partial(saved_by_bitsandbytes, bits=8),
}


@pytest.mark.parametrize("offload", [None, "enable_cpu_offload", "enable_layerwise_offload"])
@pytest.mark.parametrize("kind", QUANTISED)
def test_a_quantised_checkpoint_is_as_accurate_as_stock_bfloat16(kind, offload, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "randn", noise_in_float32(torch.randn))
    torch.manual_seed(0)
    folder = tiny.save_pipeline("FluxPipeline", tmp_path / "model", **tiny.flux(num_layers=0, num_single_layers=3))
    settings, stock = QUANTISED[kind](folder)
    lora = files.random_lora(stock, {"transformer": r"\.to_v$"}, 0)
    settings |= {"loras": {"a": files.save_peft(lora, tmp_path / "a.safetensors")}} | (
        {offload: True} if offload else {}
    )
    models, add = torch.nn.ModuleList(), OffloadManager.add
    monkeypatch.setattr(OffloadManager, "add", lambda own, model: (add(own, model), models.append(model)))
    with small_warm_up(), serve_in_process(**settings, num_gpus=1) as api:
        for fields in ({}, {"lora": "a"}):
            first, *later = (pixels(post(api, **fields)) for _ in range(2))
            assert np.array_equal(first, *later)
            files.merge(stock, lora, len(fields))
            expected = stock_pixels(stock, **QUICK)
            usual = error(stock_pixels(copy.deepcopy(stock).to("cuda", torch.bfloat16), **QUICK), expected)
            assert error(first, expected) <= 1.5 * usual + 0.5
        if offload == "enable_cpu_offload":
            weights = [each for each in models.parameters() if each.ndim > 1]  # after fusion, which replaces some
            wait_until(lambda: weights and not any(each.untyped_storage().nbytes() for each in weights))


@pytest.mark.parametrize("name", VELOCITIES)
def test_log_probabilities_match_a_recomputation_before_and_after_an_update(name, tmp_path):
    """In bfloat16, as a trainer would: FLUX rounds its timestep and CFG scale to the model's precision."""
    with small_warm_up(), served_for_training(name, tmp_path, num_gpus=1) as api:
        api.stock.transformer.to(torch.bfloat16)
        before = roll_out(api, **FLOW_GRPO)
        first = worst_error(api, before)
        perturb(api.stock.transformer)
        api.client.sleep()
        api.client.update_weights(api.stock.transformer.state_dict())
        api.client.wake()
        after = roll_out(api, **FLOW_GRPO, generator_device="cuda")
        assert max(first, worst_error(api, after)) < 5e-3 < worst_error(api, before)


@torch.no_grad()
def test_a_module_that_writes_to_its_arguments_is_not_captured_and_sleep_frees_the_graphs():
    class Counting(torch.nn.Module):
        def forward(self, x, cache):
            cache["sum"] += x
            return x * 2

    runtime, modules = Runtime(StageOptions(Checkpoint(""), gpu=True)), (Counting(), torch.nn.Tanh())
    passes, cache = GraphedPasses(modules, runtime, tuple), {"sum": torch.zeros(3, device="cuda")}
    for module in modules:
        passes.install(module, lambda *args: True)
    for x in torch.ones(3, 3, device="cuda").cumsum(0):
        assert torch.equal(modules[1](modules[0](x, cache)), (x * 2).tanh())
    assert cache["sum"].tolist() == [6, 6, 6]
    assert len(passes.graphs._graphs) == 1
    runtime.weights.add(held := torch.nn.Linear(2, 2))
    runtime.weights.sleep()
    runtime.weights.wake()
    assert held.weight.is_cuda
    assert not passes.graphs._graphs
    for _ in range(3):
        assert torch.equal(modules[1](x), x.tanh())
