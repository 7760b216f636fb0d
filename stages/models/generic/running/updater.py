"""Switches the models of one stage to the weights and LoRAs that a request names."""

import functools
from collections.abc import Mapping, Sequence

from torch import nn

from stages.execution.runtime import Runtime
from stages.messages import LoraFiles, Weights
from stages.models.generic.compiling.loras import CompiledUpdater, linear_layers
from stages.models.generic.loading.loras import adaptable_layers, read_loras, weight_shapes
from stages.models.generic.loading.pipelines import Pipelines
from stages.weights.lora import Adapter


class PipelineUpdater:
    """Updates go to the main denoiser. A LoRA may change any model, so every stage reads its file."""

    def __init__(self, pipelines: Pipelines, runtime: Runtime, stage: str, compiled: Sequence[nn.Module] = ()) -> None:
        """`compiled` are the blocks that will be compiled."""
        layout, options = pipelines.layout, runtime.options
        self.takes_loras = bool(options.loras or options.store)
        # A pipeline may build a model of its own from a component, as AnimateDiff does.
        models = {name: getattr(pipelines.main, name, None) or pipelines.components[name] for name in layout.models}
        layers = {name: adaptable_layers(model) for name, model in models.items()}
        read = functools.partial(read_loras, pipeline=pipelines.main, models=layers, denoiser=str(layout.denoiser))
        loras = read(options.loras)

        def read_added(model: str, lora: str, files: LoraFiles) -> Adapter:
            return read(dict(files))[lora].get(model, {})

        self.updaters = {
            name: CompiledUpdater(
                model,
                layout.components[name].part,
                runtime,
                names=weight_shapes(model),
                compiled=linear_layers(model, compiled if self.takes_loras else ()),
                registered={lora: adapters.get(name, {}) for lora, adapters in loras.items()},
                read_lora=functools.partial(read_added, name),
            )
            for name, model in models.items()
            if pipelines.stages[name] == stage
        }
        self.main = self.updaters.get(str(layout.denoiser))
        denoiser = layout.components.get(str(layout.denoiser))
        self._takes_updates = bool(denoiser and not (denoiser.file or denoiser.is_quantised))

    @property
    def shapes(self) -> Mapping[str, Sequence[int]]:
        """The weights that an update may replace."""
        return self.main.shapes if self.main and self._takes_updates else {}

    def has(self, weights: Weights) -> bool:
        """Whether `adopt` would change nothing."""
        return self.main is None or self.main.weights == weights

    def lora_version(self) -> tuple[int, ...]:
        """Changes whenever the LoRAs' tensors do."""
        return tuple(updater.switches if updater.lora_layers else 0 for updater in self.updaters.values())

    def install_hooks(self) -> None:
        for updater in self.updaters.values():
            updater.install_hooks()

    def load_empty_loras(self) -> None:
        """For the warm-up, so that it compiles the blocks with LoRAs too."""
        for updater in self.updaters.values():
            updater.set_loras([({}, 1.0)])

    def adopt(self, weights: Weights) -> None:
        for updater in self.updaters.values():
            updater.adopt(weights if updater is self.main else Weights(0, None, weights.loras, weights.lora_files))

    def catch_up(self) -> None:
        if self.main:
            self.main.catch_up()

    def add_lora(self, name: str, files: LoraFiles) -> None:
        for updater in self.updaters.values():
            updater.add_lora(name, files)

    def drop_lora(self, path: str) -> None:
        for updater in self.updaters.values():
            updater.drop_lora(path)

    def unload_loras(self) -> None:
        for updater in self.updaters.values():
            updater.unload_loras()
