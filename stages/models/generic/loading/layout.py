"""Reads a checkpoint's index: the pipeline's class, its components, and the stage that holds each one's weights.

Every class is looked up in diffusers or transformers. Nothing that the checkpoint names is imported from elsewhere.
"""

import importlib.util
import pkgutil
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import diffusers
import diffusers.pipelines.deprecated
import transformers
from diffusers.pipelines import auto_pipeline
from torch import nn

from stages.checkpoint import ROOT, Checkpoint
from stages.errors import BadSetup
from stages.models.generic import facts
from stages.models.generic.info import DIT, INDEX_FILES, TEXT_ENCODER, VAE, Mode
from stages.models.generic.loading import source
from stages.models.generic.loading.errors import missing_package
from stages.models.generic.sources import CONTROLNET

LIBRARIES = ("diffusers", "transformers")
AUTO_CLASSES: Mapping[Mode, Any] = {
    "text": auto_pipeline.AUTO_TEXT2IMAGE_PIPELINES_MAPPING,
    "image": auto_pipeline.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING,
    "mask": auto_pipeline.AUTO_INPAINT_PIPELINES_MAPPING,
}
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
    part: str  # its name for `Runtime.load`
    checkpoint: Checkpoint  # that has its config, in `folder`
    folder: str
    file: Checkpoint | None = None  # a single file that has its weights in their original layout

    @property
    def is_model(self) -> bool:
        return issubclass(self.kind, nn.Module)

    @property
    def is_quantised(self) -> bool:
        is_gguf = self.file is not None and self.file.files[0].endswith(".gguf")
        return is_gguf or any(_quantizations(self.checkpoint.read(f"{self.folder}/config.json")))


@dataclass(frozen=True)
class Layout:
    kind: Any  # the pipeline's class
    components: Mapping[str, Component]
    settings: Mapping[str, Any]  # the index's plain values
    absent: frozenset[str]  # the components that the index or the config leaves out
    controlnets: Mapping[str, Component]

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> "Layout":
        indexes = [found for name in INDEX_FILES if (found := checkpoint.read(name, required=False))]
        if not indexes:
            raise BadSetup(f"model: {checkpoint.source} has no model_index.json, so it is not a diffusers pipeline")
        # Beside a modular index, the classic one may be meant for another library, and name a class of its own.
        index = max(indexes, key=lambda each: str(each.get("_class_name")) in dir(diffusers))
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
        absent, controlnets = frozenset(index.keys() - components.keys() - settings.keys()), {}
        for part, other in checkpoint.parts:
            if part.startswith(CONTROLNET):
                controlnets[part.removeprefix(CONTROLNET)] = _model_elsewhere(checkpoint, part, None)
            elif part not in (components if other else absent):
                raise BadSetup(f"components.{part}: {kind.__name__} has only {', '.join(components)}")
        return cls(kind, components, settings, absent, controlnets)

    @property
    def is_modular(self) -> bool:
        return issubclass(self.kind, diffusers.ModularPipeline)

    @property
    def models(self) -> list[str]:
        return [name for name, component in self.components.items() if component.is_model]

    @property
    def denoisers(self) -> list[str]:
        return [name for name in self.models if facts.DENOISER_NAMES.search(name)]

    @property
    def denoiser(self) -> str | None:
        """The one that takes weight updates, and the LoRAs that name no component."""
        return min(self.denoisers, key=len, default=None)

    def paired_classes(self, suffix: str = "") -> dict[Mode, Any]:
        """The classes that diffusers' auto pipelines list under this one's family, with the suffix on its name."""
        family = next((family for family, kind in AUTO_CLASSES["text"].items() if kind is self.kind), None)
        return {mode: kind for mode, table in AUTO_CLASSES.items() if (kind := table.get(f"{family}{suffix}"))}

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
    replaced = dict(checkpoint.parts)
    if None in names or (name in replaced and replaced[name] is None):
        return None
    folder = origin.get("subfolder") or name
    if not (NAME.fullmatch(name) and NAME.fullmatch(str(folder)) and len(names) == 2):
        raise BadSetup(f"model: the index of {checkpoint.source} has no valid entry for {name!r:.80}")
    kind = _find_class(names[0], names[1], name)
    is_model = issubclass(kind, diffusers.ModelMixin | transformers.PreTrainedModel)
    if not is_model and (issubclass(kind, nn.Module) or not any(HELPERS.search(c.__name__) for c in kind.__mro__)):
        raise BadSetup(f"model: {name} is a {kind.__name__}, which is not a class that a component can have")
    if (other := replaced.get(name)) and not is_model:
        raise BadSetup(f"components.{name}: only a model can be replaced, and this is a {kind.__name__}")
    if other and not other.files:
        return _model_elsewhere(checkpoint, name, kind)
    if not checkpoint.path(folder).is_dir():
        elsewhere = f"; components in another repository ({repository}) are not fetched" if repository else ""
        raise BadSetup(f"model: {checkpoint.source} has no folder {folder}{elsewhere}")
    if is_model:
        _check_config(checkpoint, folder)
    if is_model and not other:
        _check_weights(checkpoint, folder)
    return Component(kind, folder, checkpoint, folder, other)


