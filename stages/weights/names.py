"""Maps the tensor names of trainers and of LoRA files to a model's weights.

diffusers' LoRA converters need torch and whole state dicts. This works on single headers, so the ingress can use it.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open

from stages.errors import BadRequest

Shapes = Mapping[str, Sequence[int]]
PREFIX = re.compile(r"^(?:(?:transformer|unet|diffusion_model|base_model\.model)\.|lora_unet_)+")
LORA = re.compile(r"(.+)\.(?:(lora_A|lora_B|lora_down|lora_up|lora\.down|lora\.up)(?:\.\w+)?\.weight|alpha)")
LORA_FILES = ("adapter_model.safetensors", "pytorch_lora_weights.safetensors")
MAX_RANK = 1024


@dataclass(frozen=True)
class Scaling:
    """The PEFT settings that determine a LoRA's scale factor."""

    lora_alpha: float | None = None  # None means equal to the rank
    use_rslora: bool = False

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Scaling":
        config = {PREFIX.sub("", name): value for name, value in config.items()}
        for name in ("alpha_pattern", "use_dora"):
            if config.get(name):
                raise BadRequest(name, "is not supported")
        alpha = config.get("lora_alpha")
        if alpha is not None and not (type(alpha) in (int, float) and 0 <= alpha <= 1e6):
            raise BadRequest("lora_alpha", "must be a number from 0 to 1,000,000")
        return cls(alpha, bool(config.get("use_rslora")))

    @classmethod
    def stored_with(cls, file: Path) -> "Scaling":
        return cls.from_json(adapter_config(file) or "{}")

    @classmethod
    def from_json(cls, text: str | bytes) -> "Scaling":
        if not isinstance(config := json.loads(text), dict):
            raise ValueError("its adapter config is not a JSON object")
        return cls.of(config)

    def factor(self, rank: int) -> float:
        return 1.0 if self.lora_alpha is None else self.lora_alpha / (math.sqrt(rank) if self.use_rslora else rank)


def adapter_config(file: Path) -> str | bytes | None:
    """Reads the adapter's config from the file's metadata, as diffusers saves it, or from PEFT's file beside it."""
    with safe_open(file, "numpy") as stored:
        text: str | None = (stored.metadata() or {}).get("lora_adapter_metadata")
    if text is None and (beside := file.with_name("adapter_config.json")).is_file():
        return beside.read_bytes()
    return text


def lora_file(path: Path) -> Path:
    return next((path / name for name in LORA_FILES if (path / name).is_file()), path)


class Names:
    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        layers = [name.removesuffix(".weight") for name, shape in shapes.items() if len(shape) == 2]
        self.layers = {spelling: layer for layer in layers for spelling in (layer, layer.replace(".", "_"))}

    def resolve(self, given: str, shape: Sequence[int]) -> str:
        """Checks a tensor's shape, and returns its name in the checkpoint, or `layer:down`, `:up` or `:alpha`."""
        name = PREFIX.sub("", given).replace(".base_layer.", ".")
        wanted: Sequence[int | None]
        if name in self.shapes:
            wanted = self.shapes[name]
        elif (found := LORA.fullmatch(name)) and (layer := self.layers.get(found[1])):
            outputs, inputs = self.shapes[f"{layer}.weight"]
            part = "alpha" if found[2] is None else "down" if found[2].endswith(("A", "down")) else "up"
            name, wanted = f"{layer}:{part}", {"down": (None, inputs), "up": (outputs, None)}.get(part, ())
            shape = () if part == "alpha" and math.prod(shape) == 1 else shape
        else:
            raise BadRequest(given, "the denoiser has no such weight")
        fits = (1 <= size <= MAX_RANK if want is None else size == want for size, want in zip(shape, wanted))  # noqa: B905
        if len(shape) != len(wanted) or not all(fits):
            sizes = ", ".join(f"a rank up to {MAX_RANK}" if want is None else str(want) for want in wanted)
            raise BadRequest(given, f"must have the shape [{sizes}], got {list(shape)}")
        return name


def check_pairs(shapes: Shapes) -> None:
    """Checks that each adapted layer has both lora_A and lora_B, of the same rank."""
    for layer in sorted({name.partition(":")[0] for name in shapes if ":" in name}):
        down, up = (shapes.get(f"{layer}:{part}") for part in ("down", "up"))
        if down is None or up is None:
            raise BadRequest(layer, "its LoRA needs both lora_A and lora_B")
        if down[0] != up[1]:
            raise BadRequest(layer, f"its lora_A has rank {down[0]}, and its lora_B {up[1]}")
