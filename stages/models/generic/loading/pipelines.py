"""Builds a pipeline in which only one stage's models have weights, and the copy of it that each request runs."""

import contextlib
import copy
import inspect
import re
from collections.abc import Iterator
from typing import Any

import diffusers
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from transformers import CLIPTextModel

from stages.errors import BadSetup
from stages.execution.runtime import Runtime
from stages.models.generic.info import DIT
from stages.models.generic.loading import prompts, signatures, weightless
from stages.models.generic.loading.layout import Component, Layout

OPTIONAL_PACKAGE = re.compile(
    r"pip install (?:-U )?([\w.-]+)|(?:name|No module named) '(\w+)[\w.]*'|requires the (\w+) lib"
)


class Pipelines:
    """A checkpoint's components, and the pipeline classes that share them. With no `stage`, nothing has weights."""

    def __init__(self, runtime: Runtime, stage: str | None) -> None:
        self.layout = layout = Layout.read(runtime.checkpoint)
        self.unsplit_reason = layout.unsplit_reason()
        self.stages = {name: DIT if self.unsplit_reason else layout.stage_of(name) for name in layout.models}
        self.components: dict[str, Any] = {}
        for name, component in layout.components.items():
            with explained(f"{name} of {runtime.checkpoint.source}"):
                if not component.is_model:
                    self.components[name] = _load_helper(component, runtime)
                elif self.stages[name] == stage:
                    self.components[name] = runtime.load(component.kind, component.folder)
                else:
                    self.components[name] = weightless.build(name, component, runtime, read_buffers=stage == DIT)
            if isinstance(encoder := self.components[name], CLIPTextModel) and not hasattr(encoder, "text_model"):
                vars(encoder)["text_model"] = encoder  # transformers has flattened it, and `clip_skip` looks there
        if runtime.options.vae_use_tiling:
            self._enable_tiling()
        self.tokenizers = prompts.guard_tokenizers(self.components)
        self._built: dict[str, Any] = {}
        self._parameters: dict[str, dict[str, signatures.Parameter]] = {}

    def template(self, class_name: str) -> Any:
        """The one instance of a pipeline class, which is never called."""
        if class_name not in self._built:
            with explained(class_name):
                self._built[class_name] = self._build(getattr(diffusers, class_name))
        return self._built[class_name]

    def parameters(self, class_name: str) -> dict[str, signatures.Parameter]:
        if class_name not in self._parameters:
            self._parameters[class_name] = signatures.parameters_of(self.template(class_name))
        return self._parameters[class_name]

    def copy(self, class_name: str) -> Any:
        """A pipeline keeps a call's state on itself, and in its schedulers and guiders. The models stay shared."""
        pipeline = copy.copy(self.template(class_name))
        for name, value in vars(pipeline).items():
            if is_scheduler(value) or isinstance(value, diffusers.guiders.BaseGuidance):
                vars(pipeline)[name] = copy.deepcopy(value)
            elif type(value) in (list, dict, set):
                vars(pipeline)[name] = copy.copy(value)
        return pipeline

    def _enable_tiling(self) -> None:
        """The tiles have the size that the VAE's own class chooses."""
        vae = self.components.get("vae")
        if not hasattr(vae, "use_tiling"):
            raise BadSetup(f"vae_use_tiling: {self.layout.kind.__name__} has no VAE that can run in tiles")
        vae.enable_tiling()  # type: ignore[union-attr]

    def _build(self, kind: Any) -> Any:
        if self.layout.is_modular:
            # It gets no entries of components, from which it would import whatever library they name.
            pipeline = kind(modular_config_dict=dict(self.layout.settings))
            pipeline.register_components(**self.components)
        else:
            parameters = inspect.signature(kind).parameters
            given = {name: None for name, each in parameters.items() if each.default is each.empty and name != "kwargs"}
            given |= {
                name: value for name, value in {**self.layout.settings, **self.components}.items() if name in parameters
            }
            optional = {*kind._optional_components, *self.layout.absent, *self.layout.settings}
            if missing := [name for name in given if given[name] is None and name not in optional]:
                raise BadSetup(f"model: {kind.__name__} needs {', '.join(missing)}, which the checkpoint lacks")
            with _quiet():
                pipeline = kind(**given)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline


def is_scheduler(value: Any) -> bool:
    return isinstance(value, SchedulerMixin)


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns the libraries' errors into one line, with the command to run if a package is missing."""
    try:
        yield
    except BadSetup:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        if isinstance(error, ImportError | NameError) and (found := OPTIONAL_PACKAGE.search(cause)):
            package = next(filter(None, found.groups())).lower().rstrip(".")
            raise BadSetup(
                f"model: {what} needs a package that is not installed; run: pip install {package}"
            ) from error
        raise BadSetup(f"model: cannot load {what}: {type(error).__name__}: {cause[:400]}") from error


def _load_helper(component: Component, runtime: Runtime) -> Any:
    """A tokenizer, processor, scheduler or guider."""
    folder = runtime.checkpoint.path(component.folder)
    if issubclass(component.kind, diffusers.ConfigMixin):
        return component.kind.from_config(component.kind.load_config(folder))
    return component.kind.from_pretrained(folder, trust_remote_code=False)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Each stage builds each pipeline class, and each time diffusers would repeat its advice."""
    level = diffusers.logging.get_verbosity()
    diffusers.logging.set_verbosity_error()
    try:
        yield
    finally:
        diffusers.logging.set_verbosity(level)
