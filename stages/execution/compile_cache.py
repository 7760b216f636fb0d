"""Keeps the kernels of torch.compile and Triton, and their autotuning results, on disk between starts."""

import contextlib
import functools
import hashlib
import inspect
import logging
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

SOURCES = Path(__file__).parents[1]
log = logging.getLogger(__name__)


def use_folder(gpu_name: str) -> None:
    """Points both compilers at a folder for this torch build and GPU model, unless the operator has named their own."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "stagegraph" / "kernels"
    folder = root / re.sub(r"[^\w.+-]+", "-", f"torch-{torch.__version__}-{gpu_name}")
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # what it holds is run as code
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning("Compiled kernels will not be kept in %s (%s); set XDG_CACHE_HOME", folder, error.strerror)
        return
    # Importing parts of torch writes its default, a temporary folder, to this variable.
    named = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if not named or Path(named).match(f"{tempfile.gettempdir()}/torchinductor_*"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))


def keyed_for(function: Callable[..., Any], args: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Adds two things to the cache key of whatever a call of `function` compiles.

    Inductor's own key covers the graph, its settings and torch's version, but not the Python behind a custom operator.
    Nor does it cover the sizes that a dynamic axis had when its kernels were tuned. Those decide the order of a sum, so
    a kernel that was cached under another config could round differently from the one that a cold start would build.
    """
    shapes = [tuple(each.shape) for each in args if isinstance(each, torch.Tensor)]
    tag = f"{_source_digest(getattr(inspect.getmodule(function), '__file__', None))}{shapes}"
    patched: contextlib.AbstractContextManager[Any] = torch.compiler.config.patch(cache_key_tag=tag)  # type: ignore[attr-defined]
    return patched


@functools.cache
def _source_digest(module_file: str | None) -> str:
    """Of all of `stages`, and of the modules beside this one, which may be a plugin's."""
    files = {*SOURCES.rglob("*.py"), *(Path(module_file).parent.glob("*.py") if module_file else ())}
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(files))).hexdigest()
