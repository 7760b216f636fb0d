"""Trains the demo model: `python -m training.train stages/models/glm_image/demo`.

The latents are a fixed function of the picture (its 4x4 block means), so the three parts do not wait
for each other: each trains in a process of its own for the same number of seconds.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor, nn
from torch.nn.utils import parametrize

from stages.models.glm_image.grids import CELL, Grid, positions
from training import pictures, scenes
from training.checkpoint import MARKERS, START, build_pipeline

# (rows, columns) in cells, and each one's sampling weight.
GRIDS = {(8, 8): 5, (16, 16): 4, (12, 12): 1, (8, 15): 2, (15, 8): 1, (9, 16): 1, (16, 9): 1, (12, 16): 1, (16, 12): 1}
ABOUT = (
    f"This is a small demo model, not GLM-Image. It draws one to five shapes ({', '.join(scenes.SHAPES)}) in "
    f"{', '.join(scenes.COLOURS)}, by count, place or relation, on a plain background. "
    'Try "a red circle above a blue square" or "three yellow stars on a black background".'
)
LATENT_MEAN, LATENT_STD = 0.1, 0.6
Batch = dict[str, Tensor]


def untrained() -> Any:
    torch.manual_seed(0)
    names = [*(f"<|code_{i}|>" for i in range(pictures.CODES)), *MARKERS, "<unk>", *scenes.vocabulary()]
    words = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, unk_token="<unk>"))
    words.normalizer = normalizers.Lowercase()
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(list(MARKERS))
    # Short sections give each of the three axes both fast and slow frequencies.
    rope = {"rope_type": "default", "rope_theta": 60.0, "partial_rotary_factor": 1.0, "mrope_section": [1] * 16}
    pipeline = build_pipeline(
        words,
        codes=pictures.CODES,
        text={"hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 5, "num_attention_heads": 4}
        | {"num_key_value_heads": 4, "rope_parameters": rope},
        transformer={"num_layers": 6, "num_attention_heads": 4, "attention_head_dim": 32}
        | {"time_embed_dim": 32, "condition_dim": 8},
        vae={"block_out_channels": (16, 24, 32, 48), "layers_per_block": 1, "norm_num_groups": 4}
        | {"latent_channels": 12, "latents_mean": [LATENT_MEAN] * 12, "latents_std": [LATENT_STD] * 12},
        source_sides=(256, 512),
    )
    nn.init.zeros_(pipeline.text_encoder.encoder.final_layer_norm.weight)  # the demo renders no text
    pipeline.vision_language_encoder.generation_config.update(do_sample=True, temperature=0.9, top_p=0.95, top_k=0)
    return pipeline


class Examples(torch.utils.data.IterableDataset[Batch]):
    """Endless batches of about `cells` cells, each of one grid. With a tokenizer, as token sequences too."""

    def __init__(self, cells: int, tokenizer: Any = None) -> None:
        self.cells, self.tokenizer = cells, tokenizer

    def __iter__(self) -> Iterator[Batch]:
        rng = random.Random(torch.initial_seed())
        allowed = (scene for scene in map(scenes.random_scene, itertools.repeat(rng)) if not scene.held_out)
        while True:
            grid = rng.choices(list(GRIDS), list(GRIDS.values()))[0]
            count = self.cells // (math.prod(grid) + 256 * bool(self.tokenizer))
            chosen = [(scene, pictures.arrange(scene, rng)) for scene in itertools.islice(allowed, count)]
            if self.tokenizer is None:
                yield {"codes": torch.tensor(np.stack([pictures.encode(layout, grid) for _, layout in chosen]))}
                continue
            prompts = [scenes.describe(scene, rng, noise=rng.choice((0, 0, 0, 0.1, 0.3))) for scene, _ in chosen]
            yield self.sequences(prompts, [layout for _, layout in chosen], grid)

    def sequences(self, prompts: list[str], layouts: list[pictures.Layout], grid: Grid) -> Batch:
        preview = (int(16 * math.sqrt(grid[0] / grid[1])), int(16 * math.sqrt(grid[1] / grid[0])))
        suffix = "<sop>{} {}<eop><sop>{} {}<eop>".format(*grid, *preview) + START
        texts = self.tokenizer([prompt + suffix for prompt in prompts]).input_ids
        weight = np.concatenate([loss_weights(preview), loss_weights(grid)])
        shape = (len(texts), -(-(max(map(len, texts)) + len(weight)) // 16) * 16)
        ids, places, weights = np.zeros(shape, np.int64), np.zeros((3, *shape), np.int64), np.zeros(shape, np.float32)
        for row, (text, layout) in enumerate(zip(texts, layouts, strict=True)):
            end = len(text) + len(weight)
            ids[row, :end] = np.concatenate([text, *(pictures.encode(layout, g).ravel() for g in (preview, grid))])
            places[:, row, :end] = positions([len(text), preview, grid])
            weights[row, len(text) : end] = weight
        return {"ids": torch.tensor(ids), "positions": torch.tensor(places), "weights": torch.tensor(weights)}


def loss_weights(grid: Grid) -> np.ndarray:
    """Most cells copy a neighbour, so the few where a shape may begin get a larger weight."""
    weights = np.ones(grid, np.float32)
    weights[0, 0] = 20
    for slot in range(9):
        for big in (False, True):
            weights[pictures.box(grid, slot, big)[:2]] = 20
    return weights.ravel()


class FactoredEmbedding(nn.Module):
    """A parametrisation for training: each code's embedding is a linear function of its `code_features`."""

    def __init__(self, width: int, std: float) -> None:
        super().__init__()
        self.features = nn.Buffer(pictures.code_features())
        self.rows = nn.Parameter(torch.randn(self.features.shape[1], width) * std)

    def forward(self, table: Tensor) -> Tensor:
        return torch.cat([(self.features @ self.rows).float(), table[pictures.CODES :]])


