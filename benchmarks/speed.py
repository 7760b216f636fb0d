"""Times GLM-Image over HTTP, then stock diffusers on the same GPU, both with random weights.

python -m benchmarks.speed
python -m benchmarks.speed --no-stock --set config=fast
python -m benchmarks.speed --no-stock --clients 0 --cap-gb 24 --set config=small_card
"""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import httpx

from benchmarks.common import arguments, nvidia_smi, settings_of
from stages.contract import StageOptions
from stages.families import open_model
from tests.support.measuring import PROMPT, show
from tests.support.servers.ray_serve import serving

STAGES = ("ar", "dit", "vae")


def used_gb() -> float:
    return float(nvidia_smi("memory.used") or 0) * 2**20 / 1e9


@contextlib.contextmanager
def watching_memory() -> Iterator[list[float]]:
    """Samples the GPU memory in use, in GB above the level at the start."""
    samples, stop, before = [0.0], threading.Event(), used_gb()

    def watch() -> None:
        while not stop.wait(0.25):
            samples.append(used_gb() - before)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        stop.set()


def reserve_gpu_memory(free_gb: float) -> Any:
    """Returns a tensor that leaves only `free_gb` of GPU memory to other processes while it is alive."""
    import torch

    return torch.empty(torch.cuda.mem_get_info()[0] - int(free_gb * 1e9), dtype=torch.uint8, device="cuda")


async def under_load(generate: Callable[[int], Awaitable[Any]], clients: int, images: int) -> tuple[float, float]:
    """Returns the seconds per image until every client's first request is done, and in the steady state.

    Each client sends its next request when the last returns. The steady state is timed from the second reply.
    """
    replies, seeds, began = asyncio.Queue[tuple[int, float]](), itertools.count(), time.perf_counter()

    async def client() -> None:
        for seed in seeds:
            await generate(seed)
            replies.put_nowait((seed, time.perf_counter() - began))

    done: dict[int, float] = {}
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(client()) for _ in range(clients)]
        while len(done) < images + 2 or not done.keys() >= set(range(clients)):
            done.update([await replies.get()])
        for task in tasks:
            task.cancel()
    times = sorted(done.values())
    show("replies", at_s=[round(each, 1) for each in times])
    return max(done[seed] for seed in range(clients)) / clients, (times[images + 1] - times[1]) / images


async def time_server(args: argparse.Namespace, url: str) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=3600) as client:

        async def generate(seed: int, **changes: Any) -> dict[str, float]:
            body = {"prompt": PROMPT, "size": f"{args.side}x{args.side}", "num_inference_steps": args.steps}
            body |= {"guidance_scale": 1.5, "seed": seed, **changes}
            began = time.perf_counter()
            metrics = (await client.post("/v1/images/generations", json=body)).raise_for_status().json()["metrics"]
            total, stages = time.perf_counter() - began, {stage: metrics["stage_durations"][stage] for stage in STAGES}
            outside = 100 * (1 - sum(stages.values()) / total)
            return {"total": total, **stages, "outside_percent": outside, "skipped_steps": metrics["skipped_steps"]}

        alone = [await generate(seed) for seed in range(args.repeats)]
        for figures in alone:
            show("one request", **figures)
        for name in ("a new size and glyph length", "the same again"):
            show(name, **await generate(0, prompt='a door marked "No. 7"', size="160x96", num_inference_steps=4))
        if args.clients:
            at_once, steady = await under_load(generate, args.clients, args.images)
            denoiser = statistics.median(figures["dit"] for figures in alone)
            show(f"{args.clients} at once", seconds_an_image=at_once, times_the_denoiser=at_once / denoiser)
            show(f"{args.clients} clients, steady", seconds_an_image=steady, images=args.images)


def time_diffusers(args: argparse.Namespace) -> None:
    """Times diffusers' own pipeline, with the faster attention backend for each of its AR and DiT phases."""
    import torch
    from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, GlmImagePipeline, GlmImageTransformer2DModel
    from transformers import ByT5Tokenizer, GlmImageForConditionalGeneration, GlmImageProcessor, T5EncoderModel

    from stages.execution.runtime import Runtime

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
    runtime.synchronize()
    ar = time.perf_counter() - began
    torch.backends.cuda.enable_cudnn_sdp(True)
    denoise(prior, 1)
    began = time.perf_counter()
    denoise(prior, args.steps)
    rest = time.perf_counter() - began
    show("stock diffusers", total=ar + rest, ar=ar, dit_and_vae=rest)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--images", type=int, default=48, help="to time in the steady state")
    parser.add_argument("--cap-gb", type=float, help="leave the server only this much GPU memory")
    parser.add_argument("--no-stock", action="store_true")
    args = parser.parse_args()
    held = reserve_gpu_memory(args.cap_gb) if args.cap_gb else None
    with watching_memory() as memory, serving(*settings_of(args)) as server:
        show("start", gpu=nvidia_smi("name") or "CPU", seconds=server.start_s, settings=args.set)
        try:
            asyncio.run(time_server(args, server.url))
        except Exception:
            print(server.log.read_text()[-4000:])
            raise
        show("memory", peak_gb=max(memory))
    del held
    if not args.no_stock:
        time_diffusers(args)


if __name__ == "__main__":
    main()
