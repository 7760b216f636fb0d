"""Reads models from single files in their original layouts, through diffusers' converters."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.loaders import single_file_utils as converters
from diffusers.models.model_loading_utils import load_gguf_checkpoint
from safetensors.torch import load_file
from torch import nn

from stages.checkpoint import Checkpoint, refuse_scales
from stages.errors import BadSetup
from stages.execution.runtime import Runtime
from stages.models.generic import facts
from stages.models.generic.loading.errors import explained, quiet
from stages.models.generic.loading.layout import Component, Layout

# How the keys begin in a file that holds more than a denoiser.
VAE_KEYS = ("first_stage_model.", "vae.")
ENCODER_KEYS = ("cond_stage_model.", "conditioner.", "text_encoders.")
EXPERT_FILE = re.compile(r"(high|low)[-_]?noise", re.IGNORECASE)  # Wan 2.2's, which have Wan 2.1's keys
# Empty tensors by which an SD or SDXL fine-tune says how it was trained, and what they mean for its scheduler.
SCHEDULER_MARKS: dict[str, dict[str, Any]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True},
}


def on_base(file: Checkpoint, base: Checkpoint | None) -> Checkpoint:
    """The base model, with the file as the source of the components that it holds. As in diffusers, the file does not
    get the base model's safety checker."""
    header = read_header(file)
    base = base or Checkpoint.find(_infer_base(file, header), dummy=file.dummy)
    layout = Layout.read(dataclasses.replace(base, dummy=True))
    if len(layout.denoisers) > 1 or EXPERT_FILE.search(file.files[0]):
        raise BadSetup(
            f"model: {file.files[0]} can be only one of this model's denoisers; set model to the base model, and name "
            "a file for each of transformer and transformer_2 in components"
        )
    held = [name for name in layout.models if _holds(header, name, layout)]
    if any(key.startswith(ENCODER_KEYS) for key in header) and not any("encoder" in name for name in held):
        raise BadSetup(
            f"model: diffusers cannot read the text encoder in {file.files[0]}; to serve only its denoiser, set "
            f"model={base.source} and name the file in components"
        )
    left_out = [(name, None) for name in ("safety_checker", "feature_extractor") if name in layout.components]
    return dataclasses.replace(base, parts=(*((name, file) for name in held), *left_out))


def read_header(file: Checkpoint) -> dict[str, torch.Tensor]:
    """The file's tensors, on the meta device."""
    [name] = file.files
    with explained(name):
        if name.endswith(".gguf"):
            tensors = importlib.import_module("gguf").GGUFReader(file.file(name)).tensors
            shapes = {each.name: tuple(map(int, reversed(each.shape))) for each in tensors}
        else:
            shapes = file.shapes(name)
    refuse_scales(name, shapes)
    return {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}


def marked_scheduler(scheduler: Any, denoiser: Component) -> Any:
    """The scheduler with the settings that the denoiser's file asks for. Euler's stands in for one that lacks them."""
    file = denoiser.file
    header = read_header(file) if file and file.files[0].endswith(".safetensors") else {}
    changes = {key: value for mark, own in SCHEDULER_MARKS.items() if mark in header for key, value in own.items()}
    if not changes:
        return scheduler
    has_settings = changes.keys() <= inspect.signature(type(scheduler)).parameters.keys()
    kind = type(scheduler) if has_settings else diffusers.EulerDiscreteScheduler
    return kind.from_config(scheduler.config, **changes)


def read_model(component: Component, runtime: Runtime) -> nn.Module:
    kind, file = component.kind, component.file
    assert file is not None
    path, config = file.file(*file.files), component.checkpoint.path(component.folder)
    stored = load_gguf_checkpoint(path) if path.suffix == ".gguf" else load_file(path)
    refuse_scales(path.name, stored)
    with quiet():
        model: nn.Module = _convert(kind, stored, path, {"config": str(config), "torch_dtype": runtime.dtype})
    if missing := [name for name, values in model.state_dict().items() if values.is_meta]:
        raise BadSetup(f"model: {path.name} lacks {len(missing)} weights of a {kind.__name__}, such as {missing[0]}")
    return model


def _convert(kind: Any, stored: dict[str, Any], path: Path, options: dict[str, Any]) -> Any:
    if hasattr(kind, "from_single_file"):
        if path.suffix == ".gguf":
            options["quantization_config"] = diffusers.GGUFQuantizationConfig(compute_dtype=options["torch_dtype"])
        return kind.from_single_file(stored, local_files_only=True, **options)
    if converters.is_clip_model_in_single_file(kind, stored):
        return converters.create_diffusers_clip_model_from_ldm(kind, stored, **options)
    if kind is transformers.T5EncoderModel and converters.is_t5_in_single_file(stored):
        return converters.create_diffusers_t5_model_from_checkpoint(kind, stored, **options)
    if issubclass(kind, transformers.PreTrainedModel) and path.suffix != ".gguf":  # a file with transformers' own names
        config, dtype = kind.config_class.from_pretrained(options["config"]), options["torch_dtype"]
        model, found = kind.from_pretrained(
            None, config=config, state_dict=stored, dtype=dtype, use_kernels=False, output_loading_info=True
        )
        if not found["missing_keys"]:
            return model
    raise BadSetup(f"model: diffusers cannot read a {kind.__name__} from {path.name}")


def _infer_base(file: Checkpoint, header: dict[str, torch.Tensor]) -> str:
    """diffusers takes any file that it does not recognise for Stable Diffusion 1."""
    with explained(file.files[0]):
        model_type = converters.infer_diffusers_model_type(header)
    if model_type == "v1" and converters.CHECKPOINT_KEY_NAMES["inpainting"] not in header:
        raise BadSetup(f"model: diffusers does not recognise the model in {file.files[0]}; name it in base_model")
    return str(converters.DIFFUSERS_DEFAULT_PIPELINE_PATHS[model_type]["pretrained_model_name_or_path"])


def _holds(header: dict[str, torch.Tensor], name: str, layout: Layout) -> bool:
    kind = layout.components[name].kind
    if name == "vae":
        return any(key.startswith(VAE_KEYS) for key in header)
    if facts.DENOISER_NAMES.search(name):
        return name == layout.denoiser
    is_t5 = kind is transformers.T5EncoderModel and converters.is_t5_in_single_file(header)
    return bool(is_t5 or converters.is_clip_model_in_single_file(kind, header))
