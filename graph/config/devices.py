"""This machine's NVIDIA GPUs, as far as CUDA_VISIBLE_DEVICES shows them."""

import itertools
import os
import subprocess
import sys
import warnings
from collections.abc import Sequence

from stages.errors import BadSetup

VISIBLE = "CUDA_VISIBLE_DEVICES"


def visible_gpus() -> list[str]:
    """Their ids, as that variable takes them."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (visible := os.environ.get(VISIBLE)) is None:
        return [str(index) for index in range(count)]
    names = (name.strip() for name in visible.split(","))
    return list(itertools.takewhile(lambda name: name not in ("", "-1", "NoDevFiles"), names))[:count]


def count_gpus() -> int:
    return len(visible_gpus())


def use_devices(devices: Sequence[int]) -> None:
    """Hides all other GPUs from this process and those that it starts. `devices` count among the visible ones."""
    visible = visible_gpus()
    if max(devices) >= len(visible):
        raise BadSetup(
            f"devices: names GPU {max(devices)}, and this machine shows {len(visible)} GPU(s), counted from 0"
        )
    os.environ[VISIBLE] = ",".join(visible[index] for index in sorted(set(devices)))


def use_devices_in_process(devices: Sequence[int]) -> None:
    """For stages that run in this process. CUDA reads the variable only once, which torch may have had it do."""
    if "torch" not in sys.modules:
        return use_devices(devices)
    warnings.warn(
        f"devices: torch is already loaded, so the stages run on its current GPU; set {VISIBLE} to choose another",
        stacklevel=3,
    )
