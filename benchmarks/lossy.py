"""Times Qwen-Image over HTTP under lossy settings, and measures its denoiser's error against the default settings.

python -m benchmarks.lossy --set config=fast
"""

import argparse
import gc
import time
from dataclasses import replace
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from benchmarks.common import arguments, load_stages, nvidia_smi, settings_of
from stages.models.qwen_image.flow import DenoiseRequest
from tests.support.measuring import PROMPT, show, usual_request
from tests.support.servers.ray_serve import serving

CFG_SCALE = 4.0


def time_server(args: argparse.Namespace) -> None:
    body = {"prompt": PROMPT, "negative_prompt": " ", "true_cfg_scale": CFG_SCALE}
    body |= {"size": f"{args.side}x{args.side}", "num_inference_steps": args.steps}
    with serving(*settings_of(args)) as server, httpx.Client(base_url=server.url, timeout=3600) as client:
        show("start", gpu=nvidia_smi("name") or "CPU", seconds=server.start_s, settings=args.set)
        for seed in range(args.repeats):
            began = time.perf_counter()
            reply = client.post("/v1/images/generations", json=body | {"seed": seed}).raise_for_status().json()
            show("one request", total=time.perf_counter() - began, **reply["metrics"]["stage_durations"])


def final_latents(stage: Any, args: argparse.Namespace, *, step_cache: bool) -> NDArray[np.float32]:
    """Denoises one seed, on random text embeddings."""
    width = stage.dit.model.config.joint_attention_dim
    texts = [np.random.default_rng(tokens).standard_normal((tokens, width), np.float32) for tokens in (21, 6)]
    request = replace(usual_request(args.side, args.steps), guidance=CFG_SCALE, lossless=not step_cache)
    return np.asarray(stage.run_alone(DenoiseRequest(request, texts))[0].values)


def measure_error(args: argparse.Namespace) -> None:
    [stage] = load_stages(settings_of(args), "dit")
    lossy = {cache: final_latents(stage, args, step_cache=cache) for cache in (True, False)}
    del stage
    gc.collect()
    [stage] = load_stages([f"model={args.model}", "load_format=dummy"], "dit")
    exact = final_latents(stage, args, step_cache=False)
    for cache, latents in lossy.items():
        error = np.linalg.norm(latents - exact) / np.linalg.norm(exact)
        show("error of the final latents", step_cache=cache, percent=100 * float(error))


def main() -> None:
    parser = arguments(__doc__, "Qwen/Qwen-Image")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--only", choices=["time", "error"])
    args = parser.parse_args()
    if args.only != "error":
        time_server(args)
    if args.only != "time":
        measure_error(args)


if __name__ == "__main__":
    main()
