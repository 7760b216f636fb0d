"""Online DPO against a running server, on a CPU: a tiny Qwen-Image learns to generate redder images.

python -m examples.online_dpo make /tmp/tiny
STAGEGRAPH_ADMIN_KEY=secret serve run graph:app model=/tmp/tiny &
STAGEGRAPH_ADMIN_KEY=secret python -m examples.online_dpo train /tmp/tiny --plot reward.png
"""

import argparse
import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import QwenImageTransformer2DModel
from torch import Tensor

from stagegraph.client import Client, Rollouts
from training.tiny_qwen import build_pipeline

PROMPTS = ("a rose", "a sunset", "a brick wall")
SAMPLES, SIDE, STEPS = 8, 32, 4  # images per prompt, their side in pixels, and denoising steps
BETA, LEARNING_RATE, PASSES = 20, 1e-3, 4


def flow_matching_loss(model: Any, clean: Tensor, noise: Tensor, sigma: Tensor, text: Tensor, mask: Tensor) -> Tensor:
    """Returns one loss for each sample of the batch."""
    noisy, grid = torch.lerp(clean, noise, sigma[:, None, None]), [[(1, SIDE // 16, SIDE // 16)]]
    velocity: Tensor = model(noisy, text, mask, sigma, grid).sample
    return (velocity - (noise - clean)).square().mean((1, 2))


def make(folder: str) -> None:
    """Saves a tiny checkpoint, pretrained to generate plain colours whatever the prompt.

    DPO only reweights what a model can already generate, so it cannot start from random weights.
    """
    pipeline = build_pipeline(num_layers=1, num_attention_heads=6)
    optimizer = torch.optim.Adam(pipeline.transformer.parameters(), 3e-3)
    with torch.no_grad():
        text, mask = pipeline.encode_prompt([prompt for prompt in PROMPTS for _ in range(SAMPLES)])
    for _ in range(300):
        tints = torch.randn(len(text), 1, 16).repeat_interleave(4, 2).expand(-1, (SIDE // 16) ** 2, -1)
        optimizer.zero_grad()
        flow_matching_loss(
            pipeline.transformer, tints, torch.randn_like(tints), torch.rand(len(text)), text, mask
        ).mean().backward()
        optimizer.step()
    pipeline.save_pretrained(folder)


def rewards(images: Tensor) -> Tensor:
    """Scores each image by how far red exceeds green and blue, from -1 to 1. Returns (prompts, samples)."""
    colours = images.float().mean((2, 3)).view(len(PROMPTS), SAMPLES, 3) / 255
    return colours @ torch.tensor([1, -0.5, -0.5])


def dpo_loss(policy: Any, reference: Any, rollouts: Rollouts, scores: Tensor) -> Tensor:
    """In each pair of images for a prompt, the one with the higher reward should become easier to denoise."""
    sigma = torch.rand(len(PROMPTS)).repeat_interleave(SAMPLES)
    noise = torch.randn(len(PROMPTS), *rollouts.latents_clean.shape[1:]).repeat_interleave(SAMPLES, 0)
    given = rollouts.latents_clean, noise, sigma, rollouts.prompt_embeds, rollouts.prompt_embeds_mask
    gain = (flow_matching_loss(reference, *given) - flow_matching_loss(policy, *given)).view_as(scores)
    better = scores[:, :, None] > scores[:, None]
    return -F.logsigmoid(BETA * (gain[:, :, None] - gain[:, None]))[better].mean()


def train(client: Client, folder: str, rounds: int) -> Iterator[float]:
    """Each round uploads the policy's weights, gets rollouts from the server, yields their mean reward and trains."""
    torch.manual_seed(0)
    policy = QwenImageTransformer2DModel.from_pretrained(folder, subfolder="transformer")
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    for index in range(rounds):
        version = client.update_weights(policy.state_dict())
        fields = {"size": f"{SIDE}x{SIDE}", "num_inference_steps": STEPS, "seed": 1000 * index}
        rollouts = client.rollouts(PROMPTS, n=SAMPLES, **fields)  # type: ignore[arg-type]
        assert rollouts.weights_version == version
        scores, reference = rewards(rollouts.image), copy.deepcopy(policy).requires_grad_(False)
        yield float(scores.mean())
        for _ in range(PASSES):
            optimizer.zero_grad()
            dpo_loss(policy, reference, rollouts, scores).backward()
            optimizer.step()


def plot(means: list[float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3), layout="constrained")
    figure.add_subplot(xlabel="weight updates", ylabel="mean reward").plot(means)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("make", "train"))
    parser.add_argument("folder", help="the checkpoint's folder")
    parser.add_argument("--url", default="http://localhost:8000")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--plot", help="an image file for a plot of the rewards; needs matplotlib")
    args = parser.parse_args()
    if args.action == "make":
        make(args.folder)
        return
    torch.set_num_threads(1)  # the model is tiny, and the server needs the other cores
    means = []
    with Client(args.url, admin_key=os.environ.get("STAGEGRAPH_ADMIN_KEY")) as client:
        for mean in train(client, args.folder, args.rounds):
            means.append(mean)
            print(f"round {len(means)}: mean reward {mean:.3f}", flush=True)
    if args.plot:
        plot(means, args.plot)


if __name__ == "__main__":
    main()
