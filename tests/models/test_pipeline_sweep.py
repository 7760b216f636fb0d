"""Each tiny diffusers pipeline against the stock one, in every mode that it serves. `pytest -m long` runs them all."""

import inspect

import diffusers
import pytest
import torch

from stages.families import open_model
from tests.support.models.pipeline_parity import distance, load_stock, noise_image, served_pixels, stock_pixels
from tests.support.models.tiny_pipelines import CASES, save_pipeline
from tests.support.paths import ROOT
from tests.support.servers.in_process import serve_in_process

SAMPLE = ("StableDiffusionXLPipeline", "Flux2KleinPipeline", "FluxModularPipeline", "WanPipeline")
REQUESTS = (
    {"prompt": "a red cat on a mat by the door", "seed": 1, "num_inference_steps": 4, "size": "32x32"},
    {"prompt": "two dogs that run on a beach", "seed": 2, "num_inference_steps": 3, "size": "64x32"},
    {"prompt": "a blue sky over the old town", "seed": 3, "num_inference_steps": 2, "size": "32x64"},
)
MODES = {"text": "prompt", "image": "image", "mask": "mask"}


def requests_for(signature, mode, case):
    for index, request in enumerate(REQUESTS):
        fields, size = request | case.fields, tuple(map(int, request["size"].split("x")))
        if signature.guidance is not None:
            fields[signature.guidance_name or "guidance_scale"] = 2.5 + index
        if mode != "text":
            fields["image"] = noise_image(*size if signature.redraws_source else (64, 64), seed=index)
        if mode == "mask":
            fields["mask_image"] = noise_image(4, 4).convert("1").convert("RGB").resize(size, 0)
        if "strength" in signature.arguments:
            fields["strength"] = 0.75
        if "_auto_resize" in signature.defaults and mode == "image":  # it would enlarge the image to a megapixel
            return
        yield fields


def stock_for(folder, class_name):
    stock = load_stock(folder)
    if class_name == type(stock).__name__:
        return stock
    kind = getattr(diffusers, class_name)
    sibling = kind(
        **{name: part for name, part in stock.components.items() if name in inspect.signature(kind).parameters}
    )
    sibling.set_progress_bar_config(disable=True)
    return sibling


def reference(stock, signature, fields):
    fields = dict(fields)
    if "max_area" in signature.defaults:
        width, height = map(int, fields["size"].split("x"))
        fields["max_area"] = width * height
    if "height" not in signature.defaults:
        del fields["size"]
    torch.manual_seed(fields["seed"] + 2**62)  # for what a pipeline samples without its generator
    return stock_pixels(stock, **fields)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name not in SAMPLE)) for name in CASES]
)
def test_three_requests_beside_a_cancelled_one_match_the_stock_pipeline(name, tmp_path, record_property):
    case = CASES[name]
    for package in case.needs:
        pytest.importorskip(package)
    folder = save_pipeline(name, tmp_path)
    model = open_model(str(folder), family="diffusers")
    [(kind, task)] = model.tasks.items()
    compared, worst = [], 0
    with serve_in_process(model=str(folder), family="diffusers") as api:
        for mode, signature in task.info.signatures.items():
            if requests := list(requests_for(signature, mode, case)):
                stock = stock_for(folder, signature.class_name)
                expected = [reference(stock, signature, fields) for fields in requests]
                worst = max(worst, *map(distance, served_pixels(api, requests), expected))
                assert worst <= 1, mode
                compared.append(MODES[mode])

    stages = ", ".join(f"`{spec.name}`" for spec in model.stages)
    row = f"| {case.family} | `{name}` | {kind} | {', '.join(compared)} | {stages} |"
    record_property("row", row)
    record_property("grey levels", worst)
    assert row in (ROOT / "docs/guides/diffusers.md").read_text()
