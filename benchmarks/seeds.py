"""Checks batch invariance: how many seeded requests give the same bytes batched as alone, with random weights.

python -m benchmarks.seeds images --set config=fast
python -m benchmarks.seeds speech --model Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice --set aligner=none
python -m benchmarks.seeds chat --model ByteDance-Seed/BAGEL-7B-MoT --restart
"""

import argparse
import asyncio
import hashlib
import json
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import httpx

from benchmarks.common import arguments, nvidia_smi
from stages.checkpoint import ROOT
from stages.families import open_model
from tests.support.measuring import PROMPT, show
from tests.support.servers.ray_serve import serving

ROUTES = {"images": "/v1/images/generations", "speech": "/v1/audio/speech", "chat": "/v1/chat/completions"}


def fields(args: argparse.Namespace, seed: int) -> dict[str, Any]:
    """Prompts and lengths differ, so that requests run at many batch sizes and positions in the batch."""
    prompt = "a " * seed + PROMPT
    if args.task == "images":
        size = f"{args.side}x{args.side}"
        return {"prompt": prompt, "size": size, "num_inference_steps": args.steps, "response_format": "file"}
    if args.task == "speech":
        return {"input": prompt, "max_new_tokens": 60 + seed, "response_format": "pcm"}
    messages = [{"role": "user", "content": prompt}]
    return {"messages": messages, "temperature": 1, "top_p": 0.9, "max_tokens": 256 + 3 * seed, "ignore_eos": True}


def with_full_vocabulary(model: str, folder: Path) -> str:
    """Gives every token a text. BAGEL's bundled tokenizer has only bytes, which would hide most sampled tokens."""
    source = open_model(model, dummy=True).checkpoint.path(ROOT)
    if not (source / "llm_config.json").is_file() or (source / "tokenizer.json").is_file():
        return model
    shutil.copytree(source, folder)
    size = json.loads((folder / "llm_config.json").read_text())["vocab_size"] - 8  # the stage adds control tokens
    vocabulary = json.loads((folder / "vocab.json").read_text())
    vocabulary |= {f"[{index}]": index for index in range(len(vocabulary), size)}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    return str(folder)


async def digests(args: argparse.Namespace, url: str, *, together: bool) -> list[str]:
    async with httpx.AsyncClient(base_url=url, timeout=3600) as client:

        async def send(seed: int, after_s: float = 0) -> str:
            await asyncio.sleep(after_s)
            reply = await client.post(ROUTES[args.task], json=fields(args, seed) | {"seed": seed})
            if reply.is_error:
                raise RuntimeError(reply.text)
            content = json.dumps(reply.json()["choices"]).encode() if args.task == "chat" else reply.content
            return hashlib.sha256(content).hexdigest()

        if together:
            return await asyncio.gather(*(send(seed, 0.03 * seed) for seed in range(args.count)))
        return [await send(seed) for seed in range(args.count)]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("task", choices=ROUTES)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--restart", action="store_true", help="also compare with a server that compiles afresh")
    args, results = parser.parse_args(), dict[str, list[str]]()
    for rounds in [("alone", "together"), ("restarted",)][: 1 + args.restart]:
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache),
            serving(
                f"model={with_full_vocabulary(args.model, Path(cache, 'model'))}", "load_format=dummy", *args.set
            ) as server,
        ):
            for name in rounds:
                began = time.perf_counter()
                results[name] = asyncio.run(digests(args, server.url, together=name != "alone"))
                same = sum(one == other for one, other in zip(results[name], results["alone"], strict=True))
                figures = {"same_as_alone": same, "distinct": len(set(results[name])), "of": args.count}
                where = {"gpu": nvidia_smi("name") or "none", "model": args.model, "settings": args.set}
                show(name, **figures, seconds=time.perf_counter() - began, **where)


if __name__ == "__main__":
    main()
