"""Packs the arguments and results of a remote call. Only this server's own stages write what is unpacked here."""

import io
import pickle
from typing import Any

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.arrays import host_copy, to_array
from stages.execution.runtime import Runtime
from stages.models.generic.messages import Payload
from stages.models.generic.running.deferred import DeferredTensor

OWN = "own"  # stands for the device or the precision of whichever stage has the value


def pack(value: Any, runtime: Runtime) -> Payload:
    pickler = _Pickler(file := io.BytesIO(), runtime)
    pickler.dump(value)
    return Payload(file.getvalue(), pickler.arrays)


def unpack(payload: Payload, runtime: Runtime) -> Any:
    """What was on the sender's device and in its precision arrives on this stage's and in its precision."""
    return _Unpickler(payload, runtime).load()


def dtype_name(dtype: torch.dtype, runtime: Runtime) -> str:
    return OWN if dtype == runtime.dtype else str(dtype).removeprefix("torch.")


def named_dtype(name: str, runtime: Runtime) -> torch.dtype:
    return runtime.dtype if name == OWN else getattr(torch, name)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, runtime: Runtime) -> None:
        super().__init__(file)
        self.runtime = runtime
        self.arrays: list[NDArray[Any]] = []
        self._seen: dict[int, tuple[int, Any]] = {}  # by id: the index, and the value, so that its id is not reused

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        if isinstance(value, DeferredTensor):
            value = value.resolve()
        if isinstance(value, Tensor):
            # The strides decide which kernel runs, and so how it rounds.
            dtype, strides = dtype_name(value.dtype, self.runtime), torch.empty_like(value, device="meta").stride()
            return "tensor", self._add(value, value), self._device(value.device), dtype, strides
        if isinstance(value, torch.Generator):
            return "generator", self._add(value, value.get_state()), value.device.type
        if isinstance(value, torch.device):
            return "device", self._device(value)
        if isinstance(value, torch.dtype):
            return "dtype", dtype_name(value, self.runtime)
        if isinstance(value, torch.nn.Module):
            raise pickle.PicklingError(f"a {type(value).__name__} cannot be sent to another stage")
        return None

    def _add(self, value: Any, tensor: Tensor) -> int:
        """The array is a copy, since the pipeline may go on to change the tensor in place."""
        if id(value) not in self._seen:
            self._seen[id(value)] = len(self.arrays), value
            self.arrays.append(to_array(host_copy(tensor)))
        return self._seen[id(value)][0]

    def _device(self, device: torch.device) -> str:
        return OWN if device.type == self.runtime.device.type else "cpu"


class _Unpickler(pickle.Unpickler):
    def __init__(self, payload: Payload, runtime: Runtime) -> None:
        super().__init__(io.BytesIO(payload.structure))
        self.arrays, self.runtime = payload.arrays, runtime
        self._made: dict[int, Any] = {}

    def persistent_load(self, key: tuple[Any, ...]) -> Any:
        match key:
            case "device", name:
                return self._device(name)
            case "dtype", name:
                return named_dtype(name, self.runtime)
            case "tensor", index, device, dtype, strides if index not in self._made:
                values, dtype = self._tensor(index), named_dtype(dtype, self.runtime)
                tensor = torch.empty_strided(values.shape, strides, dtype=dtype, device=self._device(device))
                self._made[index] = tensor.copy_(values)
            case "generator", index, device if index not in self._made:
                self._made[index] = torch.Generator(device).set_state(self._tensor(index))
        return self._made[key[1]]

    def _tensor(self, index: int) -> Tensor:
        array = np.require(self.arrays[index], requirements="W")  # torch warns of one that is read-only
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    def _device(self, name: str) -> torch.device:
        return self.runtime.device if name == OWN else torch.device(name)
