"""Whether a stage's engine can run as configured. Imports no torch, so the builder can ask before anything starts."""

import importlib.metadata
import importlib.util
import sys

from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.errors import BadSetup

BUILTIN_ONLY = ("quantization", "enable_cpu_offload")
BUILTIN_TYPES = ("llama", "mistral", "qwen2", "qwen3")
FIXED_ROTARY = ("default", "linear", "llama3", "yarn")  # the others change as a sequence grows


def check_options(options: StageOptions) -> None:
    if options.engine == "vllm":
        _check_vllm(options)
    elif is_causal_lm(options.checkpoint):
        _check_builtin(options.checkpoint)


def is_causal_lm(checkpoint: Checkpoint) -> bool:
    names = checkpoint.read("config.json", required=False).get("architectures") or ()
    return any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def _check_builtin(checkpoint: Checkpoint) -> None:
    """Refuses what `LlamaDecoder` would compute wrongly."""
    config = checkpoint.read("config.json")
    kind = config.get("model_type")
    rotary = config.get("rope_parameters") or config.get("rope_scaling") or {}
    scaling = rotary.get("rope_type", rotary.get("type", "default"))
    if kind not in BUILTIN_TYPES:
        lacks = f"model type {kind!r} (it has {', '.join(BUILTIN_TYPES)})"
    elif config.get("sliding_window", 4096) if kind == "mistral" else config.get("use_sliding_window"):
        lacks = "sliding-window attention"
    elif scaling not in FIXED_ROTARY:
        lacks = f"rotary scaling {scaling!r}"
    elif config.get("quantization_config"):
        lacks = "quantised checkpoints"
    else:
        return
    raise BadSetup(f"model: the built-in engine has no support for {lacks}; for {checkpoint.source}, try engine=vllm")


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
