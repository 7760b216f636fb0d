"""What an operator can have every replica of a trainable model do."""

from dataclasses import dataclass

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
