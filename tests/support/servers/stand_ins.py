"""Handles that give a flow a reference for every array, however small, where it has asked for references.

Between processes only large arrays become references. With these, tiny models show that no flow reads one.
"""

import contextlib
import io
import pickle

import numpy as np
from ray import cloudpickle

from graph.runtime.references import ArrayRef


def with_arrays_replaced(value, replace):
    """A copy of the value, in which each array and reference is what `replace` gives for it."""
    found, file = [], io.BytesIO()

    class Pickler(cloudpickle.CloudPickler):
        def persistent_id(self, part):
            if isinstance(part, np.ndarray | ArrayRef):
                found.append(replace(part))
                return len(found) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index):
            return found[index]

    Pickler(file).dump(value)
    file.seek(0)
    return Unpickler(file).load()


class StandInHandle:
    def __init__(self, handle):
        self.handle = handle

    def __getattr__(self, name):
        return getattr(self.handle, name)

    async def submit(self, message, context=None, inputs=None, references=None):
        def reference(array):
            return ArrayRef(array.shape, array.dtype, array.tobytes(), 0, array)

        message = with_arrays_replaced(message, lambda part: getattr(part, "location", part))
        async with contextlib.aclosing(self.handle.submit(message, context, inputs)) as items:
            async for item in items:
                yield with_arrays_replaced(item, reference) if references else item
