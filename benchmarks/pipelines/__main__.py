"""Times diffusers pipelines over HTTP, then stock diffusers on the same GPU, both with the same random weights.

python -m benchmarks.pipelines klein z-image sdxl flux-fast flux wan

The servers of one command start together, and are timed one at a time. Each then ends, which frees its GPU memory.
"""

import argparse
import contextlib
import gc
import io
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
from PIL import Image

from benchmarks.common import nvidia_smi
from benchmarks.pipelines import outlines
from stages.contract import StageOptions
from stages.execution.runtime import Runtime
from stages.families import open_model
from tests.support.measuring import PROMPT, show
from tests.support.servers.ray_serve import serving

OTHER_SIZE = "832x1216"
VIDEO_STEPS = (2, 6)  # the difference between the two leaves the time of the steps alone


@dataclass(frozen=True)
class Case:
    outline: outlines.Outline
    arguments: dict[str, Any]
    settings: tuple[str, ...] = ()
    output_format: str | None = "png"  # None for a video
    repeats: int = 5
    clients: int = 0


SQUARE = {"width": 1024, "height": 1024}
FLUX = SQUARE | {"num_inference_steps": 50}
CASES = {
    "flux": Case(outlines.flux, FLUX, repeats=2),
    "flux-fast": Case(outlines.flux, FLUX, ("config=fast",), repeats=3),
    "z-image": Case(outlines.z_image, SQUARE | {"num_inference_steps": 9, "guidance_scale": 0}),
    "klein": Case(
        outlines.klein, SQUARE | {"num_inference_steps": 4, "guidance_scale": 1}, ("colocate=auto",), "jpeg", 9, 8
    ),
    "sdxl": Case(outlines.sdxl, SQUARE | {"num_inference_steps": 30}, repeats=3),
    "wan": Case(outlines.wan, {"width": 832, "height": 480, "num_frames": 81}, output_format=None),
}


def psnr(first: Image.Image, second: Image.Image) -> float:
    error = np.mean((np.asarray(first, float) - np.asarray(second, float)) ** 2)
    return float(10 * np.log10(255**2 / max(error, 1e-9)))


def time_images(name: str, case: Case, client: httpx.Client) -> dict[str, Image.Image]:
    """Returns the image of seed 0, by the name of its configuration."""

    def generate(**changes: Any) -> tuple[float, httpx.Response]:
        fields = {key: value for key, value in case.arguments.items() if key not in SQUARE or "size" not in changes}
        body = {"prompt": PROMPT, "seed": 0, "output_format": case.output_format, **fields, **changes}
        began = time.perf_counter()
        reply = client.post("/v1/images/generations", json={"response_format": "file"} | body)
        return time.perf_counter() - began, reply.raise_for_status()

    (first_s, first), later = generate(), [generate() for _ in range(case.repeats)]
    seconds = statistics.median(each for each, _ in later)
    stages = generate(response_format="b64_json")[1].json()["metrics"]["stage_durations"]
    show(name, seconds=seconds, first_s=first_s, same_bytes=first.content == later[-1][1].content, **stages)
    (first_s, other), (second_s, again) = (generate(size=OTHER_SIZE, prompt=PROMPT[:20]) for _ in range(2))
    per_pixel = first_s / seconds * 1024**2 / np.prod([*map(int, OTHER_SIZE.split("x"))])
    same = other.content == again.content
    show(f"{name} at {OTHER_SIZE}", first_s=first_s, second_s=second_s, first_per_pixel=per_pixel, same_bytes=same)
    if case.clients:
        time_load(name, case.clients, generate)
    replies = {name: first}
    if "config=fast" in case.settings:
        replies[f"{name} with no step cache"] = generate(quality="lossless")[1]
    return {key: Image.open(io.BytesIO(reply.content)) for key, reply in replies.items()}


