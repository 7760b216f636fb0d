"""Where compiled kernels are kept, and what their keys depend on."""

import importlib
import os
import tempfile
from pathlib import Path

import pytest
import torch

from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.execution import compile_cache
from stages.execution.runtime import Runtime

VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@pytest.fixture
def folders(monkeypatch, tmp_path):
    def chosen(gpu, **environment):
        monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path), **environment})
        compile_cache.use_folder(gpu)
        return [os.environ.get(name) for name in VARIABLES]

    return chosen


def test_each_gpu_model_and_torch_build_has_a_lasting_folder(folders, monkeypatch, tmp_path):
    usual = folders("NVIDIA H200")
    assert all(Path(each).is_relative_to(tmp_path / "stagegraph/kernels") for each in usual)
    assert folders("NVIDIA H200", TORCHINDUCTOR_CACHE_DIR=f"{tempfile.gettempdir()}/torchinductor_me") == usual
    assert set(folders("NVIDIA H100")).isdisjoint(usual)
    monkeypatch.setattr(torch, "__version__", "9.0")
    assert set(folders("NVIDIA H200")).isdisjoint(usual)


def test_the_operators_own_folders_are_kept(folders):
    assert folders("NVIDIA H200", **dict(zip(VARIABLES, ("/a", "/b"), strict=True))) == ["/a", "/b"]


def test_a_folder_that_cannot_be_written_is_no_reason_not_to_start(folders, tmp_path, caplog):
    (tmp_path / "stagegraph").touch()
    assert folders("NVIDIA H200") == [None, None]
    assert "set XDG_CACHE_HOME" in caplog.text


def test_the_key_changes_with_a_plugins_source_and_with_the_size_that_is_tuned_for(monkeypatch, tmp_path):
    (tmp_path / "a_plugin.py").write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda x: torch.compiler.config.cache_key_tag)
    runtime = Runtime(StageOptions(Checkpoint("")))
    runtime.optimized = True
    tag = runtime.compile(importlib.import_module("a_plugin").double, rows=1)
    first = tag(torch.ones(3))
    assert tag(torch.zeros(3)) == first != tag(torch.ones(4))
    (tmp_path / "its_kernel.py").write_text("BLOCK = 64\n")
    compile_cache._source_digest.cache_clear()
    assert tag(torch.ones(3)) != first
