"""Reads a checkpoint's index: the pipeline's class, its components, and the stage that holds each one's weights.

Every class is looked up in diffusers or transformers. Nothing that the checkpoint names is imported from elsewhere.
"""

import importlib
import pkgutil
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import diffusers
import diffusers.pipelines.deprecated
import transformers
from torch import nn

from stages.checkpoint import Checkpoint
from stages.errors import BadSetup
from stages.models.generic import facts
from stages.models.generic.info import DIT, INDEX_FILES, TEXT_ENCODER, VAE
from stages.models.generic.loading import source

LIBRARIES = ("diffusers", "transformers")
PIPELINE_MODULES = {
    each.name: f"{package.__name__}.{each.name}"
    for package in (diffusers.pipelines.deprecated, diffusers.pipelines)
    for each in pkgutil.iter_modules(package.__path__)
    if each.ispkg
}
# Of the classes that have no weights, these kinds may be components.
HELPERS = re.compile(r"Tokenizer|Processor|FeatureExtractor|Scheduler|Guidance")
NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
ONLY_LIBRARIES = "only diffusers' and transformers' own classes are loaded"


@dataclass(frozen=True)
class Component:
    kind: Any  # its class
    folder: str

    @property
    def is_model(self) -> bool:
        return issubclass(self.kind, nn.Module)


@dataclass(frozen=True)
class Layout:
    kind: Any  # the pipeline's class
    components: Mapping[str, Component]
    settings: Mapping[str, Any]  # the index's plain values
    absent: frozenset[str]  # the components that the index sets to null

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Layout":
        index = next((found for name in INDEX_FILES if (found := checkpoint.read(name, required=False))), None)
        if index is None:
            raise BadSetup(f"model: {checkpoint.source} has no model_index.json, so it is not a diffusers pipeline")
        kind = _find_class("diffusers", index.get("_class_name"), "the pipeline")
        if not issubclass(kind, diffusers.DiffusionPipeline | diffusers.ModularPipeline):
            raise BadSetup(f"model: {kind.__name__} is not a pipeline")
        components, settings = {}, {}
        for name, value in index.items():
            if name.startswith("_"):
                continue
            if not _is_component(value):
                settings[name] = value
            elif component := _component(checkpoint, name, value):
                components[name] = component
        if issubclass(kind, diffusers.ModularPipeline):
            blocks = index.get("_blocks_class_name") or kind.default_blocks_name
            if not issubclass(_find_class("diffusers", blocks, "the blocks"), diffusers.ModularPipelineBlocks):
                raise BadSetup(f"model: {blocks} is not a class of pipeline blocks")
            settings["_blocks_class_name"] = blocks
        return cls(kind, components, settings, frozenset(index.keys() - components.keys() - settings.keys()))

    @property
    def is_modular(self) -> bool:
        return issubclass(self.kind, diffusers.ModularPipeline)

    @property
    def models(self) -> list[str]:
        return [name for name, component in self.components.items() if component.is_model]

    def stage_of(self, name: str) -> str:
        """Where a model's weights are, if the pipeline is split."""
        if facts.VAE_STAGE_NAMES.search(name):
            return VAE
        is_encoder = "encoder" in name or issubclass(self.components[name].kind, transformers.PreTrainedModel)
        return TEXT_ENCODER if is_encoder and not facts.DENOISER_NAMES.search(name) else DIT

    def unsplit_reason(self, kind: Any = None) -> str | None:
        """Why this pipeline, or another class on its components, must run whole and for one request at a time."""
        kind = kind or self.kind
        if self.is_modular:
            kind = getattr(diffusers, self.settings["_blocks_class_name"])
        if cause := source.shared_state(kind, self.models):
            return f"{kind.__name__} runs whole in one stage, one request at a time, since {cause}"
        return None


def _is_component(value: Any) -> bool:
    """An entry is `[library, class]`, and in a modular index there follows where to load it from."""
    if not isinstance(value, list) or len(value) not in (2, 3) or not all(isinstance(x, str | None) for x in value[:2]):
        return False
    return len(value) == 2 or isinstance(value[2], dict)


