"""What an operator can have every replica of a trainable model do."""

from dataclasses import dataclass
from pathlib import Path

from stages.messages import Command, Weights


class Describe(Command):
    """Answered with the shape of each weight, by its name in the checkpoint."""


@dataclass(frozen=True)
class LoadWeights(Command):
    weights: Weights


class Sleep(Command):
    """Frees the GPU."""


class Wake(Command):
    pass


def sleep_marker(store: str | Path) -> Path:
    """The file in a model's weight store that exists while the model sleeps, so that new replicas see that too."""
    return Path(store, "asleep")
