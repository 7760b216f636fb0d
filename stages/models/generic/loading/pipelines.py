"""Builds a pipeline in which only one stage's models have weights, and the copy of it that each request runs."""

import copy
import functools
import inspect
from typing import Any

import diffusers
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from transformers import CLIPTextModel

from stages.errors import BadSetup
from stages.execution.runtime import Runtime
from stages.models.generic import facts
from stages.models.generic.info import DIT
from stages.models.generic.loading import clip_prompts, prompts, signatures, single_file, weightless
from stages.models.generic.loading.errors import explained, quiet
from stages.models.generic.loading.layout import Component, Layout

MAX_TEMPLATES = 64  # each is for a class and a choice of ControlNets, and holds no weights of its own


class Pipelines:
    """A checkpoint's components, and the pipeline classes that share them. With no `stage`, nothing has weights."""

    def __init__(self, runtime: Runtime, stage: str | None) -> None:
        self.layout = layout = Layout.read(runtime.checkpoint)
        self._device = runtime.device
        self.unsplit_reason = layout.unsplit_reason()
        self.stages = {name: DIT if self.unsplit_reason else layout.stage_of(name) for name in layout.models}
        self.components: dict[str, Any] = {}
        for name, component in layout.components.items():
            with explained(f"{name} of {(component.file or component.checkpoint).source}"):
                if component.is_model:
                    self.components[name] = _load_model(name, component, runtime, stage, self.stages[name])
                else:
                    self.components[name] = _load_helper(component)
            if isinstance(encoder := self.components[name], CLIPTextModel) and not hasattr(encoder, "text_model"):
                vars(encoder)["text_model"] = encoder  # transformers has flattened it, and `clip_skip` looks there
        self.controlnets: dict[str, Any] = {}
        for name, component in layout.controlnets.items():
            with explained(component.checkpoint.source, component.part):
                self.controlnets[name] = _load_model("controlnet", component, runtime, stage, DIT)
        if layout.denoiser and (scheduler := self.components.get("scheduler")) is not None:
            self.components["scheduler"] = single_file.marked_scheduler(scheduler, layout.components[layout.denoiser])
        if runtime.options.vae_use_tiling or type(self.components.get("vae")).__name__ in facts.TILED_VAES:
            self._enable_tiling()
        self.tokenizers = prompts.guard_tokenizers(self.components)
        self._template = functools.lru_cache(MAX_TEMPLATES)(self._build)
        self._parameters: dict[str, dict[str, signatures.Parameter]] = {}

    @property
    def main(self) -> Any:
        """The template of the checkpoint's own class."""
        return self.template(self.layout.kind.__name__)

    @property
    def denoisers(self) -> list[Any]:
        return [self.components[name] for name in self.layout.denoisers]

    def template(self, class_name: str, controlnets: tuple[str, ...] = ()) -> Any:
        """The one instance of a pipeline class, which is never called."""
        with explained(class_name):
            return self._template(getattr(diffusers, class_name), controlnets)

    def parameters(self, class_name: str, controlnets: tuple[str, ...] = ()) -> dict[str, signatures.Parameter]:
        if class_name not in self._parameters:
            self._parameters[class_name] = signatures.parameters_of(self.template(class_name, controlnets))
        return self._parameters[class_name]

    def copy(self, class_name: str, controlnets: tuple[str, ...] = ()) -> Any:
        """A pipeline keeps a call's state on itself, and in its schedulers and guiders. The models stay shared."""
        pipeline = copy.copy(self.template(class_name, controlnets))
        for name, value in vars(pipeline).items():
            if is_scheduler(value) or isinstance(value, diffusers.guiders.BaseGuidance):
                vars(pipeline)[name] = copy.deepcopy(value)
            elif type(value) in (list, dict, set):
                vars(pipeline)[name] = copy.copy(value)
        if clip_prompts.applies_to(pipeline):
            vars(pipeline)["encode_prompt"] = functools.partial(clip_prompts.encode_prompt, pipeline)
        return pipeline

    def _enable_tiling(self) -> None:
        """The tiles have the size that the VAE's own class chooses."""
        vae = self.components.get("vae")
        if not hasattr(vae, "use_tiling"):
            raise BadSetup(f"vae_use_tiling: {self.layout.kind.__name__} has no VAE that can run in tiles")
        vae.enable_tiling()  # type: ignore[union-attr]

    def _build(self, kind: Any, controlnets: tuple[str, ...]) -> Any:
        if self.layout.is_modular:
            # It gets no entries of components, from which it would import whatever library they name.
            pipeline = kind(modular_config_dict=dict(self.layout.settings))
            pipeline.register_components(**self.components)
            if facts.PROMPT_REWRITER not in self.components:
                skip_prompt_rewriter(pipeline)
        else:
            parameters = inspect.signature(kind).parameters
            given = {name: None for name, each in parameters.items() if each.default is each.empty and name != "kwargs"}
            given |= {
                name: value for name, value in {**self.layout.settings, **self.components}.items() if name in parameters
            }
            if chosen := [self.controlnets[name] for name in controlnets]:
                given["controlnet"] = chosen if len(chosen) > 1 else chosen[0]  # type: ignore[assignment]
            optional = {*kind._optional_components, *self.layout.absent, *self.layout.settings}
            if missing := [name for name in given if given[name] is None and name not in optional]:
                raise BadSetup(f"model: {kind.__name__} needs {', '.join(missing)}, which the checkpoint lacks")
            with quiet():
                pipeline = kind(**given)
        pipeline.set_progress_bar_config(disable=True)
        # diffusers would search every submodule for offloading hooks, each time that it is asked.
        pipeline.__class__ = weightless.subclass(kind, {"_execution_device": self._device})
        return pipeline


def is_scheduler(value: Any) -> bool:
    return isinstance(value, SchedulerMixin)


def skip_prompt_rewriter(pipeline: Any) -> None:
    if isinstance(pipeline, diffusers.ModularPipeline):
        pipeline._blocks = pipeline.blocks  # a copy
        pipeline._blocks.sub_blocks.pop(facts.PROMPT_REWRITER, None)


def _load_model(name: str, component: Component, runtime: Runtime, stage: str | None, home: str) -> Any:
    if home != stage:
        return weightless.build(name, component, runtime, read_buffers=stage == DIT)
    if component.file:
        return runtime.load_converted(
            component.kind, component.part, lambda: single_file.read_model(component, runtime)
        )
    return runtime.load(component.kind, component.part)


def _load_helper(component: Component) -> Any:
    """A tokenizer, processor, scheduler or guider."""
    folder = component.checkpoint.path(component.folder)
    if issubclass(component.kind, diffusers.ConfigMixin):
        return component.kind.from_config(component.kind.load_config(folder))
    return component.kind.from_pretrained(folder, trust_remote_code=False)
