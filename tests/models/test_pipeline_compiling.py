"""A diffusers pipeline's compiled path: the warm-up, dynamic shapes, the graph's rewrites and LoRAs.

The blocks are traced here, but no code is generated. `tests/gpu/test_pipelines.py` runs the real kernels.
"""

import copy
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.transformers.transformer_z_image import ZImageTransformerBlock
from torch import nn

from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.errors import BadSetup
from stages.execution.runtime import Runtime
from stages.families import open_model
from stages.models.generic.compiling import ops
from stages.models.generic.compiling.blocks import CompiledBlocks
from stages.models.generic.loading import source
from stages.models.generic.running.pipeline_run import PipelineRun
from tests.support.api_client import batched_steps, wait_until
from tests.support.pipelines import pipeline_files as files
from tests.support.pipelines import tiny_pipelines as tiny
from tests.support.pipelines.pipeline_parity import (
    QUICK,
    as_request,
    distance,
    load_stock,
    pixels,
    post,
    recorded_frames,
    served,
    stock_pixels,
)
from tests.support.pipelines.pipeline_requests import reference, requests_for, stock_for
from tests.support.pipelines.traced_blocks import traced_blocks
from tests.support.servers.in_process import serve_in_process
from tests.support.servers.live import change, live_server

pytestmark = pytest.mark.slow
EAGER_CALLS = {"Flux2KleinKVPipeline": 5, "QwenImage21Pipeline": 12}  # of blocks that are given a KV cache


def compiled(block, *warm_up):
    """Call this within `traced_blocks`."""
    runtime = Runtime(StageOptions(Checkpoint("")))
    CompiledBlocks([block], runtime)
    block(*warm_up)
    runtime.may_compile = False
    return block


def test_new_sizes_and_any_loras_run_the_code_that_the_warm_up_compiled(tmp_path):
    torch.manual_seed(0)
    folder = tiny.save_pipeline("FluxPipeline", tmp_path / "model")
    stock = load_stock(folder)
    loras = {
        "a": files.random_lora(stock, {"transformer": r"to_v|proj_out"}, 0),
        "b": files.random_lora(stock, {"transformer": r"to_q|proj_mlp"}, 1, rank=12),
    }
    paths = {name: files.save_peft(lora, tmp_path / f"{name}.safetensors") for name, lora in loras.items()}
    with traced_blocks() as counts, serve_in_process(model=str(folder), loras=paths) as api:
        assert counts["stagegraph.joined_linear.default"]
        assert counts["stagegraph.linear_gelu.default"]
        counts.clear()
        for names, size, tokens in (("a", "32x64", 512), ("", "48x48", 20), ("ab", "32x32", 33)):
            fields, stock = QUICK | {"size": size, "max_sequence_length": tokens}, load_stock(folder)
            for name in names:
                files.merge(stock, loras[name], 1)
            ours = pixels(post(api, **fields, lora=[*names] or None))
            assert distance(ours, stock_pixels(stock, **fields)) <= 1
        assert counts == {"calls": 18, "compiled": 18}


@pytest.mark.long
@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}])
def test_a_lora_that_is_added_live_runs_the_code_that_the_warm_up_compiled(tmp_path, settings):
    """With 8-bit weights, the reference is the same server with that LoRA in its config."""
    stock = load_stock(folder := tiny.save_pipeline("FluxPipeline", tmp_path / "model"))
    lora = files.random_lora(stock, {"transformer": r"to_v|proj_out|proj_mlp"}, 1, rank=12)
    path, settings = files.save_peft(lora, tmp_path / "a.safetensors"), {"model": str(folder), **settings}
    with traced_blocks() as counts, live_server(1, allowed_model_dirs=[str(tmp_path)], **settings) as server:
        counts.clear()
        change(api := server.ingresses[0], "POST", "loras", name="a", source=str(path))
        ours = pixels(post(api, lora="a"))
        assert counts == {"calls": 6, "compiled": 6}
        assert distance(ours, pixels(post(api))) > 4
    if "quantization" in settings:
        with traced_blocks(), serve_in_process(loras={"a": path}, **settings) as api:
            assert distance(ours, pixels(post(api, lora="a"))) == 0
    else:
        files.merge(stock, lora, 1)
        assert distance(ours, stock_pixels(stock, **QUICK)) <= 1


@pytest.mark.long
@pytest.mark.parametrize("name", tiny.CASES)
def test_each_pipeline_warms_up_and_then_runs_compiled_in_every_mode(name, tmp_path, caplog):
    case = tiny.CASES[name]
    if not all(map(importlib.util.find_spec, case.needs)):
        pytest.skip(f"needs {case.needs}")
    folder = tiny.save_pipeline(name, tmp_path / "model")
    info = next(iter(open_model(str(folder), family="diffusers").tasks.values())).info
    with (
        traced_blocks() as counts,
        serve_in_process(model=str(folder), family="diffusers") as api,
        recorded_frames() as recorded,
    ):
        assert "failed its warm-up" not in caplog.text
        assert "cannot be compiled" not in caplog.text
        counts.clear()
        for mode, signature in info.signatures.items():
            for fields in list(requests_for(signature, mode, case))[1:2]:
                route, body = as_request(fields, video=bool(info.video))
                reply = api.post(route, json=body).raise_for_status()
                expected = reference(stock_for(folder, signature.class_name), signature, fields)
                assert distance(recorded[reply.content] if info.video else pixels(reply), expected) <= 1
    assert not counts["graphs"]
    assert counts["calls"] - counts["compiled"] == EAGER_CALLS.get(name, 0)
    assert bool(counts["calls"]) != bool(info.unsplit_reason)


