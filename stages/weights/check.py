"""Compares a checkpoint's weight names and shapes with what its stages load, from safetensors headers alone.

Each stage is built as a server builds it, but on torch's meta device, so no weights are read and no memory is taken.
"""

import dataclasses
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

from stages.ar.engine_support import check_options
from stages.checkpoint import Checkpoint, Shapes
from stages.contract import StageOptions, StageSpec
from stages.errors import BadSetup
from stages.execution.runtime import Renames, Runtime, checkpoint_key, empty_model, read_weights
from stages.hub import HubError
from stages.runtime import TorchStage


@dataclass
class Comparison:
    """What was found for one part or file, over all the stages that load from it."""

    stored: Shapes
    matched: set[str] = field(default_factory=set)
    missing: set[str] = field(default_factory=set)
    mismatched: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = field(default_factory=dict)  # stored, expected
    unused: set[str] = field(default_factory=set)  # stored, and loaded by no stage


@dataclass
class WeightReport:
    parts: dict[str, Comparison] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)  # the reason, by stage or file

    @property
    def fits(self) -> bool:
        return not any(part.missing or part.mismatched for part in self.parts.values())


def check_weights(checkpoint: Checkpoint, specs: list[StageSpec]) -> WeightReport:
    options, report = StageOptions(dataclasses.replace(checkpoint, headers_only=True)), WeightReport()
    for spec in specs:
        kind = pkgutil.resolve_name(spec.target)
        if not (isinstance(kind, type) and issubclass(kind, TorchStage)):
            continue
        try:
            check_options(options)
        except HubError:
            raise
        except BadSetup:
            report.unchecked[f"stage {spec.name}"] = "only vLLM can load this model"
            continue
        try:
            _build_stage(kind, options, MetaRuntime(options, report))
        except BadSetup:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            # torch names the device when a stage needs its weights' values. Any other failure would stop a start too.
            if not re.search(r"\bmeta\b", cause, re.IGNORECASE):
                raise BadSetup(f"model: stage {spec.name} cannot be built from {checkpoint.source}: {cause}") from error
            report.unchecked[f"the rest of stage {spec.name}"] = f"it cannot be built without weights ({cause})"
    return report


def _build_stage(kind: type, options: StageOptions, runtime: Runtime) -> None:
    """Builds the stage as a subclass that has this `runtime` in place of the one that `TorchStage` makes."""
    replaced = property(fget=lambda stage: runtime, fset=lambda stage, own: None)
    with torch.no_grad():
        type(kind.__name__, (kind,), {"runtime": replaced})(options)


class MetaRuntime(Runtime):
    """Gives a stage modules on the meta device, and records how each compares with the checkpoint."""

    def __init__(self, options: StageOptions, report: WeightReport) -> None:
        super().__init__(options)
        self.device = self.weights.device = torch.device("meta")
        self.report = report

    def load(self, kind: Any, part: str) -> Any:
        checkpoint, there = self.checkpoint.locate(part)
        folder = checkpoint.path(there)
        if checkpoint.read(f"{there}/config.json").get("quantization_config"):
            self.report.unchecked[part] = "it is saved quantised"
            return self._place(empty_model(kind, folder))
        found = self._comparison(part, checkpoint.weight_files(there), checkpoint)
        if issubclass(kind, PreTrainedModel):
            return self._place(_compare_transformers(kind, kind.config_class.from_pretrained(folder), found))
        module = empty_model(kind, folder)
        module._fix_state_dict_keys_on_load(renamed := dict(found.stored))  # older names of attention layers
        found.unused -= found.stored.keys() - renamed.keys()
        _compare(module, renamed, found, (), lambda shape: shape)
        return self._place(module)

    def load_converted(self, kind: Any, part: str, convert: Callable[[], nn.Module]) -> Any:
        self.report.unchecked[part] = "diffusers renames a single file's weights only as it loads them"
        return self._place(empty_model(kind, self.checkpoint.path(part)))

    def load_module(self, build: Callable[[], nn.Module], part: str, prefix: str) -> Any:
        return self._build(build, self._comparison(part, self.checkpoint.weight_files(part)), [("^", prefix)])

    def load_single_file(self, build: Callable[[], nn.Module], file: str, renames: Renames) -> Any:
        if file.endswith(".safetensors") or self.checkpoint.file(file).is_file():
            return self._build(build, self._comparison(file, [file]), renames)
        self.report.unchecked[file] = "it has no safetensors header, and is not on this machine"
        return self._build(build, Comparison({}), renames)

    def _build(self, build: Callable[[], nn.Module], found: Comparison, renames: Renames) -> nn.Module:
        with init_empty_weights(include_buffers=False):
            module = build()
        # As in loading, axes of size one may differ.
        _compare(module, found.stored, found, renames, lambda shape: tuple(size for size in shape if size != 1))
        return self._place(module)

    def _comparison(self, label: str, files: list[str], checkpoint: Checkpoint | None = None) -> Comparison:
        checkpoint = checkpoint or self.checkpoint
        if not files:
            raise BadSetup(f"model: found no .safetensors file of {checkpoint.source} in {label}")
        if label not in self.report.parts:
            stored = {name: shape for file in files for name, shape in _shapes(checkpoint, file).items()}
            self.report.parts[label] = Comparison(stored, unused=set(stored))
        return self.report.parts[label]


def _shapes(checkpoint: Checkpoint, file: str) -> Shapes:
    if file.endswith(".safetensors"):
        return checkpoint.shapes(file)
    return {name: tuple(values.shape) for name, values in read_weights(checkpoint.file(file)).items()}


def _compare(
    module: nn.Module,
    stored: Shapes,
    found: Comparison,
    renames: Renames,
    normalised: Callable[[tuple[int, ...]], tuple[int, ...]],
) -> None:
    for own, empty in module.state_dict().items():
        name = checkpoint_key(own, renames)
        found.unused.discard(name)
        if name not in stored:
            found.missing.add(name)
        elif normalised(stored[name]) != normalised(tuple(empty.shape)):
            found.mismatched[name] = stored[name], tuple(empty.shape)
        else:
            found.matched.add(name)


def _compare_transformers(kind: Any, config: Any, found: Comparison) -> nn.Module:
    """transformers renames and ties weights as it loads, so this loads meta tensors and reads its loading report."""
    empty = {name: torch.empty(shape, device="meta") for name, shape in found.stored.items()}
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        module, info = kind.from_pretrained(
            None,
            config=config,
            state_dict=empty,
            device_map="meta",
            use_kernels=False,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()
    found.missing |= set(info["missing_keys"])
    found.mismatched |= {name: (tuple(stored), tuple(expected)) for name, stored, expected in info["mismatched_keys"]}
    found.matched |= module.state_dict().keys() - found.missing - found.mismatched.keys()
    found.unused = set(info["unexpected_keys"])
    loaded: nn.Module = module
    return loaded
