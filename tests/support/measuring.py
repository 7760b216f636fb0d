"""The request that benchmarks and GPU tests measure, and how they print their figures."""

import json
from typing import Any

from stages.messages import ImageRequest, Sampling
from stages.sizes import Frame, Size

PROMPT = 'A harbour at dawn, with a sign that reads "Fresh fish"'


def usual_request(side: int, steps: int = 50) -> ImageRequest:
    return ImageRequest(PROMPT, Frame(Size(side, side), Size(side, side)), steps, 1.5, 0, Sampling(0.9, 0.75))


def show(name: str, **figures: Any) -> None:
    rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in figures.items()}
    print(f"{name}: {json.dumps(rounded)}", flush=True)
