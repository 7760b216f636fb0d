"""BAGEL's and Lance's GPU path against the plain one. Skipped where there is no GPU. Needs no PyAV."""

import gc
import random

import numpy as np
import pytest
import torch

from stages.mot.messages import Denoise
from stages.mot.options import Guidance
from tests.support.models.glm_stages import cache_options, run_together
from tests.support.models.mot_stages import BAGEL, LANCE, MotStages, case

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
FOLDERS = {"bagel": BAGEL, "lance": LANCE / "Lance_3B"}


@pytest.fixture(scope="module", params=FOLDERS)
def pair(request):
    """The family's name, its tuned stages on the GPU, and its plain ones on the CPU."""
    gc.collect()  # an earlier model's graphs may not be destroyed while new ones are recorded
    options = cache_options(scm_steps_mask_policy="fast", scm_steps_policy="static")
    return request.param, *(MotStages(FOLDERS[request.param], gpu=gpu, **options) for gpu in (True, False))


def error(ours, plain):
    return np.linalg.norm(ours - plain) / np.linalg.norm(plain)


def test_pictures(pair):
    """Through CUDA graphs, through them with the step cache, with a source, and through cuDNN."""
    family, tuned, plain = pair
    source = case(family, "edit" if family == "bagel" else "image_edit").input_image
    small = {"vae_transform": {"max_image_size": 96}} if family == "bagel" else {"resolution": "image_256res"}
    for settings in (
        {"size": (80, 48), "steps": 8, "lossless": True},
        {"size": (80, 48), "steps": 12},
        {"source": source, **small},
        {"size": (1024, 1024), "steps": 2},
    ):
        ours, theirs = (each.generate(**settings).astype(int) for each in (tuned, plain))
        assert error(tuned.latents, plain.latents) < 0.06, settings
        assert np.abs(ours - theirs).mean() < 4, settings


def test_graphs_serve_any_request_and_hold_no_memory(pair, monkeypatch):
    stage, guidance = pair[1].stages["mot"], Guidance(cfg_text_scale=4, timestep_shift=3)
    draws = [Denoise(("77",), str(1000 + seed), "777", (1, 8, 8), 12, guidance, seed) for seed in range(3)]
    alone = [stage.run_alone(draw)[-1].values for draw in draws]
    before = torch.cuda.memory_allocated()
    together = [job.outputs[-1].values for job in run_together(stage, draws, random.Random(0))]
    assert all(map(np.array_equal, together, alone))
    gc.collect()
    assert torch.cuda.memory_allocated() <= before
    monkeypatch.setattr(stage.context_encoder.runner.graphs, "fits", lambda _: False)
    assert error(alone[0], stage.run_alone(draws[0])[-1].values) < 0.005


def test_a_new_prompt_length_captures_no_graph(pair, monkeypatch):
    _, tuned, plain = pair
    guidance = Guidance(cfg_text_scale=4, timestep_shift=3)
    first, *others = (Denoise(("77",), "7" * length, "777", (1, 7, 11), 8, guidance, 0) for length in (3, 1, 64, 700))
    tuned.stages["mot"].run_alone(first)
    monkeypatch.delattr(torch.cuda, "CUDAGraph")
    for message in others:
        assert error(*(each.stages["mot"].run_alone(message)[-1].values for each in (tuned, plain))) < 0.06


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "patches"), [(16, 2, 128, 1024), (28, 4, 128, 77), (4, 2, 12, 1)])
def test_denoise_attention(heads, kv_heads, dim, patches):
    from stages.mot.attention import denoise_attention

    def normal(*shape):
        return torch.randn(*shape, dim, device="cuda", dtype=torch.bfloat16)

    torch.manual_seed(0)
    contexts = [normal(3, length, 2, kv_heads) for length in (5, 0, 333)]
    locations = torch.tensor([[each.data_ptr(), each.shape[1]] for each in contexts], device="cuda")
    text, latent = normal(3, 2, 2, kv_heads), normal(3, patches, 2, kv_heads)
    for q in (normal(3, 2, heads), normal(3, patches, heads)):
        ours = denoise_attention(q.flatten(0, 1), text.flatten(0, 1), latent.flatten(0, 1), locations, 2)
        for branch, result in enumerate(ours.float().chunk(3)):
            kv = torch.cat([contexts[branch][2], text[branch], latent[branch]]).float()
            k, v = kv.repeat_interleave(heads // kv_heads, 2).unbind(1)
            weights = (torch.einsum("qhd,khd->hqk", q[branch].float(), k) / dim**0.5).softmax(-1)
            expected = torch.einsum("hqk,khd->qhd", weights, v).flatten(1)
            torch.testing.assert_close(result, expected, atol=0.01, rtol=0.01)


def test_answers(pair):
    family, tuned, _ = pair
    golden = case(family, "understand_released_sizes" if family == "bagel" else "x2t_image")
    tokens, _ = tuned.ask(golden.input_image, golden.prompt, **golden.settings)
    assert tokens[:4] == golden.output_ids[family == "bagel" :][:4]  # later, bfloat16 may turn a near tie
