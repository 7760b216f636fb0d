"""Each tiny diffusers pipeline with a GPU's default settings, against the stock one. `pytest -m long` runs these."""

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from stages.families import open_model
from tests.support.pipelines.pipeline_files import denoiser_lora, merge, save_peft
from tests.support.pipelines.pipeline_parity import (
    error,
    load_stock,
    noise_in_float32,
    pixels,
    recorded_frames,
    send,
    streamed_pixels,
)
from tests.support.pipelines.pipeline_requests import reference, requests_for, stock_for
from tests.support.pipelines.tiny_pipelines import CASES, save_pipeline
from tests.support.pipelines.traced_blocks import small_warm_up
from tests.support.servers.in_process import serve_in_process

pytestmark = [pytest.mark.long, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def stock_results(folder, signature, fields, lora):
    """In float32, and in bfloat16."""
    for dtype in (torch.float32, torch.bfloat16):
        stock = stock_for(folder, signature.class_name)
        if "lora" in fields:
            merge(stock, lora, 1)
        yield reference(stock.to("cuda", dtype), signature, {key: fields[key] for key in fields.keys() - {"lora"}})


@pytest.mark.parametrize("name", CASES)
def test_each_mode_and_a_lora_are_as_accurate_as_stock_bfloat16(name, tmp_path, monkeypatch, caplog, record_property):
    """Each request is sent twice, since a graph is captured only once its shapes have been seen."""
    monkeypatch.setattr(torch, "randn", noise_in_float32(torch.randn))
    case = CASES[name]
    for package in case.needs:
        pytest.importorskip(package)
    folder = save_pipeline(name, tmp_path / "model")
    info = next(iter(open_model(str(folder), family="diffusers").tasks.values())).info
    lora = denoiser_lora(load_stock(folder))
    requests = [
        (signature, fields)
        for mode, signature in info.signatures.items()
        for fields in list(requests_for(signature, mode, case))[1:2]
    ]
    first_signature, first_fields = requests[0]
    requests.append((first_signature, first_fields | {"lora": "a"}))
    settings = {"family": "diffusers", "loras": {"a": save_peft(lora, tmp_path / "a.safetensors")}, "num_gpus": 1}
    torch._dynamo.reset()
    with small_warm_up(), serve_in_process(model=str(folder), **settings) as api, recorded_frames() as recorded:
        compiled = counters["stats"]["unique_graphs"]

        def result(fields):
            reply = send(api, fields, video=bool(info.video))
            return recorded[reply.content] if info.video else pixels(reply)

        results = [(result(fields), result(fields)) for _, fields in requests]
        if None in first_signature.previews and not info.video:
            images = streamed_pixels(send(api, first_fields | {"stream": True, "partial_images": 1}, video=False))
            assert [np.array_equal(image, results[0][0]) for image in images] == [False, True]
        assert counters["stats"]["unique_graphs"] == compiled

    errors = []  # ours, that of stock bfloat16, and the result's own spread
    for (signature, fields), (first, second) in zip(requests, results, strict=True):
        assert np.array_equal(first, second)
        exact, rounded = stock_results(folder, signature, fields, lora)
        errors.append((error(first, exact), error(rounded, exact), float(exact.std())))
    record_property("errors", errors)
    assert all(ours <= 1.5 * usual + 0.5 and ours < spread / 2 for ours, usual, spread in errors), errors
    assert "failed its warm-up" not in caplog.text
    assert "cannot be compiled" not in caplog.text
