"""Whether a stage's engine can run as configured. Imports no torch, so the builder can ask before anything starts."""

import importlib.metadata
import importlib.util
import sys

from stages.contract import StageOptions
from stages.errors import BadSetup
from stages.models import causal_lm

BUILTIN_ONLY = ("quantization", "enable_cpu_offload")


def check_options(options: StageOptions) -> None:
    if options.engine == "vllm":
        _check_vllm(options)
    elif causal_lm.recognises(options.checkpoint):
        causal_lm.check_builtin(options.checkpoint)


def _check_vllm(options: StageOptions) -> None:
    for name in BUILTIN_ONLY:
        if getattr(options, name):
            raise BadSetup(f"{name}: engine vllm cannot honour it; leave it out for this stage, or set engine: builtin")
    if importlib.util.find_spec("vllm") is None:
        raise BadSetup('engine: vllm is not installed; in the stagegraph checkout, run: pip install ".[vllm]"')
    if not options.gpu and _is_gpu_build():
        raise BadSetup(
            "engine: this stage is placed on the CPU, and the installed vLLM is built for GPUs; "
            "give the stage a GPU, install vLLM's CPU build, or set engine: builtin"
        )


def _is_gpu_build() -> bool:
    """vLLM tells its builds apart by their version, as in 0.32.0+cpu. On macOS there is only the CPU's."""
    try:
        return "cpu" not in importlib.metadata.version("vllm") and sys.platform != "darwin"
    except importlib.metadata.PackageNotFoundError:
        return False
