"""Reads diffusers' source: for what would let one request's call disturb another's, and for what a function returns."""

import ast
import functools
import inspect
import re
from collections.abc import Collection, Iterator
from typing import Any

import diffusers

SETTER = re.compile(r"_?(set|enable|disable|register|clear|reset|load|unload|fuse)_")
SAMPLER = re.compile(r"generate|rand|sample|multinomial|normal|uniform|bernoulli|dropout")
# These change a model under whatever name the pipeline holds it.
MODEL_SETTERS = ("set_attn_processor", "set_processor", "register_forward_hook", "register_forward_pre_hook")
PIPELINE_PACKAGES = ("diffusers.pipelines.", "diffusers.modular_pipelines.")
HOLDERS = ("self", "components")  # what a classic pipeline's methods, and a modular one's blocks, call the pipeline


def shared_state(kind: Any, models: Collection[str]) -> str | None:
    """What a pipeline class or a class of blocks does that keeps it from being split, as a clause."""
    if issubclass(kind, diffusers.DiffusionPipeline):
        for node in ast.walk(_parse(kind.__init__)):
            if isinstance(node, ast.Call) and (name := ast.unparse(node.func)).endswith("Pipeline"):
                return f"it calls another pipeline, {name}"
            if isinstance(node, ast.Call) and name.endswith(".from_unet2d"):
                return "it builds its denoiser from the weights of two components"
        # `encode_prompt` runs beside the encoders, so it may change them, unless it needs the VAE too.
        needs_vae = any("self.vae." in ast.unparse(tree) for tree in _reachable(kind, "encode_prompt", set()))
        functions = list(_reachable(kind, "__call__", set() if needs_vae else {getattr(kind, "encode_prompt", None)}))
    else:
        functions = [tree for block in _blocks(kind) for tree in _reachable(block, "__call__", set())]
    for node in (node for function in functions for node in ast.walk(function)):
        if isinstance(node, ast.Attribute):
            path = ast.unparse(node).split(".")
            on_model = len(path) > 2 and path[0] in HOLDERS and path[1] in models
            if node.attr in MODEL_SETTERS or (on_model and (SETTER.match(node.attr) or type(node.ctx) is ast.Store)):
                return f"it changes a model during a call ({node.attr})"
    return None


@functools.cache
def may_sample(kind: type, method: str) -> bool:
    """Whether a pipeline's method, or any that it uses, names a function that could draw random numbers."""
    nodes = (node for function in _reachable(kind, method, set()) for node in ast.walk(function))
    return any(isinstance(node, ast.Call) and SAMPLER.search(ast.unparse(node.func)) for node in nodes)


def returned_names(function: Any) -> dict[int, list[str]]:
    """The variables that a function returns, by how many they are. Expressions are left out."""
    found = {}
    for node in ast.walk(_parse(inspect.unwrap(function))):
        if isinstance(node, ast.Return) and node.value:
            values = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
            if all(isinstance(value, ast.Name) for value in values):
                found[len(values)] = [*map(ast.unparse, values)]
    return found


def _reachable(kind: type, name: str, seen: set[Any], scope: dict[str, Any] | None = None) -> Iterator[ast.AST]:
    """A method, or a function of that scope, and all the methods and helper functions that it uses.

    Those that every pipeline has are left out.
    """
    method = getattr(kind, name, None) if scope is None else scope[name]
    if not inspect.isfunction(method) or method in seen or method is getattr(diffusers.DiffusionPipeline, name, None):
        return
    seen.add(method)
    yield (tree := _parse(method))
    names = inspect.unwrap(method).__globals__
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
            yield from _reachable(kind, node.attr, seen)
        elif isinstance(node, ast.Name) and _is_helper(names.get(node.id)):
            yield from _reachable(kind, node.id, seen, names)


def _is_helper(value: Any) -> bool:
    return inspect.isfunction(value) and value.__module__.startswith(PIPELINE_PACKAGES)


def _blocks(block: Any) -> Iterator[type]:
    """The classes of a block and of all blocks inside it."""
    block = block() if isinstance(block, type) else block
    yield type(block)
    for inner in block.sub_blocks.values():
        yield from _blocks(inner)


@functools.cache
def _parse(function: Any) -> ast.AST:
    text = inspect.getsource(function)
    return ast.parse(f"if True:\n{text}" if text[0].isspace() else text)
