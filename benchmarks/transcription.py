"""Measures transcription over HTTP, with WAV files, beside transformers in the same run.

python -m benchmarks.transcription                              # large-v3-turbo with random weights; needs no network
python -m benchmarks.transcription --model openai/whisper-base  # released weights, on speech from Piper

With random weights each window gets 100 tokens for every 30 s, and the voice detector lets all of the noise through.
transformers gets the same samples from memory, in batches of whole windows, with its log-mel on the same device.
"""

import argparse
import asyncio
import io
import math
import statistics
import tempfile
import time
import wave as wav
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import torch
from transformers import GenerationConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration
from transformers.utils import logging as transformers_logging

from benchmarks.common import nvidia_smi
from stages.checkpoint import ROOT
from stages.contract import StageOptions
from stages.execution.runtime import Runtime
from stages.families import open_model
from stages.models.whisper.model_info import ModelInfo
from stages.requests.speech import Wave
from stages.requests.transcription import SAMPLE_RATE, WINDOW_S
from tests.support.measuring import show
from tests.support.models.whisper_stages import STORY, TURBO, narrow_outline, noise, speech
from tests.support.servers.ray_serve import serving

CLIP_S, TOKENS_PER_WINDOW = 5, 100


def tokens_for(wave: Wave) -> int:
    return math.ceil(TOKENS_PER_WINDOW * min(1, len(wave) / SAMPLE_RATE / WINDOW_S))