def _component(checkpoint: Checkpoint, name: str, entry: list[Any]) -> Component | None:
    """None for an optional component that the checkpoint leaves out."""
    names, origin = entry[:2], entry[2] if len(entry) == 3 else {}
    repository = origin.get("pretrained_model_name_or_path") or origin.get("repo")
    if None in names and repository:
        names = origin.get("type_hint") or names
    if None in names:
        return None
    folder = origin.get("subfolder") or name
    if not (NAME.fullmatch(name) and NAME.fullmatch(str(folder)) and len(names) == 2):
        raise BadSetup(f"model: the index of {checkpoint.source} has no valid entry for {name!r:.80}")
    kind = _find_class(names[0], names[1], name)
    is_model = issubclass(kind, diffusers.ModelMixin | transformers.PreTrainedModel)
    if not is_model and (issubclass(kind, nn.Module) or not any(HELPERS.search(c.__name__) for c in kind.__mro__)):
        raise BadSetup(f"model: {name} is a {kind.__name__}, which is not a class that a component can have")
    if not checkpoint.path(folder).is_dir():
        elsewhere = f"; components in another repository ({repository}) are not fetched" if repository else ""
        raise BadSetup(f"model: {checkpoint.source} has no folder {folder}{elsewhere}")
    if is_model:
        _check_model_files(checkpoint, folder)
    return Component(kind, folder)


def _find_class(library: Any, name: Any, role: str) -> Any:
    """A class that belongs to one pipeline, such as a safety checker, has that pipeline's folder as its library."""
    if not isinstance(name, str) or not isinstance(library, str):
        raise BadSetup(f"model: {role} is not named by a class, so it may be custom code; {ONLY_LIBRARIES}")
    if library in PIPELINE_MODULES:
        library = PIPELINE_MODULES[library]
    elif library not in LIBRARIES:
        raise BadSetup(f"model: {role} is {name!r:.80} from {library!r:.80}; {ONLY_LIBRARIES}")
    module = importlib.import_module(library)
    kind = getattr(module, facts.RENAMED_CLASSES.get(name, name), None) if NAME.fullmatch(name) else None
    if not isinstance(kind, type) or kind.__module__.partition(".")[0] not in LIBRARIES:
        raise BadSetup(f"model: {role} is {name!r:.80}, which the installed {library} does not have; {ONLY_LIBRARIES}")
    if type(kind).__name__ == "DummyObject":  # the libraries' placeholder for a class whose backend is missing
        packages = " ".join(
            each for each in getattr(kind, "_backends", ()) if each not in ("torch", "vision", *LIBRARIES)
        )
        raise BadSetup(f"model: {name} needs a package that is not installed; run: pip install {packages}")
    return kind


def _check_model_files(checkpoint: Checkpoint, folder: str) -> None:
    """Refuses whatever would make the libraries read a pickle, or fetch code or other weights."""
    where, config = f"{folder} of {checkpoint.source}", checkpoint.read(f"{folder}/config.json")
    if config.get("quantization_config"):
        raise BadSetup(f"model: {where} is saved quantised, which is not supported for diffusers pipelines")
    if _names_kernel(config) or "transformers_weights" in config:
        raise BadSetup(f"model: the config in {where} names a kernel or a weights file of its own; {ONLY_LIBRARIES}")
    if checkpoint.path(f"{folder}/adapter_config.json").exists():
        raise BadSetup(f"model: {where} holds a PEFT adapter; merge it into the weights")
    for index in checkpoint.path(folder).glob("*.safetensors.index.json"):
        shards = checkpoint.read(f"{folder}/{index.name}").get("weight_map", {}).values()
        if not all(re.fullmatch(r"[^/\\]+\.safetensors", str(shard)) for shard in shards):
            raise BadSetup(f"model: {index.name} in {where} may name only .safetensors files beside it")
    checkpoint.check_weights(folder)
    if not checkpoint.dummy and not checkpoint.weight_files(folder):
        raise BadSetup(f"model: {where} has no .safetensors weights; pickles and variants such as fp16 are not read")


def _names_kernel(config: Any) -> bool:
    """transformers takes a hub id for an attention implementation, and runs the code that it finds there."""
    items = config.items() if isinstance(config, dict) else ()
    return any(("_implementation" in key and "/" in str(value)) or _names_kernel(value) for key, value in items)
