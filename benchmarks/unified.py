"""Times BAGEL and Lance over HTTP with random weights, each row optimised and then with enforce_eager.

python -m benchmarks.unified
python -m benchmarks.unified --rows lance_image --no-eager --repeats 7
python -m benchmarks.unified --tiny

The image rows serve no videos, so they need neither PyAV nor SQLAlchemy.
"""

import argparse
import importlib.util
import statistics
import time
from typing import Any

import httpx
import numpy as np

from benchmarks.common import load_stages, nvidia_smi
from stages.families import open_model
from stages.models import bagel, lance
from stages.models.lance.sizes import STRIDE
from stages.mot.flow import grid_of
from stages.mot.messages import Grid
from stages.sizes import Size
from tests.support.measuring import PROMPT, show
from tests.support.paths import GOLDEN
from tests.support.servers.ray_serve import serving

ROWS = ("bagel_image", "bagel_cache", "lance_image", "lance_video")
# A server is started for each key, and runs the rows whose names begin with it.
LANCE = {"lance_image": lance.IMAGE, "lance_video": lance.VIDEO}
RELEASED = {"bagel": next(iter(bagel.OUTLINES))} | {row: f"{lance.RELEASED}/{folder}" for row, folder in LANCE.items()}
TINY = {"bagel": GOLDEN / "bagel/checkpoint"} | {row: GOLDEN / "lance/checkpoint" / each for row, each in LANCE.items()}
STEPS, SHIFT, GUIDED_ABOVE = 30, 3.5, 0.4  # Lance's defaults


def decoder_flops(config: dict[str, Any], grid: Grid) -> float:
    """Returns the FLOPs of one video's matmuls and attention, counting only its latent tokens."""
    tokens, width = int(np.prod(grid)), config["hidden_size"]
    kv_width = width * config["num_key_value_heads"] / config["num_attention_heads"]
    weights = width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
    even = np.linspace(1, 0, STEPS + 1)[:-1]
    passes = STEPS + (SHIFT * even / (1 + (SHIFT - 1) * even) > GUIDED_ABOVE).sum()
    return float(passes * config["num_hidden_layers"] * (2 * tokens * weights + 4 * tokens**2 * width))


class Cases:
    """Has a method for each row of the results, which returns its figures."""

    def __init__(self, client: httpx.Client, settings: list[str], args: argparse.Namespace) -> None:
        self.client, self.settings, self.args = client, settings, args
        self.scale = 8 if args.tiny else 1

    def time_image(self, side: int, prompt: str = PROMPT, **fields: Any) -> tuple[float, dict[str, Any]]:
        body = {"prompt": prompt, "size": str(Size(side // self.scale, side // self.scale)), "seed": 1, **fields}
        began = time.perf_counter()
        reply = self.client.post("/v1/images/generations", json=body).raise_for_status().json()
        return time.perf_counter() - began, reply["metrics"]

    def time_small_image(self, steps: int) -> dict[str, Any]:
        """Times prompts of lengths that the server has not seen, and then a length that it has."""
        fields: dict[str, Any] = {"num_inference_steps": steps, "quality": "lossless"}
        first, _ = self.time_image(512, **fields)
        new = [self.time_image(512, PROMPT + " 7" * (count + 1), **fields) for count in range(self.args.repeats)]
        again = [self.time_image(512, seed=seed, **fields) for seed in range(self.args.repeats)]
        return {
            "first_request_s": first,
            "new_prompt_length_s": statistics.median(seconds for seconds, _ in new),
            "slowest_new_s": max(seconds for seconds, _ in new),
            "known_prompt_length_s": statistics.median(seconds for seconds, _ in again),
            "stages_when_new": new[-1][1]["stage_durations"],
        }

    def bagel_image(self) -> dict[str, Any]:
        return self.time_small_image(20)

    def lance_image(self) -> dict[str, Any]:
        return self.time_small_image(STEPS)

    def bagel_cache(self) -> dict[str, Any]:
        self.time_image(1024, num_inference_steps=2)
        (whole, _), (cached, metrics) = self.time_image(1024, quality="lossless"), self.time_image(1024)
        return {"whole_s": whole, "cached_s": cached, "times": whole / cached, "skipped": metrics["skipped_steps"]}

    def time_video(self, size: Size, frames: int, **fields: Any) -> tuple[float, dict[str, Any]]:
        """Without PyAV the job fails after denoising, and the time is measured up to that point."""
        began, body = time.perf_counter(), {"prompt": PROMPT, "size": str(size), "num_frames": frames, **fields}
        job = self.client.post("/v1/videos", json=body).raise_for_status().json()
        while job["status"] not in ("completed", "failed"):
            time.sleep(0.05)
            job = self.client.get(f"/v1/videos/{job['id']}").raise_for_status().json()
        if job["status"] == "failed" and (importlib.util.find_spec("av") or job["progress"] < 90):
            raise RuntimeError(job["error"])
        return time.perf_counter() - began, job

    def lance_video(self) -> dict[str, Any]:
        size, frames = (Size(96, 48), 9) if self.args.tiny else (Size(848, 480), 49)
        grid = grid_of(size, (frames - 1) // STRIDE + 1)
        self.time_video(size, STRIDE + 1, num_inference_steps=1)
        seconds, job = self.time_video(size, frames)
        stages = job["stage_durations"]
        if job["status"] == "failed":
            stages = {"mot_video": seconds, "vae, in this process and without MP4": (more := self.decoding_s(grid))}
            seconds += more
        model = open_model(self.settings[0].removeprefix("model="), dummy=True)
        flops = decoder_flops(model.checkpoint.read(f"{lance.VIDEO}/llm_config.json"), grid) / 1e12
        rates = {"tflop_s": flops / seconds, "tflop_s_in_decoder": flops / stages["mot_video"]}
        return {"seconds": seconds, **rates, "stages": stages}

    def decoding_s(self, grid: Grid) -> float:
        (vae,) = load_stages(self.settings, "vae")
        latents = vae.runtime.tensor(np.random.default_rng(0).standard_normal((*grid, len(vae.mean)), np.float32))
        for count in (3, len(latents)):  # the first round is a warm-up, in which cuDNN plans the convolutions
            began = time.perf_counter()
            for piece in vae.decode_chunks(latents[:count]):
                piece.cpu()
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-eager", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="a dry run, at the sizes of the tests' checkpoints")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="arguments as for the server")
    args = parser.parse_args()
    for prefix, model in (TINY if args.tiny else RELEASED).items():
        rows = [row for row in args.rows if row.startswith(prefix)]
        for eager in [False, True][: 2 - args.no_eager] if rows else ():
            settings = [f"model={model}", "load_format=dummy", f"enforce_eager={eager}", *args.set]
            settings += ["config=bagel_fast"] * ("bagel_cache" in rows)
            with serving(*settings) as server, httpx.Client(base_url=server.url, timeout=3600) as client:
                show("start", gpu=nvidia_smi("name") or "CPU", seconds=server.start_s, settings=settings)
                try:
                    for row in rows:
                        show(f"{row}, {'eager' if eager else 'tuned'}", **getattr(Cases(client, settings, args), row)())
                except Exception:
                    print(server.log.read_text()[-6000:])
                    raise


if __name__ == "__main__":
    main()
