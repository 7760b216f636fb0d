"""What the benchmarks share: the request that they time, and how they report."""

import json
import subprocess
from typing import Any

from stages.messages import ImageRequest, Sampling
from stages.sizes import Frame, Size

PROMPT = 'A harbour at dawn, with a sign that reads "Fresh fish"'
RELEASED = "zai-org/GLM-Image"


def usual_request(side: int, steps: int = 50) -> ImageRequest:
    return ImageRequest(PROMPT, Frame(Size(side, side), Size(side, side)), steps, 1.5, 0, Sampling(0.9, 0.75))


def nvidia_smi(field: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits", "--id=0"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return ""


def show(name: str, **figures: Any) -> None:
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
    print(f"{name}: {json.dumps(rounded)}", flush=True)
