"""Tries each config that unpacked vLLM-Omni wheels ship for our families, on tiny checkpoints and with no Ray.

python -m benchmarks.omni_configs FOLDER...
"""

import argparse
import collections
import logging
import re
import tempfile
from pathlib import Path

import torch

from stages.errors import BadSetup
from tests.support.models import tiny_glm, tiny_speech
from tests.support.models.mot_stages import BAGEL, LANCE
from tests.support.servers.in_process import serve_in_process
from training.tiny_qwen import build_pipeline

FAMILY = re.compile(r"glm_image|qwen_image|bagel|lance|qwen3_tts")
IMAGE = "/v1/images/generations", {"prompt": "a cat", "size": "64x64", "num_inference_steps": 2}
SPEECH = "/v1/audio/speech", {"input": "Hello."}
CHAT = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello?"}], "max_tokens": 4}


def checkpoints(folder: Path) -> dict[str, dict[str, str]]:
    """Saves tiny checkpoints, and returns the server arguments that select each family's."""
    tiny_glm.save_checkpoint(folder / "glm")
    build_pipeline().save_pretrained(folder / "qwen")
    tiny_speech.save_qwen3_aligner(folder / "aligner")
    models = {"glm_image": folder / "glm", "qwen_image": folder / "qwen", "bagel": BAGEL, "lance": LANCE}
    speech = {"model": str(tiny_speech.save_qwen3_tts(folder / "tts")), "aligner": str(folder / "aligner")}
    return {family: {"model": str(model)} for family, model in models.items()} | {"qwen3_tts": speech}


def attempt(file: Path, family: str, args: dict[str, str]) -> tuple[str, str]:
    requests = [SPEECH] if family == "qwen3_tts" else [IMAGE, *[CHAT] * (family in ("bagel", "lance"))]
    try:
        with serve_in_process(config=str(file), **args) as client:
            replies = [client.post(route, json=fields) for route, fields in requests]
    except BadSetup as error:
        return "refused", str(error)
    failures = [reply.text for reply in replies if reply.status_code != 200]
    return "FAILED" if failures else "answered", " ".join(failures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--verbose", action="store_true", help="show what each file maps to")
    options, counts = parser.parse_args(), collections.Counter[str]()
    torch.set_num_threads(1)
    logging.getLogger("ray.serve").setLevel(logging.INFO if options.verbose else logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = checkpoints(Path(scratch))
        for folder in options.folders:
            for file in sorted(folder.rglob("*.yaml")):
                if family := FAMILY.search(name := str(file.relative_to(folder))):
                    outcome, why = attempt(file, family[0], arguments[family[0]])
                    counts[outcome] += 1
                    print(f"{outcome:9} {folder.name}/{name} {why}", flush=True)
    print(f"{counts.total()} files:", ", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    raise SystemExit(bool(counts["FAILED"] or not counts))


if __name__ == "__main__":
    main()
