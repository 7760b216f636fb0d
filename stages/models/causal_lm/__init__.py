"""Causal language models in transformers' layout: lm --text deltas--> client."""

import dataclasses
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from stages.checkpoint import ROOT, Checkpoint, overlaid
from stages.contract import TOKEN_SETTINGS, Model, Stages, StageSpec, TextTask
from stages.errors import BadSetup
from stages.outputs import Modality, Output
from stages.text_messages import TextRequest

NAME = "causal LM"
OUTLINES: dict[str, Path] = {}
# An answer's whole length is reserved at its start. This holds a full batch with 2,048 tokens and prompts of 512.
OPTIONS = {"kv_cache_tokens": 32 * (2048 + 512)}
STAGE = StageSpec("lm", "stages.models.causal_lm.stage:ChatStage", 1, TOKEN_SETTINGS, defaults=OPTIONS)
SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}  # OpenAI's values, unless the checkpoint has its own
BUILTIN_TYPES = ("llama", "mistral", "qwen2", "qwen3")
FIXED_ROTARY = ("default", "linear", "llama3", "yarn")  # the others change as a sequence grows


def recognises(checkpoint: Checkpoint) -> bool:
    names = checkpoint.read("config.json", required=False).get("architectures") or ()
    return any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def describe(checkpoint: Checkpoint) -> Model:
    checkpoint.check_weights(ROOT)
    tokenizer = checkpoint.read("tokenizer_config.json")
    if not tokenizer.get("chat_template") and not checkpoint.path("chat_template.jinja").is_file():
        raise BadSetup(f"model: {checkpoint.source} has no chat template; use the model's chat or instruct variant")
    generation = checkpoint.read("generation_config.json", required=False)
    defaults = overlaid(SAMPLING, generation)
    stage = dataclasses.replace(STAGE, weight=_gigabytes(checkpoint.read("config.json")))
    return Model(checkpoint, (stage,), text=TextTask(answer, defaults))


def _gigabytes(config: dict[str, Any]) -> float:
    """Of a dense decoder's weights in bfloat16, roughly. Placement compares it with the stages of other models."""
    config = config.get("text_config") or config
    width, layers, words = (config.get(key) or 0 for key in ("hidden_size", "num_hidden_layers", "vocab_size"))
    return max(1.0, 2e-9 * width * (12 * width * layers + words))


async def answer(request: TextRequest, stages: Stages) -> AsyncIterator[Output]:
    async for delta in stages.stream("lm", request):
        yield Output(Modality.TEXT, delta.text, delta.tokens, finish_reason=delta.finish_reason)


def check_builtin(checkpoint: Checkpoint) -> None:
    """Refuses what `decoder.py` would compute wrongly."""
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