def _model_elsewhere(checkpoint: Checkpoint, part: str, usual: Any) -> Component:
    """A model in a folder or a repository of its own. A diffusers model's config names its class."""
    other, folder = checkpoint.locate(part)
    name = other.read(f"{folder}/config.json").get("_class_name")
    kind = _find_class("diffusers", name, part) if name or usual is None else usual
    if not issubclass(kind, diffusers.ModelMixin | transformers.PreTrainedModel):
        raise BadSetup(f"model: {part} is a {kind.__name__}, which is not a model")
    _check_config(other, folder)
    _check_weights(other, folder)
    return Component(kind, part, other, folder)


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
        raise missing_package(name, packages)
    if name in facts.RUNS_WITH_TORCHVISION and not importlib.util.find_spec("torchvision"):
        raise missing_package(name, "torchvision")
    return kind


def _check_config(checkpoint: Checkpoint, folder: str) -> None:
    """Refuses whatever would make the libraries read a pickle, or fetch code or other weights."""
    where, config = _where(checkpoint, folder), checkpoint.read(f"{folder}/config.json")
    for quantization in _quantizations(config):
        if not isinstance(quantization, dict) or quantization.get("quant_method") != "bitsandbytes":
            raise BadSetup(f"model: {where} is saved quantised, and of such folders only bitsandbytes' are read")
        if not importlib.util.find_spec("bitsandbytes"):
            raise missing_package(where, "bitsandbytes")
    if _names_kernel(config) or config.keys() & {"transformers_weights", "configuration_files"}:
        raise BadSetup(f"model: the config in {where} names a kernel or further files; {ONLY_LIBRARIES}")
    if checkpoint.path(f"{folder}/adapter_config.json").exists():
        raise BadSetup(f"model: {where} holds a PEFT adapter; merge it into the weights")
    checkpoint.check_indexes(folder)


def _check_weights(checkpoint: Checkpoint, folder: str) -> None:
    checkpoint.check_weights(folder)
    if not checkpoint.dummy and not checkpoint.weight_files(folder):
        raise BadSetup(f"model: {_where(checkpoint, folder)} has no .safetensors weights, and a pickle is never read")


def _where(checkpoint: Checkpoint, folder: str) -> str:
    return checkpoint.source if folder == ROOT else f"{folder} of {checkpoint.source}"


def _quantizations(config: Any) -> Iterator[Any]:
    """transformers also reads the one in a config's text part."""
    for key, value in config.items() if isinstance(config, dict) else ():
        yield from [value] if key == "quantization_config" and value else _quantizations(value)


def _names_kernel(config: Any) -> bool:
    """transformers takes a hub id for an attention implementation, and runs the code that it finds there."""
    items = config.items() if isinstance(config, dict) else ()
    return any(("_implementation" in key and "/" in str(value)) or _names_kernel(value) for key, value in items)
