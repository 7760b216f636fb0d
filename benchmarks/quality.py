"""Measures each speed-up's effect on the demo model's images, against the exact images from the same seeds.

python -m benchmarks.quality --sheet docs/images/quality.png
"""

import argparse
import io
import itertools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from skimage.metrics import structural_similarity

from benchmarks.common import load_stages, nvidia_smi
from stages.families import open_model
from stages.messages import DecodeRequest, ImageRequest, Sampling
from stages.models.glm_image.flow import ar2diffusion
from tests.support.measuring import show
from training import judge

VARIANTS = {
    "exact": [],
    "fast": ["config=fast", "attention_quantization=fp8"],  # as on Hopper, which a CPU then imitates
    "fast without fp8": ["config=fast", "quantization=none", "attention_quantization=none"],
    "fp8": ["quantization=fp8"],
    "fp8 attention": ["attention_quantization=fp8"],
    "int8": ["quantization=int8"],
    "cache_dit defaults": ["cache_backend=cache_dit"],
    "speculative": ["speculative_tokens=7"],
}
STEPS, THUMBNAIL, COLUMNS = 50, 128, 10


@dataclass(frozen=True)
class Generated:
    png: bytes
    correct: bool
    tokens: bytes
    tokens_per_pass: float
    computed_steps: float  # the mean over the CFG branches

    @property
    def image(self) -> Image.Image:
        return Image.open(io.BytesIO(self.png))


def generate_all(settings: list[str], count: int) -> list[Generated]:
    torch.set_num_threads(1)
    torch.compiler.reset()
    (ar, dit, vae), generated = load_stages(settings, "ar", "dit", "vae"), []
    task: Any = open_model(None).tasks["images"]
    frame, sampling = (
        task.sizes.frame(task.sizes.default),
        Sampling(task.defaults["temperature"], task.defaults["top_p"]),
    )
    for seed, (scene, prompt) in enumerate(itertools.islice(judge.unseen(), count)):
        request, passes = ImageRequest(prompt, frame, STEPS, 1.5, seed, sampling), ar.engine.passes
        prior = ar.run_alone(request)[0]
        job = dit.open(ar2diffusion(prior, request))
        dit.start(job)
        while job.done < job.total:
            dit.step([job])
        png = vae.run_alone(DecodeRequest(job.outputs[-1], frame, request.encoding))[0].data
        rate, computed = (
            len(prior.generated) / (ar.engine.passes - passes),
            STEPS - statistics.mean(map(len, job.skipped)),
        )
        generated.append(
            Generated(png, judge.shows(Image.open(io.BytesIO(png)), scene), prior.generated.tobytes(), rate, computed)
        )
    return generated


def similarity(pair: tuple[Generated, Generated]) -> tuple[float, float]:
    """Returns the PSNR, capped at 60 dB for equal images, and the SSIM."""
    a, b = (np.asarray(each.image, np.float32) / 255 for each in pair)
    return float(-10 * np.log10(max(np.square(a - b).mean(), 1e-6))), float(
        structural_similarity(a, b, channel_axis=2, data_range=1)
    )


def contact_sheet(rows: dict[str, list[Generated]]) -> Image.Image:
    """Builds a grid of the first prompts' images, with a row for each variant."""
    pitch = THUMBNAIL + 4
    sheet = Image.new("RGB", (COLUMNS * pitch, len(rows) * (pitch + 18)), (205, 205, 205))
    for row, (name, generated) in enumerate(rows.items()):
        ImageDraw.Draw(sheet).text((4, row * (pitch + 18) + 2), name, "black", font_size=13)
        for column, each in enumerate(generated[:COLUMNS]):
            sheet.paste(each.image.resize((THUMBNAIL, THUMBNAIL)), (column * pitch + 2, row * (pitch + 18) + 20))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--only", nargs="+", choices=list(VARIANTS), default=list(VARIANTS))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--sheet", type=Path)
    args = parser.parse_args()
    names = list(dict.fromkeys(["exact", *args.only]))
    show("device", gpu=nvidia_smi("name") or "CPU", prompts=args.count)
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        results = dict(
            zip(names, pool.map(generate_all, map(VARIANTS.get, names), itertools.repeat(args.count)), strict=True)
        )
        if args.sheet:
            contact_sheet(results).save(args.sheet, optimize=True)
        for name, generated in results.items():
            pairs = list(zip(generated, results["exact"], strict=True))
            psnr, ssim = np.mean(list(pool.map(similarity, pairs, chunksize=20)), axis=0).tolist()
            show(
                name,
                right_percent=100 * sum(each.correct for each in generated) / len(generated),
                psnr=psnr,
                ssim=ssim,
                same_tokens_percent=100 * sum(a.tokens == b.tokens for a, b in pairs) / len(generated),
                computed_steps=statistics.fmean(each.computed_steps for each in generated),
                tokens_per_pass=statistics.harmonic_mean([each.tokens_per_pass for each in generated]),
            )


if __name__ == "__main__":
    main()
