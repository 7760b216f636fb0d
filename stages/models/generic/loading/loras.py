"""Reads LoRA files in the namings that diffusers reads, into an adapter for each model that they change."""

import inspect
import json
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from stages.errors import BadRequest, BadSetup
from stages.models.generic.loading.errors import explained, quiet
from stages.weights.lora import Adapter, build_adapter
from stages.weights.names import MAX_RANK, PREFIX, Names, Scaling, adapter_config, check_pairs

# What follows a layer's name in a key. diffusers' converters put `.alpha` after either.
MATRIX = r"[._]lora(?:_linear_layer)?[._](?P<matrix>A|B|down|up)(?:\.\w+)?\.(?:weight|bias)"
KEY = re.compile(rf"(?P<layer>.+?)(?:{MATRIX}(?:\.alpha)?|\.alpha)")
# diffusers would drop DoRA's scales and apply the rest.
OTHER_ADAPTERS = {"DoRA": "dora_scale|lora_magnitude", "LoKr": "lokr_", "LoHa": "hada_"}
# From the names that converters give to attention layers, and those in the models, to one spelling.
SPELLINGS = [(r"^text_model[._]|\.processor", ""), (r"to_out\.0$", "to_out"), (r"(q|k|v|out)_proj$", r"to_\1")]
# How kohya's and OneTrainer's files, and ComfyUI's, begin the keys of a text encoder, and those of a second CLIP.
ENCODER_PREFIX = re.compile(r"^(lora_te\d?_|text_encoders\.\w+\.transformer\.)")
SECOND_CLIP = ("lora_te2_", "text_encoders.clip_g.")
LAYERS = (nn.Linear, nn.Conv2d, nn.Conv3d)
log = logging.getLogger(__name__)


def weight_shapes(model: nn.Module) -> Names:
    """A quantised layer stores its weight packed, in another shape."""
    shapes = {name: tuple(values.shape) for name, values in model.state_dict().items()}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            shapes[f"{name}.weight"] = layer.out_features, layer.in_features
    return Names(shapes)


class Layer(NamedTuple):
    name: str
    inputs: int  # of a convolution, times the size of its kernel
    outputs: int


Layers = Mapping[str, Layer]  # one model's, by the spelling that a LoRA's keys are brought to


def adaptable_layers(model: nn.Module) -> Layers:
    """Call this before quantisation or fusion has replaced any."""
    return {
        _spelling(name): Layer(name, *_sizes(each)) for name, each in model.named_modules() if isinstance(each, LAYERS)
    }


def read_loras(
    paths: Mapping[str, str], pipeline: Any, models: Mapping[str, Layers], denoiser: str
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


def _read(file: Path, pipeline: Any, models: Mapping[str, Layers], denoiser: str, target: str) -> dict[str, Adapter]:
    """What the file has for the main `denoiser` goes to the model `target`."""
    stored = load_file(file)

    def locate(key: str) -> tuple[str, Layer, str]:
        """The model, the layer and the part of its LoRA. A key that names no model is for the denoiser."""
        named, _, rest = key.partition(".")
        model = named if named in models and named != denoiser else target
        if not (found := KEY.fullmatch(rest if named in models else PREFIX.sub("", key))):
            raise BadRequest(key, "is no part of a LoRA")
        if (layer := models[model].get(_spelling(found["layer"]))) is None:
            raise BadRequest(key, f"{model} has no such layer, so the LoRA may be for another model")
        if key.endswith((".alpha", ".bias")):
            return model, layer, key.rpartition(".")[2]
        return model, layer, "down" if found["matrix"] in ("A", "down") else "up"

    for kind, pattern in OTHER_ADAPTERS.items():
        if other := next(filter(re.compile(pattern).search, stored), None):
            raise BadRequest(other, f"is part of a {kind}, and only LoRAs are supported")
    try:
        places = {key: locate(key) for key in stored}
    except BadRequest:  # the file has the names of the model's original code
        # diffusers' converters would drop a T5's layers, and in some namings a CLIP's too.
        renamed = {key: name for key in stored if (name := _encoder_key(key, models))}
        encoders = {name: stored.pop(key) for key, name in renamed.items()}
        stored = (stored and _converted(file, stored, pipeline)) | encoders
        places = {key: locate(key) for key in stored}
    if not places:
        raise BadRequest(file.name, "has no LoRA for this model")
    tensors: dict[str, dict[str, Tensor]] = {}
    for key, (model, layer, part) in places.items():
        _check_tensor(key, stored[key], part, layer)
        tensors.setdefault(model, {})[f"{layer.name}:{part}"] = stored[key].clone()
    config, adapters = json.loads(adapter_config(file) or "{}"), {}
    for model, own in tensors.items():
        check_pairs({name: values.shape for name, values in own.items()})
        prefix = f"{denoiser if model == target else model}."
        settings = {name.removeprefix(prefix): config[name] for name in config if "." not in name.removeprefix(prefix)}
        adapters[model] = build_adapter(own, Scaling.of(settings))
    return adapters


def _encoder_key(key: str, models: Mapping[str, Layers]) -> str | None:
    """The key under the name of its text encoder. Trainers number FLUX.1's T5 as 2 or 3, so the layer decides."""
    encoders = sorted(name for name in models if name.startswith("text_encoder"))
    if key.partition(".")[0] in encoders:
        return key
    if (rest := ENCODER_PREFIX.sub("", key)) == key or not (found := KEY.fullmatch(rest)):
        return None
    owners = [name for name in encoders if _spelling(found["layer"]) in models[name]]
    return f"{owners[-1 if key.startswith(SECOND_CLIP) else 0]}.{rest}" if owners else None


@torch.enable_grad()
def _converted(file: Path, stored: dict[str, Tensor], pipeline: Any) -> dict[str, Tensor]:
    """The tensors under diffusers' names, with any alphas among them.

    diffusers drops what it cannot convert. To find that, a zero is added to each tensor and traced by autograd.
    """
    if not hasattr(pipeline, "lora_state_dict"):
        return stored
    options: dict[str, Any] = {"unet_config": pipeline.unet.config} if getattr(pipeline, "unet", None) else {}
    if "return_alphas" in inspect.signature(pipeline.lora_state_dict).parameters:
        options["return_alphas"] = True
    zeros = {key: torch.zeros((), requires_grad=True) for key, values in stored.items() if values.ndim and values.any()}
    with quiet():
        result = pipeline.lora_state_dict(stored | {key: stored[key] + zero for key, zero in zeros.items()}, **options)
    state, alphas = result if isinstance(result, tuple) else (result, None)
    if traced := [values.sum() for values in state.values() if values.requires_grad]:
        torch.autograd.backward(traced)
    if dropped := [key for key, zero in zeros.items() if zero.grad is None and not key.endswith(".alpha")]:
        log.warning("diffusers leaves out %d tensors of the LoRA %s, such as %r", len(dropped), file, dropped[0][:200])
    return {name: torch.as_tensor(values).detach() for name, values in {**state, **(alphas or {})}.items()}


def _sizes(layer: Any) -> tuple[int, int]:
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return layer.in_channels * math.prod(layer.kernel_size), layer.out_channels


def _spelling(layer: str) -> str:
    for pattern, replacement in SPELLINGS:
        layer = re.sub(pattern, replacement, layer)
    return layer.replace(".", "_")


def _check_tensor(key: str, values: Tensor, part: str, layer: Layer) -> None:
    _, inputs, outputs = layer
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
