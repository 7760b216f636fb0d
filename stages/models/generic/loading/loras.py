"""Reads LoRA files in the namings that diffusers reads, into an adapter for each model that they change."""

import inspect
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from stages.errors import BadRequest, BadSetup
from stages.models.generic.loading.errors import explained, quiet
from stages.weights.lora import Adapter, build_adapter
from stages.weights.names import MAX_RANK, PREFIX, Names, Scaling, adapter_config, check_pairs

# What follows a layer's name in a key. diffusers' converters put `.alpha` after either.
MATRIX = r"[._]lora(?:_linear_layer)?[._](A|B|down|up)(?:\.\w+)?\.(weight|bias)"
KEY = re.compile(rf"(.+?)(?:{MATRIX}(\.alpha)?|(\.alpha))")
# diffusers would drop DoRA's scales and apply the rest.
OTHER_ADAPTERS = {"DoRA": "dora_scale|lora_magnitude", "LoKr": "lokr_", "LoHa": "hada_"}
# From the names that converters give to attention layers, and those in the models, to one spelling.
SPELLINGS = [(r"^text_model\.|\.processor", ""), (r"to_out\.0$", "to_out"), (r"(q|k|v|out)_proj$", r"to_\1")]
LAYERS = (nn.Linear, nn.Conv2d, nn.Conv3d)


def weight_shapes(model: nn.Module) -> Names:
    """A quantised layer stores its weight packed, in another shape."""
    shapes = {name: tuple(values.shape) for name, values in model.state_dict().items()}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            shapes[f"{name}.weight"] = layer.out_features, layer.in_features
    return Names(shapes)


def read_loras(
    paths: Mapping[str, str], pipeline: Any, models: Mapping[str, nn.Module], denoiser: str
) -> dict[str, dict[str, Adapter]]:
    """By LoRA and model. `NAME@MODEL` is a file for that denoiser, and is applied with `NAME` too."""
    found: dict[str, dict[str, Adapter]] = {}
    for name, path in paths.items():
        target = name.partition("@")[2] or denoiser
        with explained(path, f"loras.{name}"):
            try:
                if target not in models:
                    raise BadRequest(target, f"is not one of the pipeline's models, {', '.join(models)}")
                found[name] = _read(Path(path), pipeline, models, denoiser, target)
            except BadRequest as error:
                raise BadSetup(f"loras.{name}: {error}") from None
    for name, adapters in found.items():
        if "@" in name and (whole := name.partition("@")[0]) in found:
            if not adapters.keys().isdisjoint(found[whole]):
                raise BadSetup(f"loras.{name}: {whole} changes the same model already")
            found[whole] |= adapters
    return found


def _read(file: Path, pipeline: Any, models: Mapping[str, nn.Module], denoiser: str, target: str) -> dict[str, Adapter]:
    layers = {name: _layers(model) for name, model in models.items()}
    tensors: dict[str, dict[str, Tensor]] = {}
    for key, values in _converted(file, pipeline).items():
        owner, _, rest = key.partition(".")
        owner, rest = (owner, rest) if owner in models else (denoiser, PREFIX.sub("", key))
        owner = target if owner == denoiser else owner
        if not (found := KEY.fullmatch(rest)):
            raise BadRequest(key, "is no part of a LoRA")
        if (layer := layers[owner].get(_spelling(found[1]))) is None:
            raise BadRequest(key, f"{owner} has no such layer, so the LoRA may be for another model")
        part = "alpha" if found[4] or found[5] else "bias" if found[3] == "bias" else None
        part = part or ("down" if found[2] in ("A", "down") else "up")
        _check_tensor(key, values, part, models[owner].get_submodule(layer))
        tensors.setdefault(owner, {})[f"{layer}:{part}"] = values.clone()
    if not tensors:
        raise BadRequest(file.name, "has no LoRA for this model")
    config, adapters = json.loads(adapter_config(file) or "{}"), {}
    for owner, own in tensors.items():
        check_pairs({name: values.shape for name, values in own.items()})
        prefix = f"{denoiser if owner == target else owner}."
        settings = {name.removeprefix(prefix): config[name] for name in config if "." not in name.removeprefix(prefix)}
        adapters[owner] = build_adapter(own, Scaling.of(settings))
    return adapters


def _converted(file: Path, pipeline: Any) -> dict[str, Tensor]:
    """The file's tensors under diffusers' names, with any alphas among them."""
    stored = load_file(file)
    for kind, pattern in OTHER_ADAPTERS.items():
        if key := next(filter(re.compile(pattern).search, stored), None):
            raise BadRequest(key, f"is part of a {kind}, and only LoRAs are supported")
    if not hasattr(pipeline, "lora_state_dict"):
        return stored
    options: dict[str, Any] = {"unet_config": pipeline.unet.config} if getattr(pipeline, "unet", None) else {}
    if "return_alphas" in inspect.signature(pipeline.lora_state_dict).parameters:
        options["return_alphas"] = True
    with quiet():
        result = pipeline.lora_state_dict(stored, **options)
    state, alphas = result if isinstance(result, tuple) else (result, None)
    return {name: torch.as_tensor(values) for name, values in {**state, **(alphas or {})}.items()}


def _layers(model: nn.Module) -> dict[str, str]:
    return {_spelling(name): name for name, layer in model.named_modules() if isinstance(layer, LAYERS)}


def _spelling(layer: str) -> str:
    for pattern, replacement in SPELLINGS:
        layer = re.sub(pattern, replacement, layer)
    return layer.replace(".", "_")


def _check_tensor(key: str, values: Tensor, part: str, layer: Any) -> None:
    is_linear = isinstance(layer, nn.Linear)
    outputs = layer.out_features if is_linear else layer.out_channels
    inputs = layer.in_features if is_linear else layer.in_channels * math.prod(layer.kernel_size)
    rows, columns = (len(values), values[0].numel()) if values.ndim else (1, 1)
    fits = {
        "alpha": values.numel() == 1,
        "bias": values.shape == (outputs,),
        "down": values.ndim > 1 and rows <= MAX_RANK and columns == inputs,
        "up": values.ndim > 1 and rows == outputs and columns == values.shape[1],
    }
    if not fits[part]:
        sizes = f"a layer with {inputs} inputs and {outputs} outputs, at a rank up to {MAX_RANK}"
        raise BadRequest(key, f"has the shape {list(values.shape)}, which does not fit {sizes}")
    if not values.float().isfinite().all():
        raise BadRequest(key, "has values that are NaN or infinite")
