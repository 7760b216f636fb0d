"""Stops a stage that was given a GPU which torch cannot use, and says why. It never falls back to the CPU."""

import os
import re
from pathlib import Path

import torch

from stages.errors import BadSetup

DRIVER_FILE = Path("/proc/driver/nvidia/version")  # the kernel module's, which a container sees too
OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}  # by CUDA's major version


def require_cuda() -> None:
    if torch.cuda.is_available():
        return
    driver, cuda = _driver_version(), torch.version.cuda
    oldest = OLDEST_DRIVERS.get(int(cuda.split(".")[0]), 0) if cuda else 0
    if cuda is None:
        remedy = "install a CUDA build of torch"
    elif driver is None:
        remedy = "install the NVIDIA driver, or start the container with --gpus all"
    elif int(driver.split(".")[0]) < oldest:
        remedy = f"install driver {oldest} or later, or a build of torch for an older CUDA"
    else:
        remedy = (
            "check that the container has the GPU (--gpus all), that LD_LIBRARY_PATH has the driver's libraries "
            f"(/usr/local/nvidia/lib64 on GKE), and that CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')} "
            "names a GPU"
        )
    raise BadSetup(
        f"this stage was given a GPU that torch cannot use (NVIDIA driver: {driver or 'none found'}; "
        f"torch {torch.__version__}, built for {f'CUDA {cuda}' if cuda else 'no CUDA'}): {remedy}; "
        "or set num_gpus=0 to serve from the CPU"
    )


def _driver_version() -> str | None:
    found = re.search(r" (\d{3,}\.[\d.]+) ", DRIVER_FILE.read_text()) if DRIVER_FILE.is_file() else None
    return found[1] if found else None