def wav_file(wave: Wave) -> bytes:
    with wav.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((wave.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return buffer.getvalue()


class Server:
    name = "stagegraph"

    def __init__(self, url: str, *, dummy: bool, clients: int) -> None:
        self.url, self.dummy, self.clients = f"{url}/v1/audio/transcriptions", dummy, clients
        self.last_metrics: dict[str, Any] = {}

    def run(self, waves: Sequence[Wave]) -> tuple[float, int]:
        """Returns the seconds that all of them took, and the tokens that were sampled."""
        return asyncio.run(self._run([(wav_file(wave), tokens_for(wave)) for wave in waves]))

    async def _run(self, files: Sequence[tuple[bytes, int]]) -> tuple[float, int]:
        connector, timeout = aiohttp.TCPConnector(limit=self.clients), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            began = time.perf_counter()
            counts = await asyncio.gather(*(self._send(session, *file) for file in files))
            return time.perf_counter() - began, sum(counts)

    async def _send(self, session: aiohttp.ClientSession, file: bytes, tokens: int) -> int:
        fixed = {"max_tokens": str(tokens), "ignore_eos": "true", "vad_filter": "false"} if self.dummy else {}
        form = aiohttp.FormData({"language": "en", "return_stage_metrics": "true", **fixed})
        form.add_field("file", file, filename="audio.wav", content_type="audio/wav")
        async with session.post(self.url, data=form) as reply:
            if reply.status != 200:
                raise RuntimeError(await reply.text())
            self.last_metrics = (await reply.json())["metrics"]
            return sampled_tokens(self.last_metrics)


def sampled_tokens(metrics: dict[str, Any]) -> int:
    return sum(stage["num_tokens_out"] for stage in metrics["stage_metrics"].values())


class Transformers:
    name = "transformers"

    def __init__(self, name: str, *, dummy: bool, batch: int) -> None:
        checkpoint, self.dummy, self.batch = open_model(name, dummy=dummy).checkpoint, dummy, batch
        self.runtime = Runtime(StageOptions(checkpoint, gpu=torch.cuda.is_available()))
        self.model, info = self.runtime.load(WhisperForConditionalGeneration, ROOT), ModelInfo.read(checkpoint)
        self.extractor = WhisperFeatureExtractor(feature_size=info.config["num_mel_bins"])
        self.options = {"language": "en", "task": "transcribe"} if info.multilingual else {}
        self.end, vocabulary = info.vocabulary.end, info.vocabulary
        if dummy:  # an outline has only what our stages read
            self.model.generation_config = GenerationConfig(
                **{key: value for key, value in info.config.items() if "token" in key or "timestamp" in key},
                is_multilingual=True,
                lang_to_id={"<|en|>": vocabulary.languages["en"]},
                task_to_id={"transcribe": vocabulary.transcribe},
                no_timestamps_token_id=vocabulary.no_timestamps,
            )

    def run(self, waves: Sequence[Wave]) -> tuple[float, int]:
        began, size = time.perf_counter(), WINDOW_S * SAMPLE_RATE
        windows = [wave[start : start + size] for wave in waves for start in range(0, len(wave), size)]
        count = sum(self._generate(windows[first : first + self.batch]) for first in range(0, len(windows), self.batch))
        return time.perf_counter() - began, count

    def _generate(self, windows: list[Wave]) -> int:
        """With no timestamps, which spares it their rules on the host."""
        device, tokens = self.runtime.device, tokens_for(windows[0])
        features = self.extractor(windows, sampling_rate=SAMPLE_RATE, return_tensors="pt", device=device.type)
        fixed = {"min_new_tokens": tokens, "max_new_tokens": tokens} if self.dummy else {}
        inputs = features.input_features.to(device, self.runtime.dtype)
        ids = self.model.generate(inputs, force_unique_generate_call=True, **self.options, **fixed).cpu()
        return int((ids[:, 2 + len(self.options) :] != self.end).sum())


def compare(name: str, engines: Sequence[Server | Transformers], waves: Sequence[Wave], repeats: int) -> None:
    """They take turns, so that a change in the machine's speed affects both."""
    rounds = [[engine.run(waves) for engine in engines] for _ in range(repeats)]
    audio_s = sum(map(len, waves)) / SAMPLE_RATE
    for engine, results in zip(engines, zip(*rounds, strict=True), strict=True):
        times = [seconds for seconds, _ in results]
        median = statistics.median(times)
        figures = {"median_ms": 1000 * median, "worst_ms": 1000 * max(times), "times_real_time": audio_s / median}
        figures |= engine.last_metrics["stage_durations"] if isinstance(engine, Server) else {}
        show(f"{name}, {engine.name}", **figures, tokens_per_30_s=results[-1][1] * WINDOW_S / audio_s)


def measure(engines: Sequence[Server | Transformers], source: Wave, args: argparse.Namespace) -> None:
    def audio(seconds: int, offset_s: int = 0) -> Wave:
        return np.resize(np.roll(source, -offset_s * SAMPLE_RATE), seconds * SAMPLE_RATE)

    for engine in engines:
        engine.run([audio(CLIP_S)])
    compare(f"a clip of {CLIP_S} s", engines, [audio(CLIP_S)], args.clips)
    files = [audio(WINDOW_S, offset_s) for offset_s in range(args.files)]
    compare(f"{args.files} files of {WINDOW_S} s, {args.clients} at once", engines, files, args.repeats)
    compare(f"one file of {args.minutes} minutes", engines, [audio(60 * args.minutes)], args.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    gpu = torch.cuda.is_available()
    parser.add_argument("--model", help="a Whisper model's folder or id")
    parser.add_argument("--tiny", action="store_true", help="two narrow layers, to check that the benchmark runs")
    parser.add_argument("--clips", type=int, default=21 if gpu else 5, help="short clips, one after another")
    parser.add_argument("--files", type=int, default=256 if gpu else 8)
    parser.add_argument("--clients", type=int, default=64 if gpu else 8, help="also the batch size of transformers")
    parser.add_argument("--minutes", type=int, default=30 if gpu else 4, help="of the long file")
    parser.add_argument("--repeats", type=int, default=3 if gpu else 1)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="arguments as for the server")
    args = parser.parse_args()
    transformers_logging.set_verbosity_error()
    show("machine", gpu=nvidia_smi("name") or "none", threads=torch.get_num_threads())
    with tempfile.TemporaryDirectory() as folder:
        dummy = args.model is None
        model = args.model or (str(narrow_outline(Path(folder))) if args.tiny else TURBO)
        source = noise(47) if dummy else speech(*STORY)[0]
        with serving(f"model={model}", *["load_format=dummy"] * dummy, *args.set) as server:
            ours = Server(server.url, dummy=dummy, clients=args.clients)
            measure([ours, Transformers(model, dummy=dummy, batch=args.clients)], source, args)


if __name__ == "__main__":
    main()
