"""Times GLM-Image over HTTP, then stock diffusers on the same card, both with random weights.

python -m benchmarks.speed
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx

from benchmarks.server import serving
from stages.contract import StageOptions
from stages.families import open_model

PROMPT = 'A harbour at dawn, with a sign that reads "Fresh fish"'
STAGES = ("ar", "dit", "vae")


def nvidia_smi(field: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", "--id=0"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


@contextlib.contextmanager
def watching_memory() -> Iterator[list[float]]:
    """Samples of the card's used memory, in GB."""
    samples, stop = [0.0], threading.Event()

    def watch() -> None:
        while not stop.wait(0.1):
            samples.append(float(nvidia_smi("memory.used") or 0) * 2**20 / 1e9)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        stop.set()


def show(name: str, **figures: Any) -> None:
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
    print(f"{name}: {json.dumps(rounded)}", flush=True)


def ours(args: argparse.Namespace) -> None:
    with serving(f"model={args.model}", "load_format=dummy", *args.set) as server, httpx.Client(timeout=3600) as client:

        def draw(seed: int, **changes: Any) -> dict[str, float]:
            body = {"prompt": PROMPT, "size": f"{args.side}x{args.side}", "num_inference_steps": args.steps}
            body |= {"guidance_scale": 1.5, "seed": seed, **changes}
            began = time.perf_counter()
            reply = client.post(f"{server.url}/v1/images/generations", json=body).raise_for_status().json()
            total, durations = time.perf_counter() - began, reply["metrics"]["stage_durations"]
            stages = {stage: durations[stage] for stage in STAGES}
            return {"total": total, **stages, "outside_percent": 100 * (1 - sum(stages.values()) / total)}

        show("start", card=nvidia_smi("name") or "CPU", seconds=server.start_s)
        with watching_memory() as memory:
            alone = [draw(seed) for seed in range(args.repeats)]
            for figures in alone:
                show("one request", **figures)
            if args.clients:
                began = time.perf_counter()
                with ThreadPoolExecutor(args.clients) as pool:
                    list(pool.map(draw, range(args.clients)))
                each = (time.perf_counter() - began) / args.clients
                denoiser = statistics.median(figures["dit"] for figures in alone)
                show(f"{args.clients} at once", seconds_an_image=each, times_the_denoiser=each / denoiser)
        show("memory", peak_gb=max(memory))
        for name in ("a new size and glyph length", "the same again"):
            show(name, **draw(0, prompt='a door marked "No. 7"', size="416x352", num_inference_steps=4))


def stock(args: argparse.Namespace) -> None:
    """diffusers' pipeline, unchanged but for its faster attention back end in each half."""
    import torch
    from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, GlmImagePipeline, GlmImageTransformer2DModel
    from transformers import ByT5Tokenizer, GlmImageForConditionalGeneration, GlmImageProcessor, T5EncoderModel

    from stages.runtime import Runtime

    checkpoint = open_model(args.model, dummy=True).checkpoint
    runtime = Runtime(StageOptions(checkpoint, gpu=torch.cuda.is_available()))
    pipeline = GlmImagePipeline(
        tokenizer=ByT5Tokenizer(),
        processor=GlmImageProcessor.from_pretrained(checkpoint.path("processor")),
        text_encoder=runtime.load(T5EncoderModel, "text_encoder"),
        vision_language_encoder=runtime.load(GlmImageForConditionalGeneration, "vision_language_encoder"),
        vae=runtime.load(AutoencoderKL, "vae"),
        transformer=runtime.load(GlmImageTransformer2DModel, "transformer"),
        scheduler=FlowMatchEulerDiscreteScheduler.from_config(checkpoint.read("scheduler/scheduler_config.json")),
    )
    pipeline.set_progress_bar_config(disable=True)
    encoder, codes = pipeline.vision_language_encoder, pipeline.transformer.config.prior_vq_quantizer_codebook_size
    # Random weights would sample ids that the denoiser's table lacks.
    encoder.generation_config.suppress_tokens = list(range(codes, encoder.lm_head.out_features))

    def denoise(prior: torch.Tensor, steps: int) -> None:
        pipeline(PROMPT, height=args.side, width=args.side, num_inference_steps=steps, prior_token_ids=prior)

    torch.backends.cuda.enable_cudnn_sdp(False)
    encoder.generate(runtime.tensor([[1, 2, 3]]), max_new_tokens=4)
    began = time.perf_counter()
    prior = pipeline.generate_prior_tokens(PROMPT, args.side, args.side)[0]
    runtime.wait()
    ar = time.perf_counter() - began
    torch.backends.cuda.enable_cudnn_sdp(True)
    denoise(prior, 1)
    began = time.perf_counter()
    denoise(prior, args.steps)
    rest = time.perf_counter() - began
    show("stock diffusers", total=ar + rest, ar=ar, dit_and_vae=rest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="zai-org/GLM-Image", help="only its configs are read")
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="more arguments for the server")
    parser.add_argument("--no-stock", action="store_true")
    args = parser.parse_args()
    ours(args)
    if not args.no_stock:
        stock(args)


if __name__ == "__main__":
    main()
