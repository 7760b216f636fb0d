"""Each tiny diffusers pipeline against the stock one, in every mode that it serves. `pytest -m long` runs them all."""

import numpy as np
import pytest

from stagegraph.client import Rollouts
from stages.families import open_model
from tests.support.paths import ROOT
from tests.support.pipelines.pipeline_files import denoiser_lora, merge, save_peft
from tests.support.pipelines.pipeline_parity import (
    distance,
    pixels,
    recorded_frames,
    send,
    served_pixels,
    streamed_pixels,
)
from tests.support.pipelines.pipeline_requests import reference, requests_for, stock_for
from tests.support.pipelines.tiny_pipelines import CASES, save_pipeline
from tests.support.servers.in_process import serve_in_process

SAMPLE = ("StableDiffusionXLPipeline", "Flux2KleinPipeline", "FluxModularPipeline", "WanPipeline")
MODES = {"text": "prompt", "image": "image", "mask": "mask"}


def check_options(folder, info, case, scratch):
    """Runs one request with a LoRA, and with each further option that the pipeline is offered. Returns their names."""
    mode, signature = next(iter(info.signatures.items()))
    fields = next(requests_for(signature, mode, case)) | {"num_inference_steps": 8}
    stock = stock_for(folder, signature.class_name)
    plain = reference(stock, signature, fields)
    lora = denoiser_lora(stock)
    merge(stock, lora, 1)
    settings, done = {"loras": {"a": save_peft(lora, scratch / "lora.safetensors")}}, ["LoRA"]
    if "cache_backend" in info.dit_settings:
        mask = {"scm_steps_mask_policy": "slow", "scm_steps_policy": "static", "Fn_compute_blocks": 0}
        settings |= {"cache_backend": "cache_dit", "cache_config": mask, "enable_layerwise_offload": True}
    with serve_in_process(model=str(folder), family="diffusers", **settings) as api, recorded_frames() as recorded:

        def reply_to(**more):
            return send(api, fields | more, video=bool(info.video))

        def result(**more):
            return recorded[reply_to(**more).content] if info.video else pixels(reply_to(**more))

        adapted = result(lora="a", quality="lossless")
        assert distance(adapted, reference(stock, signature, fields)) <= 1 < distance(adapted, plain)
        if "cache_backend" in settings:
            cached = result()
            assert np.abs(cached - plain).mean() < plain.std() / 2
            assert distance(cached, plain) if info.video else reply_to().json()["metrics"]["skipped_steps"]
            done.append("step cache")
        if None in signature.previews and not info.video:
            images = streamed_pixels(reply_to(stream=True, partial_images=1, quality="lossless"))
            unstreamed = result(quality="lossless")
            assert distance(unstreamed, plain) <= 1
            assert [distance(image, unstreamed) > 0 for image in images] == [True, False]
            done.append("previews")
        if info.latents_per_pixel:
            reply = api.post("/v1/rollouts", json=fields | {"quality": "lossless"})
            assert reply.status_code == 200, reply.text
            rollouts = Rollouts.parse(reply.content)
            assert distance(np.asarray(rollouts.image[0].permute(1, 2, 0), int), plain[..., :3]) <= 1
    if "quantization" in info.dit_settings:
        with (
            serve_in_process(model=str(folder), family="diffusers", quantization="fp8") as api,
            recorded_frames() as recorded,
        ):
            assert 0 < np.abs(result() - plain).mean() < plain.std() / 2
        done.append("8 bits")
    return done


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name not in SAMPLE)) for name in CASES]
)
def test_three_requests_beside_a_cancelled_one_match_the_stock_pipeline(name, tmp_path, record_property):
    case = CASES[name]
    for package in case.needs:
        pytest.importorskip(package)
    folder = save_pipeline(name, tmp_path / "model")
    model = open_model(str(folder), family="diffusers")
    kind, task = next(iter(model.tasks.items()))
    compared, worst = [], 0
    with serve_in_process(model=str(folder), family="diffusers") as api:
        for mode, signature in task.info.signatures.items():
            if requests := list(requests_for(signature, mode, case)):
                stock = stock_for(folder, signature.class_name)
                expected = [reference(stock, signature, fields) for fields in requests]
                worst = max(worst, *map(distance, served_pixels(api, requests), expected))
                assert worst <= 1, mode
                compared.append(MODES[mode])

    also = check_options(folder, task.info, case, tmp_path) + ["rollouts"] * ("rollouts" in model.tasks)
    stages = "split" if len(model.stages) > 1 else "whole"
    row = f"| {case.family} | `{name}` | {kind} | {', '.join(compared)} | {stages} | {', '.join(also)} |"
    record_property("row", row)
    record_property("grey levels", worst)
    assert row in (ROOT / "docs/guides/diffusers.md").read_text()
