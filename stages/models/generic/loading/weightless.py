"""Stand-ins for the models whose weights are in another stage.

Pipelines read inside their components, so a stand-in is of the real class, with its config, submodules and buffers.
Its parameters are on the meta device, and each call to it or to a submodule goes to the current `Caller`.
"""

import contextlib
import contextvars
import functools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from stages.execution.runtime import Runtime, empty_model
from stages.models.generic.loading import single_file
from stages.models.generic.loading.layout import Component

# The methods that run a model, apart from `forward`. They are sent whole, since some keep state between submodules.
RUNS_MODEL = re.compile(r"_?(tiled_)?(en|de)code(_\w+)?|generate|get_\w+_features")
# The keyword under which a call carries the flags that the pipeline has set in a stand-in's configs.
CONFIG_FLAGS = "_config_flags"


class Caller(Protocol):
    casts: dict[str, torch.dtype]  # what the running call has cast each component to

    def call(self, target: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


CALLER = contextvars.ContextVar[Caller]("caller")


class NoWeights(BaseException):
    """A stand-in was called where there is no stage to send the call to. No pipeline's `except` clause catches it."""


def build(name: str, component: Component, runtime: Runtime, *, read_buffers: bool) -> nn.Module:
    kind = component.kind
    module = empty_model(kind, component.checkpoint.path(component.folder)).eval().requires_grad_(False)
    _set_tensors(module, component, runtime, read_buffers=read_buffers and not hasattr(kind, "config_class"))
    flags = _watch_configs(name, module)
    for path, inner in module.named_modules(prefix=name):
        inner.forward = _remote(f"{path}.__call__", inner.forward, flags)
        for method in filter(RUNS_MODEL.fullmatch, dir(type(inner))):
            if callable(getattr(type(inner), method)):
                setattr(inner, method, _remote(f"{path}.{method}", getattr(inner, method), flags))
    module.__class__ = subclass(kind, _placement(name, runtime))
    stand_in: nn.Module = module
    return stand_in


def subclass(kind: type, members: dict[str, Any]) -> type:
    """A class that overrides these members, and has the name by which the libraries know its parent."""
    return type(kind)(kind.__name__, (kind,), {"__module__": kind.__module__, **members})


@contextlib.contextmanager
def config_flags(pipeline: Any, kwargs: dict[str, Any]) -> Iterator[None]:
    """Takes the flags out of a call's keywords, and sets them in the real model's configs for that call."""
    with contextlib.ExitStack() as stack:
        for (path, key), value in kwargs.pop(CONFIG_FLAGS, {}).items():
            config = operator.attrgetter(path)(pipeline).config
            stack.callback(setattr, config, key, getattr(config, key, None))
            setattr(config, key, value)
        yield


def _watch_configs(name: str, module: nn.Module) -> Callable[[], dict[tuple[str, str], bool]]:
    """Returns a function that gives the flags that have been set since, by the path of a model and their key."""
    models = ((path, each) for path, each in module.named_modules(prefix=name) if isinstance(each, PreTrainedModel))
    configs = {path: (vars(model.config), dict(vars(model.config))) for path, model in models}
    return lambda: {
        (path, key): value
        for path, (now, before) in configs.items()
        for key, value in now.items()
        if isinstance(value, bool) and value is not before.get(key)
    }


def _set_tensors(module: nn.Module, component: Component, runtime: Runtime, *, read_buffers: bool) -> None:
    """A buffer that the checkpoint stores is read from it, or else put on the meta device, where any use fails."""
    checkpoint, kept = component.checkpoint, getattr(module, "_keep_in_fp32_modules", None) or ()
    stored = module.state_dict().keys() - dict(module.named_parameters(remove_duplicate=False)).keys()
    values: dict[str, torch.Tensor] = {}
    if stored and read_buffers and not (checkpoint.dummy or checkpoint.headers_only):
        if component.file:
            converted = single_file.read_model(component, runtime).state_dict()
            values = {key: converted[key].clone() for key in stored}
        for file in () if component.file else checkpoint.weight_files(component.folder):
            with safe_open(checkpoint.file(file), "pt") as weights:
                values |= {key: weights.get_tensor(key).clone() for key in stored & set(weights.keys())}

    def dtype_of(key: str, tensor: torch.Tensor) -> torch.dtype:
        return runtime.dtype if tensor.is_floating_point() and set(kept).isdisjoint(key.split(".")) else tensor.dtype

    for key, parameter in module.named_parameters():
        parameter.data = parameter.data.to(dtype_of(key, parameter))
    for key, buffer in list(module.named_buffers()):
        device = "meta" if key in stored and key not in values and not checkpoint.dummy else runtime.device
        owner, _, own = key.rpartition(".")
        dtype = dtype_of(key, buffer) if key in stored else buffer.dtype
        setattr(module.get_submodule(owner), own, values.get(key, buffer).to(device, dtype))


def _remote(target: str, method: Callable[..., Any], flags: Callable[[], Any]) -> Callable[..., Any]:
    @functools.wraps(method)  # pipelines inspect signatures
    def call(*args: Any, **kwargs: Any) -> Any:
        if (caller := CALLER.get(None)) is None:
            raise NoWeights(target)
        return caller.call(target, args, kwargs | {CONFIG_FLAGS: changed} if (changed := flags()) else kwargs)

    return call


def _placement(name: str, runtime: Runtime) -> dict[str, Any]:
    """The stand-in claims to be on this stage's device. A cast is noted for the one request that makes it."""

    def dtype(self: nn.Module) -> torch.dtype:
        return caller.casts.get(name, runtime.dtype) if (caller := CALLER.get(None)) else runtime.dtype

    def to(self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.dtype) and (caller := CALLER.get(None)):
                caller.casts[name] = value
        return self

    casts = {"float": lambda self: to(self, torch.float32), "half": lambda self: to(self, torch.float16)}
    return {"device": property(lambda self: runtime.device), "dtype": property(dtype), "to": to, **casts}