def to_latents(images: Tensor) -> Tensor:
    return F.pixel_unshuffle(F.avg_pool2d(images, 4), 2)


def ar_loss(model: Any, batch: Batch) -> Tensor:
    hidden = model.model.language_model(input_ids=batch["ids"], position_ids=batch["positions"], use_cache=False)[0]
    logits = model.lm_head(hidden[:, :-1]).flatten(0, 1)
    weights = batch["weights"][:, 1:].flatten()
    losses = F.cross_entropy(logits, batch["ids"][:, 1:].flatten() * (weights > 0), reduction="none")
    return (losses * weights).sum() / weights.sum()


def dit_loss(model: Any, batch: Batch) -> Tensor:
    codes = batch["codes"]
    count, device = len(codes), codes.device
    images = pictures.render(codes)
    clean = (to_latents(images) - LATENT_MEAN) / LATENT_STD
    prior = codes.repeat_interleave(2, 1).repeat_interleave(2, 2).flatten(1)
    # As in sampling, the model sees the plain timestep while the noise follows the shifted one.
    plain = torch.rand(count, device=device) * 0.995 + 0.005
    mu = 0.25 + 0.75 * math.sqrt(prior.shape[1] / 256)
    sigma = (mu / (mu + 1 / plain - 1))[:, None, None, None]
    noise = torch.randn_like(clean)
    size = torch.tensor([images.shape[2:]] * count, device=device)
    with torch.device(device), torch.autocast(device.type, enabled=False):
        rotary = model.rope(clean)
    velocity = model(
        hidden_states=clean + sigma * (noise - clean),
        encoder_hidden_states=clean.new_zeros(count, random.choice((1, 1, 1, 8, 40)), model.config.text_embed_dim),
        prior_token_id=prior,
        prior_token_drop=(torch.rand(count, 1, device=device) < 0.12).expand_as(prior),
        timestep=plain * 1000 - 1,
        target_size=size,
        crop_coords=torch.zeros_like(size),
        image_rotary_emb=rotary,
    ).sample
    # A velocity error times sigma is the error in the image. The shapes also weigh more than the background.
    filled = F.interpolate((codes[:, None] >= len(scenes.COLOURS)).float(), scale_factor=4)
    weights = (0.25 + sigma**2) * (1 + 3 * filled)
    return (F.smooth_l1_loss(velocity.float(), noise - clean, beta=0.5, reduction="none") * weights).mean()


def vae_loss(model: Any, batch: Batch) -> Tensor:
    images = pictures.render(batch["codes"])
    latents = to_latents(images)
    # teaches the VAE to remove the noise that the denoiser leaves
    noise_level = torch.rand(len(images), 1, 1, 1, device=images.device) * 0.08
    error = model.decode(latents + noise_level * torch.randn_like(latents)).sample.float() - images
    loss = error.abs().mean() + 4 * error.square().mean()
    return loss + F.l1_loss(model.encode(images[:1]).latent_dist.mode().float(), latents[:1])


# part: loss, cells in a batch on a GPU, tables to factor
PARTS: dict[str, tuple[Callable[[Any, Batch], Tensor], int, tuple[str, ...]]] = {
    "vision_language_encoder": (ar_loss, 73728, ("model.language_model.embed_tokens", "lm_head")),
    "transformer": (dit_loss, 6144, ("prior_token_embedding",)),
    "vae": (vae_loss, 768, ()),
}


