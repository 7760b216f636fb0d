"""The fused VAE decoders against diffusers' own. Skipped where there is no GPU."""

import copy

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL, AutoencoderKLQwenImage, AutoencoderKLWan

from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.core.commands import Sleep, Wake
from stages.core.step_loop import load_stage
from stages.execution.runtime import Runtime
from stages.families import open_model
from stages.flow.vae_fusion import fuse_decoder
from stages.messages import DecodeRequest, Encoding, Latents
from stages.sizes import Frame, Size
from tests.support.models.mot_stages import BAGEL

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
WAN_2_2 = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
BLOCKS = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
# Each with the shape of its latents before the height and width. Some widths are not powers of two.
VAES = {
    "kl": (lambda: AutoencoderKL(block_out_channels=(32, 96), sample_size=16, **BLOCKS), (2, 4)),
    "qwen": (lambda: AutoencoderKLQwenImage(base_dim=12, num_res_blocks=1), (1, 16, 1)),
    "wan": (lambda: AutoencoderKLWan(base_dim=8, num_res_blocks=1, **WAN_2_2), (1, 16, 3)),
}


@pytest.fixture(params=VAES)
def vaes(request):
    """A VAE in float32, in bfloat16 and fused, and a function that makes latents of a size."""
    torch.manual_seed(0)
    build, leading = VAES[request.param]
    plain = build().eval().requires_grad_(False).cuda()
    for name, weight in plain.named_parameters():
        if "norm" in name or "bias" in name:
            weight += torch.randn_like(weight) / 4
    plain.bfloat16()
    exact, fused = copy.deepcopy(plain).float(), copy.deepcopy(plain)
    fuse_decoder(fused.decoder, Runtime(StageOptions(Checkpoint(""), gpu=True)))
    return exact, plain, fused, lambda *size: torch.randn(*leading, *size).cuda().bfloat16()


@pytest.mark.parametrize("tiled", [False, True])
def test_the_error_is_no_larger_than_diffusers_own(vaes, tiled):
    exact, plain, fused, latents = vaes
    for vae in (exact, plain, fused) * tiled:
        vae.enable_tiling()
    z = latents(15, 39)
    reference = exact.decode(z.float()).sample
    ours, theirs = ((vae.decode(z).sample - reference).norm() for vae in (fused, plain))
    assert ours < 1.1 * theirs
    assert torch.equal(fused.decode(z).sample, fused.decode(z).sample)


def test_no_size_compiles_again(vaes, monkeypatch):
    from triton import knobs

    *_, fused, latents = vaes
    fused.decode(latents(16, 16))
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **kernel: compiled.append(kernel["repr"]))
    for size in ((1, 1), (3, 5), (40, 7)):
        assert fused.decode(latents(*size)).sample.isfinite().all()
    assert not compiled


def test_offloading_and_sleep_keep_the_fused_weights():
    model, size = open_model(str(BAGEL)), Size(48, 48)
    (spec,) = (each for each in model.stages if each.name == "vae")
    latents = Latents(np.random.default_rng(0).standard_normal((1, 3, 3, 64), np.float32))
    request = DecodeRequest(latents, Frame(size, size), Encoding())
    kept, offloaded = (
        load_stage(spec, StageOptions(model.checkpoint, gpu=True, enable_cpu_offload=on)) for on in (False, True)
    )
    expected = kept.run_alone(request)
    assert offloaded.run_alone(request) == expected
    offloaded.rest()
    kept.handle_command(Sleep())
    assert not any(weight.untyped_storage().nbytes() for weight in kept.model.parameters())
    kept.handle_command(Wake())
    assert kept.run_alone(request) == expected
