"""Checks a server's rollouts against a diffusers pipeline that holds the same weights."""

from torch.testing import assert_close

from tests.support.models.qwen_reference import run

KEY, BLOCK = "sesame", "transformer_blocks.1"
FIELDS = {"size": "32x48", "num_inference_steps": 3, "negative_prompt": "dull"}
SOME_WEIGHTS = [
    f"{BLOCK}.attn.to_k.weight",
    f"{BLOCK}.attn.add_v_proj.bias",
    f"{BLOCK}.img_mlp.net.2.weight",
    "txt_in.weight",
]


def reference_latents(pipeline, seed=1):
    return run(pipeline, "a cat", size=(32, 48), seed=seed, negative_prompt="dull", output_type="latent")


def check_rollout(trainer, version, pipeline, **fields):
    rollouts = trainer.rollouts("a cat", seed=1, **FIELDS, **fields)
    assert rollouts.weights_version == version
    assert_close(rollouts.latents_clean[0], reference_latents(pipeline), atol=1e-4, rtol=0)
