"""References to arrays that stay in the replica that made them, until the next stage fetches them from there."""

import collections
import contextlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from stages.errors import StageLost


@dataclass(eq=False)
class ArrayRef:
    """What a flow gets in place of a large array. It can go anywhere in the message of a later call."""

    shape: tuple[int, ...]
    dtype: Any
    digest: bytes  # of the values, by which a retry's outputs are compared
    position: int  # among the references that its call gives
    location: Hashable


class ArrayLost(StageLost):
    """The replica that held an array has died. The arguments are its name and the array's location."""


class References:
    """Those that one call has given. Their arrays are freed when `held` is closed."""

    def __init__(self) -> None:
        self.held = contextlib.ExitStack()
        self._by_position = collections.defaultdict[int, list[ArrayRef]](list)

    def add(self, reference: ArrayRef) -> None:
        """The references that earlier tries gave for the same array now lead to this copy."""
        for earlier in self._by_position[reference.position]:
            earlier.location = reference.location
        self._by_position[reference.position].append(reference)

    def has(self, location: Hashable) -> bool:
        return any(same[-1].location == location for same in self._by_position.values())
