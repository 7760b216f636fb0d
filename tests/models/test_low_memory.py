"""8-bit weights, offloading and tiling. On a CPU the device is a second buffer in host memory."""

import numpy as np
import pytest
import torch

from stages.execution import offload
from stages.execution.quantize import QuantizedLinear
from tests.support.api_client import pixel_distance
from tests.support.models.glm_stages import GlmStages, request
from tests.support.models.tiny_glm import photo

pytestmark = pytest.mark.slow


def held_bytes(module):
    storages = {
        each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in module.state_dict().values()
    }
    return sum(storages.values())


@pytest.fixture(autouse=True)
def own_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(offload, "LOCKS", tmp_path)


@pytest.mark.parametrize(
    ("kind", "products", "bound"), [("int8", True, 0.01), ("fp8", False, 0.03), ("fp8", True, 0.045)]
)
def test_8_bit_layers_hold_their_error_at_any_scale(kind, products, bound):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(256, 64).requires_grad_(False), torch.randn(32, 256) * torch.logspace(-3, 5, 32)[:, None]
    layer.weight *= torch.logspace(-4, 4, 64)[:, None]
    layer.weight[0] = x[0] = 0
    size = (x.norm(dim=1)[:, None] * layer.weight.norm(dim=1) / 16).clamp(min=1e-3)
    error = (QuantizedLinear(layer, kind, torch.device("cpu"), quantize_inputs=products)(x) - layer(x)) / size
    assert bound / 4 < error.square().mean().sqrt() < bound


@pytest.mark.parametrize("kind", ["fp8", "int8"])
def test_quantised_stages_are_smaller_and_generate_nearly_the_same(kind):
    plain, narrow = GlmStages(None), GlmStages(None, quantization=kind)
    assert held_bytes(narrow.ar.model) < 0.7 * held_bytes(plain.ar.model)
    assert held_bytes(narrow.dit.dit.model) < 0.7 * held_bytes(plain.dit.dit.model)
    message = request("a red star in the centre", 256, 256, steps=10)
    assert 0 < np.abs(np.asarray(plain.generate(message), int) - np.asarray(narrow.generate(message))).mean() < 2


@pytest.mark.parametrize("quantization", [None, "fp8"])
@pytest.mark.parametrize(("whole", "layerwise"), [(True, False), (False, True), (True, True)])
def test_offloading_changes_nothing(checkpoint, whole, layerwise, quantization):
    plain = GlmStages(checkpoint, quantization=quantization)
    chain = GlmStages(
        checkpoint, quantization=quantization, enable_cpu_offload=whole, enable_layerwise_offload=layerwise
    )
    for message in (request('"a"'), request(sources=(np.asarray(photo(96, 64)),))):
        assert pixel_distance(chain.generate(message), plain.generate(message)) <= 1
    sizes = [block.norm1.linear.weight.untyped_storage().nbytes() for block in chain.dit.dit.blocks]
    assert sum(size > 0 for size in sizes) == (0 if whole else 2)
    assert max(sizes) < held_bytes(plain.dit.dit.model) / 3
    assert all((each.untyped_storage().nbytes() == 0) == whole for each in chain.ar.engine.model.text.parameters())
    assert not any(each.untyped_storage().nbytes() for each in plain.ar.model.model.visual.parameters())


def test_stages_take_turns_on_a_gpu(monkeypatch):
    first, second = offload.DeviceLock("card"), offload.DeviceLock("card")
    assert first.try_acquire()
    monkeypatch.setattr(offload, "TIME_SLICE_S", 0)
    assert not first.should_yield()
    assert not second.try_acquire()
    assert first.should_yield()
    first.release()
    assert not first.try_acquire(), "whoever waited goes first"
    assert second.try_acquire()
    assert offload.DeviceLock("another card").try_acquire()


def test_tiled_decoding_is_that_of_diffusers(checkpoint, reference, monkeypatch):
    vae = reference.pipeline.vae
    for name, value in {"use_tiling": True, "tile_sample_min_size": 512, "tile_latent_min_size": 64}.items():
        monkeypatch.setattr(vae, name, value)
    theirs = reference.generate("a cat", 640, 160, seed=1, steps=1, guidance=1.5)
    message = request("a cat", 640, 160, steps=1)
    assert pixel_distance(GlmStages(checkpoint, vae_use_tiling=True).generate(message), theirs) <= 1
    assert pixel_distance(GlmStages(checkpoint).generate(message), theirs) > 1
