"""Rollouts from flow-matching pipelines, and their log-probabilities as recomputed with the stock denoiser."""

import contextlib
import math

import torch

from stagegraph.client import Client
from tests.support.pipelines.pipeline_parity import served

PROMPTS, SCALE, LEVEL = ["a cat", "two dogs on a beach"], 3.0, 0.7
FLOW_GRPO = {"algorithm": "flow_grpo", "n": 2, "sde_window_size": 2, "sde_window_range": [1, 4], "noise_level": LEVEL}


def flux_velocity(model, latents, timestep, row):
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(8.0), torch.arange(8.0))
    fixed = {"guidance": torch.tensor([SCALE]), "img_ids": places, "txt_ids": torch.zeros(512, 3)}
    time = timestep.to(latents.dtype) / 1000
    return model(latents, row["prompt_embeds"], row["pooled_prompt_embeds"], time, **fixed).sample


def sd3_velocity(model, latents, timestep, row):
    plus, minus = (
        model(latents, row[f"{side}prompt_embeds"], row[f"{side}pooled_prompt_embeds"], timestep).sample
        for side in ("", "negative_")
    )
    return minus + SCALE * (plus - minus)


def z_image_velocity(model, latents, timestep, row):
    def predict(name):
        text = row[name][row[f"{name}_mask"] == 1]
        return model([latents[0, :, None]], 1 - timestep / 1000, [text]).sample[0].squeeze(1)[None]

    plus = predict("prompt_embeds")
    return -(plus + SCALE * (plus - predict("negative_prompt_embeds")))


VELOCITIES = {
    "FluxPipeline": flux_velocity,
    "StableDiffusion3Pipeline": sd3_velocity,
    "ZImagePipeline": z_image_velocity,
}


@contextlib.contextmanager
def served_for_training(name, folder, **settings):
    with served(name, folder, settings | {"admin_key": "secret"}) as api:
        api.client, api.velocity = Client(str(api.base_url), admin_key="secret"), VELOCITIES[name]
        yield api


def roll_out(api, **fields):
    usual = {"size": "32x32", "num_inference_steps": 4, "guidance_scale": SCALE, "seed": 7}
    return api.client.rollouts(PROMPTS, **usual | fields)


@torch.no_grad()
def worst_error(api, rollouts):
    """Flow-GRPO's step, from its paper. The window starts after the first step, where the noise level is 1."""
    errors, model = [], api.stock.transformer
    for index in range(len(rollouts.seeds)):
        row = {name: each[index : index + 1].float() for name, each in vars(rollouts).items() if torch.is_tensor(each)}
        latents, timesteps = row["trajectory_latents"][0], row["trajectory_timesteps"][0]
        sigma, dt = timesteps[0] / 1000, (timesteps[1] - timesteps[0]) / 1000
        rounded = {name: each.to(model.dtype) for name, each in row.items()}
        velocity = api.velocity(model, latents[:1].to(model.dtype), timesteps[:1], rounded).float()
        noise = LEVEL * math.sqrt(sigma / (1 - sigma))
        mean = latents[:1] + (velocity + noise**2 / (2 * sigma) * (latents[:1] + (1 - sigma) * velocity)) * dt
        expected = torch.distributions.Normal(mean, noise * math.sqrt(-dt)).log_prob(latents[1:2]).mean()
        errors.append(abs(expected - row["trajectory_log_probs"][0, 0]))
        errors.append(abs(expected - rollouts.log_probs(velocity, 0, [index])[0]))
    return max(errors)


def perturb(model):
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