class Muon(torch.optim.Optimizer):
    """The Muon optimiser, applied to convolutions too. Updates of equal shape are orthogonalised as one batch."""

    def __init__(self, weights: list[Tensor], lr: float) -> None:
        shapes = sorted({weight.shape for weight in weights})
        super().__init__([{"params": [w for w in weights if w.shape == shape]} for shape in shapes], {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            gradient = torch.stack([weight.grad for weight in weights]).flatten(2)
            group["momentum"] = gradient.lerp(group.get("momentum", gradient), 0.95)
            x = gradient.lerp(group["momentum"], 0.95)
            tall = x.shape[1] > x.shape[2]
            x = x.mT if tall else x
            x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-9)).bfloat16()
            for _ in range(5):
                gram = x @ x.mT
                x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            update = (x.mT if tall else x).float().reshape(-1, *weights[0].shape) * 0.2 * max(x.shape[1:]) ** 0.5
            torch._foreach_mul_(weights, 1 - 0.05 * group["lr"])
            torch._foreach_add_(weights, update.unbind(), alpha=-group["lr"])


def train(part: str, folder: Path, seconds: float) -> None:
    gpu = torch.cuda.is_available()
    device = torch.device("cuda" if gpu else "cpu")
    torch.set_num_threads(1)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each of the many shapes
    pipeline = untrained()
    model, (loss_of, cells, tables) = getattr(pipeline, part), PARTS[part]
    for name in tables:
        table = model.get_submodule(name)
        std = 0.02 if name == "lm_head" else 0.5
        nn.init.normal_(table.weight, std=2 * std)
        parametrize.register_parametrization(table, "weight", FactoredEmbedding(table.weight.shape[1], std))
    for name, weight in model.named_parameters():
        if "norm1.linear" in name:
            nn.init.zeros_(weight)
        if name.endswith("norm1.linear.bias"):
            weight.data.view(6, 2, -1)[2::3] = 0.5  # the adaLN gates start at 0.5, not 0
    model.to(device).train()

    hidden = {
        weight: None
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and "parametrizations" not in name and "norm" not in name and min(weight.shape[:2]) >= 16
    }
    rest = [weight for weight in model.parameters() if weight not in hidden]
    optimisers = [Muon(list(hidden), 0), torch.optim.AdamW(rest, betas=(0.9, 0.97), weight_decay=0, fused=True)]
    tokenizer = pipeline.processor.tokenizer if loss_of is ar_loss else None
    workers = min((os.cpu_count() or 1) // 3, 6 if tokenizer else 1)
    examples = Examples(cells if gpu else max(cells // 12, 256), tokenizer)
    loader = torch.utils.data.DataLoader(
        examples, batch_size=None, num_workers=workers, multiprocessing_context="fork" if workers else None
    )

    began, losses = time.monotonic(), []
    for step, batch in enumerate(loader, 1):
        spent = (time.monotonic() - began) / seconds
        if spent >= 1:
            break
        with torch.autocast(device.type, torch.bfloat16):
            loss = loss_of(model, {name: value.to(device, non_blocking=True) for name, value in batch.items()})
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = 4e-3 * min(step / 50, 1, (1 - spent) / 0.6)
            optimiser.step()
            optimiser.zero_grad()
        losses.append(loss.detach())
        if step % 250 == 0:
            print(f"{part}: step {step}, {spent:.0%}, loss {torch.stack(losses).mean():.4f}", flush=True)
            losses.clear()

    for name in tables:
        parametrize.remove_parametrizations(model.get_submodule(name), "weight")
    model.to("cpu", torch.float16).save_pretrained(folder / part)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    args = parser.parse_args()
    if not (args.folder / "model_index.json").exists():
        untrained().save_pretrained(args.folder)
    metadata = {
        "about": ABOUT,
        "size": [256, 256],
        "trained_sizes": [[columns * CELL, rows * CELL] for rows, columns in GRIDS],
        "edit_notice": "The demo model was not trained to edit, so this picture does not follow its sources.",
    }
    (args.folder / "stagegraph.json").write_text(json.dumps(metadata) + "\n")
    spawn = multiprocessing.get_context("spawn")
    jobs = [spawn.Process(target=train, args=(part, args.folder, args.seconds)) for part in args.parts]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
    raise SystemExit(any(job.exitcode for job in jobs))


if __name__ == "__main__":
    main()
