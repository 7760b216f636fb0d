"""Placeholders for decoded pixels, which are large and should not travel back to `dit`.

Most pipelines hand the VAE's output to their postprocessor, at most rescaled, and return its result. Then the
placeholders come out unread, and the `vae` stage does the work. A pipeline that reads one gets the real value.
"""

import collections
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from stages.models.generic.messages import RemoteCall

POINTWISE = ("float", "to", "add", "sub", "mul", "div", "clamp", "clip")
Operation = tuple[str, Any, Any]  # a method of a tensor, with its arguments


class DeferredTensor(torch.Tensor):
    """The output of a `decode` that has not been sent yet, after any pointwise operations on it."""

    call: RemoteCall
    operations: Sequence[Operation]
    _fetch: Callable[[], torch.Tensor]
    _value: torch.Tensor | None

    @classmethod
    def of(
        cls, call: RemoteCall, fetch: Callable[[], torch.Tensor], operations: Sequence[Operation] = ()
    ) -> "DeferredTensor":
        deferred = torch.empty(0).as_subclass(cls)
        deferred.call, deferred.operations, deferred._fetch, deferred._value = call, operations, fetch, None
        return deferred

    @property
    def is_pending(self) -> bool:
        return self._value is None

    def resolve(self) -> torch.Tensor:
        if self._value is None:
            self._value = apply_operations(self._fetch(), self.operations)
        return self._value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch sends every operator, method and property of the tensor here."""
        first, name = args[0] if args else None, getattr(func, "__name__", "")
        if isinstance(first, cls) and first.is_pending and name in POINTWISE and "out" not in (kwargs or {}):
            others, named = tree_map_only(torch.Tensor, torch.clone, (args[1:], kwargs or {}))
            return cls.of(first.call, first._fetch, [*first.operations, (name, others, named)])
        args, kwargs = tree_map_only(cls, cls.resolve, (args, kwargs or {}))
        return func(*args, **kwargs)


def apply_operations(tensor: torch.Tensor, operations: Sequence[Operation]) -> torch.Tensor:
    for name, args, kwargs in operations:
        tensor = getattr(tensor, name)(*args, **kwargs)
    return tensor


class DeferredImages(collections.UserList[Any]):
    """The list that a postprocessor would make of a `DeferredTensor`."""

    def __init__(self, decoded: DeferredTensor, target: str, method: Any, args: Any, kwargs: Any) -> None:
        self.decoded, self.target, self.options, self._method = decoded, target, (args, kwargs), method

    @functools.cached_property
    def data(self) -> list[Any]:  # type: ignore[override]
        args, kwargs = self.options
        return list(self._method(self.decoded.resolve(), *args, **kwargs))

    def __getitem__(self, index: Any) -> Any:
        return self.data[index]


def deferring(target: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a processor's `postprocess` or `postprocess_video`. Only the output type `pil` is a list."""

    def postprocess(*args: Any, **kwargs: Any) -> Any:
        if not args:
            args = tuple(kwargs.pop(name) for name in ("image", "video") if name in kwargs)
        # In a helper, such as that of the safety checker, the list goes to code that may insist on a real one.
        is_result = kwargs.get("output_type") == "pil" and sys._getframe(1).f_code.co_name == "__call__"
        if is_result and args and isinstance(args[0], DeferredTensor) and args[0].is_pending:
            return DeferredImages(args[0], target, method, args[1:], kwargs)
        return method(*args, **kwargs)

    return postprocess
