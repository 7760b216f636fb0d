"""What a trainer computes for itself, with diffusers' modules. Uses nothing from `stages` or `graph`."""

import copy
import math

import numpy as np
import torch
from diffusers.pipelines.qwenimage.pipeline_qwenimage import calculate_shift
from PIL import Image

LAYERS = ("to_q", "to_v", "add_k_proj", "to_out.0", "to_add_out", "net.0.proj", "net.2", "img_mod.1", "img_in")


def seeded(seed):
    return torch.Generator("cpu").manual_seed(seed)


def run(pipeline, prompt, *, seed=1, steps=3, size=(64, 64), **more):
    sides = {"width": size[0], "height": size[1]} if size else {}
    return pipeline(prompt=prompt, num_inference_steps=steps, generator=seeded(seed), **sides, **more).images[0]


def picture(pixels):
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


@torch.no_grad()
def decode(pipeline, latents, width, height):
    config = pipeline.vae.config
    mean, std = (torch.tensor(each).view(1, -1, 1, 1, 1) for each in (config.latents_mean, config.latents_std))
    unpacked = pipeline._unpack_latents(latents[None], height, width, 8) * std + mean
    return pipeline.image_processor.postprocess(pipeline.vae.decode(unpacked).sample[:, :, 0])[0]


@torch.no_grad()
def velocity(model, rollouts, step, grid, scale):
    """For all rows at once, padded and masked."""
    latents, timesteps = rollouts.trajectory_latents[:, step], rollouts.trajectory_timesteps[:, step]

    def predict(embeds, mask):
        return model(latents, embeds, mask, timesteps / 1000, [[(1, *grid)]] * len(latents)).sample

    v = predict(rollouts.prompt_embeds, rollouts.prompt_embeds_mask)
    if rollouts.negative_prompt_embeds is None:
        return v
    u = predict(rollouts.negative_prompt_embeds, rollouts.negative_prompt_embeds_mask)
    mixed = u + scale * (v - u)
    return mixed * v.norm(dim=-1, keepdim=True) / mixed.norm(dim=-1, keepdim=True)


def transitions(pipeline, rollouts, *, steps, grid, kind, level, scale=4.0):
    """For each step of the window: its index by row, its log-probability, and the noise that it must have drawn."""
    scheduler, config = copy.deepcopy(pipeline.scheduler), pipeline.scheduler.config
    limits = config.base_image_seq_len, config.max_image_seq_len, config.base_shift, config.max_shift
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=calculate_shift(math.prod(grid), *limits))
    for step, timesteps in enumerate(rollouts.trajectory_timesteps.T):
        index = torch.tensor([scheduler.index_for_timestep(each) for each in timesteps])
        s, after = (scheduler.sigmas[each].view(-1, 1, 1) for each in (index, index + 1))
        x, moved = rollouts.trajectory_latents[:, step], rollouts.trajectory_latents[:, step + 1]
        v, d = velocity(pipeline.transformer, rollouts, step, grid, scale), after - s
        if kind == "cps":
            std = after * math.sin(level * math.pi / 2)
            mean = (x - s * v) * (1 - after) + (x + (1 - s) * v) * (after**2 - std**2).sqrt()
        elif kind == "sde":
            q = level * (s / (1 - torch.where(s == 1, scheduler.sigmas[1], s))).sqrt()
            mean, std = x * (1 + q**2 * d / (2 * s)) + v * d * (1 + q**2 * (1 - s) / (2 * s)), q * (-d).sqrt()
        else:
            score = -(x - (x - s * v) * (1 - s)) / s**2
            mean, std = x + d * v - level**2 / 2 * score * d, level * (-d).sqrt()
        each = -((moved - mean) ** 2) if kind == "cps" else torch.distributions.Normal(mean, std).log_prob(moved)
        yield index, each.mean((1, 2)), (moved - mean) / std


def perturbed_weights(model, seed, names=None):
    """Other values for some or all weights."""
    generator, weights = seeded(seed), model.state_dict()
    return {
        name: weights[name] + 0.3 * weights[name].std() * torch.randn(weights[name].shape, generator=generator)
        for name in names or weights
    }


def lora(model, seed, rank=3, layers=LAYERS):
    generator, tensors = seeded(seed), {}
    for name, layer in model.named_modules():
        if name.endswith(layers):
            down = torch.randn(rank, layer.in_features, generator=generator) / layer.in_features**0.5
            up = 0.1 * torch.randn(layer.out_features, rank, generator=generator)
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    return tensors


def with_weights(pipeline, weights=None, *adapters):
    """A clean pipeline with these weights, and with each adapter merged at its scale."""
    model = copy.deepcopy(pipeline.transformer)
    model.load_state_dict(weights or {}, strict=False)
    for tensors, scale in adapters:
        for layer in {name.rpartition(".lora_")[0] for name in tensors}:
            change = tensors[f"{layer}.lora_B.weight"] @ tensors[f"{layer}.lora_A.weight"]
            model.get_submodule(layer).weight.data += scale * change
    other = copy.copy(pipeline)
    vars(other)["transformer"] = model
    return other
