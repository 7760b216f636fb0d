"""Assembles a pipeline's checkpoint from the files and folders that the config names. Imports no torch."""

import contextlib
import dataclasses
import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from stages.checkpoint import Checkpoint
from stages.errors import BadSetup

CONTROLNET = "controlnets."  # before a ControlNet's name, among a checkpoint's `parts`


@dataclass(frozen=True)
class Sources:
    """The config keys of the same names."""

    base_model: str | None = None
    variant: str | None = None
    components: Mapping[str, str] = field(default_factory=dict)
    controlnets: Mapping[str, str] = field(default_factory=dict)

    def applied_to(self, checkpoint: Checkpoint, *, is_file: bool) -> Checkpoint:
        """A single file becomes its base model, with the file in place of each component that it holds."""
        if is_file and checkpoint.files:
            with _naming("base_model"):
                base = Checkpoint.find(self.base_model, dummy=checkpoint.dummy) if self.base_model else None
            on_base = pkgutil.resolve_name("stages.models.generic.loading.single_file:on_base")
            checkpoint = on_base(checkpoint, base)
        elif self.base_model:
            raise BadSetup("base_model: is only for a model that is a single file")
        parts = dict(checkpoint.parts)
        for name, source in self.components.items():
            with _naming(f"components.{name}"):
                parts[name] = None if source == "none" else Checkpoint.find_file(source) or Checkpoint.find(source)
        for name, source in self.controlnets.items():
            with _naming(CONTROLNET + name):
                parts[CONTROLNET + name] = Checkpoint.find(source)
        return dataclasses.replace(checkpoint, variant=self.variant, parts=tuple(parts.items()))


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except BadSetup as error:
        raise BadSetup(f"{key}: {str(error).removeprefix('model: ')}") from None