def time_load(name: str, clients: int, generate: Callable[[], Any], seconds: float = 8) -> None:
    """nvidia-smi gives the share of the time in which any kernel ran."""
    stop, replies, busy = threading.Event(), list[float](), list[float]()

    def client() -> None:
        while not stop.is_set():
            generate()
            replies.append(time.perf_counter())

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        time.sleep(seconds / 4)
        began = time.perf_counter()
        while time.perf_counter() < began + seconds:
            busy.append(float(nvidia_smi("utilization.gpu") or 0))
            time.sleep(0.1)
        steady = [each for each in replies if each > began]
        stop.set()
        for each in running:
            each.result()
    show(f"{name}, {clients} clients", seconds_an_image=float(np.diff(steady).mean()), busy=statistics.mean(busy))


def time_video_step(name: str, seconds_for: Callable[[int], float]) -> None:
    few, _, many = VIDEO_STEPS[0], seconds_for(VIDEO_STEPS[0]), VIDEO_STEPS[1]
    show(name, step_s=(seconds_for(many) - seconds_for(few)) / (many - few))


def time_server(name: str, case: Case, url: str) -> dict[str, Image.Image]:
    with httpx.Client(base_url=url, timeout=600) as client:
        if case.output_format:
            return time_images(name, case, client)

        def denoising_s(steps: int) -> float:
            body = {"prompt": PROMPT, "seed": 0, "num_inference_steps": steps, **case.arguments}
            stages = json.loads(
                client.post("/v1/videos/sync", json=body).raise_for_status().headers["x-stage-durations"]
            )
            show(f"{name} in {steps} steps", **stages)
            return float(stages["dit"])

        time_video_step(name, denoising_s)
        return {}


def time_stock(name: str, case: Case, folder: Path) -> Image.Image | None:
    """An image's time ends with its file, as the server's does."""
    checkpoint = open_model(str(folder), dummy=True).checkpoint
    runtime, (kind, parts) = (
        Runtime(StageOptions(checkpoint, gpu=torch.cuda.is_available())),
        outlines.build(case.outline),
    )
    models = {key: runtime.load(type(part), key) for key, part in parts.items() if isinstance(part, torch.nn.Module)}
    pipeline = kind(**parts | models)
    pipeline.set_progress_bar_config(disable=True)
    file = io.BytesIO()

    def generate(**changes: Any) -> float:
        began = time.perf_counter()
        output = pipeline(prompt=PROMPT, generator=torch.Generator().manual_seed(0), **case.arguments | changes)
        if case.output_format:
            file.seek(0)
            output.images[0].save(file, case.output_format, **{"quality": 100} if case.output_format == "jpeg" else {})
        runtime.synchronize()
        return time.perf_counter() - began

    if not case.output_format:
        time_video_step(f"{name}, stock", lambda steps: generate(num_inference_steps=steps, output_type="latent"))
        return None
    generate(num_inference_steps=2)
    show(f"{name}, stock", seconds=min(generate() for _ in range(case.repeats // 2)))
    return Image.open(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=CASES)
    parser.add_argument("--no-stock", action="store_true")
    args = parser.parse_args()
    cases, images = {name: CASES[name] for name in args.names}, dict[str, Image.Image]()
    with tempfile.TemporaryDirectory() as root:
        folders = {name: outlines.save_outline(case.outline, Path(root, name)) for name, case in cases.items()}
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(cases)) as pool:
            running = {name: stack.enter_context(contextlib.ExitStack()) for name in cases}

            def start(name: str) -> Any:
                arguments = (f"model={folders[name]}", "load_format=dummy", *cases[name].settings)
                return running[name].enter_context(serving(*arguments))

            for name, server in zip(cases, list(pool.map(start, cases)), strict=True):
                show(f"{name}, start", gpu=nvidia_smi("name") or "CPU", seconds=server.start_s)
                try:
                    images |= time_server(name, cases[name], server.url)
                except httpx.HTTPError:
                    print(server.log.read_text()[-4000:])
                running[name].close()
        for name, case in cases.items():
            if not args.no_stock and "config=fast" not in case.settings:
                stock = time_stock(name, case, folders[name])
                for key in (key for key in images if key.startswith(name) and stock):
                    show(f"{key}, against stock", psnr=psnr(images[key], stock))  # type: ignore[arg-type]
                gc.collect()
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
