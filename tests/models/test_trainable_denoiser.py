"""Weight updates, LoRAs and sleep on a denoiser from outside: the FLUX example's, made trainable in a few lines."""

import copy
import dataclasses
import importlib
import random

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.core.commands import Describe, LoadWeights, Sleep, Wake
from stages.errors import BadSetup
from stages.messages import Weights
from stages.weights.names import Names
from stages.weights.store import Manifest, WeightStore
from stages.weights.updater import WeightUpdater
from tests.support.models.glm_stages import request, run_together
from tests.support.paths import ROOT

LAYER = "transformer_blocks.0.attn.to_v"
TEXTS = [np.ones((1, 3, 16), np.float32), np.ones((1, 16), np.float32), np.zeros((3, 3), np.float32)]


@pytest.fixture
def plain(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/flux")
    return importlib.import_module("stagegraph_flux.parts").Dit


@pytest.fixture
def trainable(plain):
    class TrainableDit(plain):
        def __init__(self, options):
            super().__init__(options)
            self.updater = WeightUpdater(self.model, "transformer", self.runtime)

        def open(self, message):
            job = super().open(message)
            job.weights = message[0].weights
            return job

    return TrainableDit


@pytest.fixture
def model(tmp_path):
    torch.manual_seed(0)
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    widths = {"in_channels": 16, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **heads, **widths)
    model.save_pretrained(tmp_path / "transformer")
    diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True).save_pretrained(tmp_path / "scheduler")
    return model.requires_grad_(False)


def load(kind, folder, **options):
    stage = kind(StageOptions(Checkpoint(str(folder)), **options))
    stage.warm_up()
    return stage


def message(**weights):
    return dataclasses.replace(request(), weights=Weights(**weights)), TEXTS


def latents(stage, **weights):
    return stage.run_alone(message(**weights))[-1].values


def reference(plain, folder, model, change):
    """The unchanged example's latents, with `change` added to one weight of diffusers' model."""
    stage = load(plain, folder)
    stage.model = copy.deepcopy(model)
    stage.model.get_submodule(LAYER).weight += change
    return latents(stage)


def test_it_takes_an_update_while_asleep_and_a_new_replica_catches_up(plain, trainable, model, tmp_path):
    store, change = WeightStore(tmp_path / "store"), torch.randn(32, 32)
    stage = load(trainable, tmp_path, store=str(store.folder))
    shapes, before = stage.handle_command(Describe()), latents(stage)
    assert shapes == {name: tuple(weight.shape) for name, weight in model.state_dict().items()}
    save_file({f"{LAYER}.weight": model.get_submodule(LAYER).weight + change}, tmp_path / "update")
    manifest = store.write(Manifest(version=1, weights=store.take_in(tmp_path / "update", Names(shapes), "")))
    store.make_current(manifest)
    updated = Weights(1, manifest.name)

    stage.handle_command(Sleep())
    stage.handle_command(LoadWeights(updated))
    assert stage.runtime.weights.asleep
    assert torch.equal(stage.model.get_submodule(LAYER).weight, model.get_submodule(LAYER).weight)
    stage.handle_command(Wake())
    stage.handle_command(LoadWeights(updated))
    expected = reference(plain, tmp_path, model, change)
    assert np.abs(expected - before).max() > 0.01
    for each in (stage, load(trainable, tmp_path, store=str(store.folder))):
        assert each.updater.weights == updated
        np.testing.assert_allclose(latents(each, version=1, manifest=manifest.name), expected, atol=1e-5)
    assert np.array_equal(latents(stage), before)


def test_requests_with_and_without_a_lora_are_interleaved(plain, trainable, model, tmp_path):
    down, up = torch.randn(4, 32), torch.randn(32, 4)
    save_file({f"{LAYER}.lora_A.weight": down, f"{LAYER}.lora_B.weight": up}, file := tmp_path / "lora")
    stage = load(trainable, tmp_path, loras={"style": str(file)})
    jobs = run_together(stage, [message(loras=(("style", 0.5),)), message()], random.Random(1))
    assert not stage.joins(jobs[:1], jobs[1])
    expected = [reference(plain, tmp_path, model, change) for change in (0.5 * up @ down, 0)]
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_allclose([job.outputs[-1].values for job in jobs], expected, atol=1e-5)


def test_a_stage_that_is_only_half_trainable_fails_and_ignores_no_lora(plain, model, tmp_path):
    with pytest.raises(BadSetup, match="sets no `updater`"):
        load(plain, tmp_path, loras={"style": "any"})
    stage = load(plain, tmp_path)
    stage.updater = WeightUpdater(stage.model, "transformer", stage.runtime)
    with pytest.raises(TypeError, match="request's `weights`"):
        latents(stage)