@torch.no_grad()
def test_complex_rope_is_rewritten_to_the_same_values():
    def inputs(tokens):
        return torch.randn(1, tokens, 32), None, torch.randn(1, tokens, 8, dtype=torch.cfloat), torch.randn(1, 32)

    stock = ZImageTransformerBlock(0, 32, 2, 2, 1e-5, True)
    with traced_blocks() as counts:
        block, given = compiled(copy.deepcopy(stock), *inputs(9)), inputs(14)
        torch.testing.assert_close(block(*given), stock(*given))
    assert counts["compiled"] == 2
    assert not counts[str(torch.view_as_complex)]


@torch.no_grad()
def test_a_hook_that_is_added_after_the_warm_up_still_runs():
    """A LoRA on a convolution is such a hook."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.gelu = nn.Linear(4, 4, bias=False), nn.GELU("tanh")

        def forward(self, x):
            return self.gelu(self.layer(x))

    stock, x = Block(), 3 * torch.randn(5, 4)
    with traced_blocks():
        block = compiled(copy.deepcopy(stock), x)
        torch.testing.assert_close(block(x), stock(x))
        block.layer.register_forward_hook(lambda layer, inputs, output: torch.zeros_like(output))
        assert not block(x).any()


@torch.no_grad()
def test_our_attention_takes_any_batch_size_and_gives_torchs_result(monkeypatch):
    """A CPU imitates the kernel's 8 bits. A large batch gets torch's own attention."""
    monkeypatch.setattr("stages.flow.attention.choose_backend", lambda options, head_dim: "fp8")
    stock = BasicTransformerBlock(64, 2, 32).bfloat16()
    with traced_blocks() as counts:
        block = compiled(copy.deepcopy(stock), torch.randn(2, 10, 64).bfloat16())
        for batch, least, most in ((3, 1e-4, 0.02), (9, 0, 0)):
            x = torch.randn(batch, 17, 64).bfloat16()
            assert least <= (block(x) - stock(x)).norm() / stock(x).norm() <= most
    assert (counts["compiled"], counts["stagegraph.attention.default"]) == (3, 1)


def test_a_block_that_keeps_a_cache_in_its_arguments_writes_to_the_callers():
    class Caching(nn.Module):
        def forward(self, x, cache):
            cache.append(x + 1)
            return x * 2

    with traced_blocks():
        compiled(Caching(), torch.ones(3, 2), [])(torch.zeros(4, 2), cache := [])
    assert [each.sum() for each in cache] == [8]


def test_a_pipeline_that_generates_tokens_first_is_still_warmed_up():
    with traced_blocks() as counts, serve_in_process(model="stagegraph-demo", family="diffusers"):
        assert counts["compiled"]


def test_a_block_that_cannot_be_compiled_runs_eagerly_and_is_named(caplog):
    class Branching(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    with traced_blocks():
        assert compiled(Branching(), torch.ones(3))(-torch.ones(2)).tolist() == [1, 1]
    assert "Branching cannot be compiled" in caplog.text


def test_a_joined_matmul_is_right_whether_or_not_the_weights_are_adjacent():
    x, weight = torch.randn(3, 4), torch.randn(6, 4)
    for weights in (weight.split([2, 4]), (weight[2:], weight[:2]), (weight[:2].clone(), weight[2:])):
        ours = torch.ops.stagegraph.joined_linear(x, list(weights), [])
        torch.testing.assert_close(ours, x @ torch.cat(weights).T)
    assert ops.are_adjacent(weight.split([2, 4]))


def test_fp8_attention_stops_the_start_where_no_block_can_use_it(tmp_path):
    with (
        pytest.raises(BadSetup, match=r"^attention_quantization: fp8 needs compiled blocks on a Hopper"),
        served("FluxPipeline", tmp_path, {"attention_quantization": "fp8"}),
    ):
        pass


def test_the_next_prompt_is_encoded_while_a_request_is_denoised(tmp_path, monkeypatch):
    order, after_step = [], PipelineRun.after_step

    def noting(run, steps):
        if steps == 3 and run.request.seed == 1:  # until the second request is in the queue
            wait_until(lambda: sum(api.links["dit"].load()) == 2)
        order.append((run.request.seed, batched_steps(api, "text_encoder")))
        after_step(run, steps)

    with served("FluxPipeline", tmp_path) as api, ThreadPoolExecutor(2) as pool:
        before = batched_steps(api, "text_encoder")
        monkeypatch.setattr(PipelineRun, "after_step", noting)
        replies = [pool.submit(post, api, seed=1, num_inference_steps=40)]
        wait_until(lambda: order)
        replies.append(pool.submit(post, api, seed=2, num_inference_steps=40))
        assert [reply.result().status_code for reply in replies] == [200, 200]
    assert [seed for seed, _ in order] == [1] * 40 + [2] * 40
    assert order[39][1] - before == 2


def test_a_method_that_may_draw_random_numbers_is_told_from_one_that_does_not():
    assert not source.may_sample(diffusers.Flux2KleinPipeline, "encode_prompt")
    assert source.may_sample(diffusers.GlmImagePipeline, "generate_prior_tokens")
    assert source.may_sample(diffusers.FluxImg2ImgPipeline, "prepare_latents")
