"""Loading onto a GPU, and stages that share a process there. Skipped where there is no GPU."""

import copy
import json
import os
import shlex
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from graph.serve import forking
from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.execution import upload
from stages.execution.cuda_graphs import CudaGraphCache
from stages.execution.runtime import Runtime
from stages.execution.streams import release_cached_memory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Ray, too, sets the variable only once the worker is running.
WORKER = """
import json, os, sys, some_stage, torch
os.environ["CUDA_VISIBLE_DEVICES"] = sys.argv[1]
seen = {"forked": some_stage.importer != os.getpid(), "gpu": torch.cuda.is_available()}
seen["import_saw_gpu"] = getattr(some_stage, "saw", None)
seen["result"] = getattr(some_stage, "run", lambda: None)()
print(json.dumps(seen | {"random": torch.rand(1, device="cuda").item() if seen["gpu"] else None}))
"""


def run_workers(folder, statement, *devices):
    (folder / "some_stage.py").write_text(f"import os, torch; importer = os.getpid(); {statement}")
    (folder / "worker.py").write_text(WORKER)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        servers = forking.start([], environment := dict(os.environ))
    try:
        servers.import_stages(["some_stage"])
        command = [*shlex.split(servers.runtime_env(stages=True)["py_executable"]), folder / "worker.py"]
        return [json.loads(subprocess.check_output([*command, each], env=environment, timeout=120)) for each in devices]
    finally:
        servers.close()


def test_a_fork_sees_only_its_own_gpus_and_has_its_own_random_numbers(tmp_path):
    seen = run_workers(tmp_path, "import stages.models.glm_image.dit; saw = torch.cuda.is_available()", "0", "0", "")
    assert [(each["forked"], each["gpu"]) for each in seen] == [(True, True), (True, True), (True, False)]
    assert seen[0]["import_saw_gpu"]
    assert seen[0]["random"] != seen[1]["random"]


def test_a_module_that_imports_bitsandbytes_is_forked_and_can_use_it(tmp_path):
    """diffusers imports it wherever it is installed."""
    pytest.importorskip("bitsandbytes")
    statement = """import bitsandbytes.functional as F; saw = torch.cuda.get_device_capability()
run = lambda: F.dequantize_4bit(*F.quantize_4bit(torch.full((64, 64), 3.0, device="cuda"))).mean().item()"""
    (seen,) = run_workers(tmp_path, statement, "0")
    assert (seen["forked"], seen["result"]) == (True, 3)
    assert tuple(seen["import_saw_gpu"]) == torch.cuda.get_device_capability()


def test_a_module_that_initialises_cuda_is_not_forked(tmp_path, capfd):
    (seen,) = run_workers(tmp_path, "torch.cuda.get_device_name()", "0")
    assert (seen["forked"], seen["gpu"]) == (False, True)
    assert "as an import initialised CUDA" in capfd.readouterr().err


def test_an_uploaded_module_has_its_values_its_strides_and_its_ties(monkeypatch):
    monkeypatch.setattr(upload, "CHUNK_BYTES", 1000)
    module = nn.Sequential(nn.Linear(300, 77), nn.Linear(300, 77), nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)).bfloat16()
    module[1].weight, module.empty = module[0].weight, nn.Buffer(torch.empty(0))
    module[2].to(memory_format=torch.channels_last)
    expected = copy.deepcopy(module).cuda().state_dict()
    upload.move_module(module, torch.device("cuda"))
    assert module[1].weight is module[0].weight
    for name, values in module.state_dict().items():
        assert torch.equal(values, expected[name]), name
        assert values.stride() == expected[name].stride(), name


def test_one_stage_captures_graphs_while_another_replays_and_frees_memory():
    options, done = StageOptions(Checkpoint(""), gpu=True, colocated=True), threading.Event()

    def capture():
        try:
            graphs, total = CudaGraphCache(Runtime(options)), torch.zeros((), device="cuda")

            def add(amount):
                total.add_(torch.ones(amount, device="cuda").sum())
                done.wait(0.005)  # the other thread runs in the middle of this capture

            for amount in range(1, 41):
                graphs.run(add, amount)
            return total.item(), torch.cuda.current_stream().cuda_stream
        finally:
            done.set()

    def work():
        graphs, count, replays = CudaGraphCache(Runtime(options)), torch.zeros((), device="cuda"), 0
        while not done.is_set():
            graphs.run(count.add_, 1, count=20)
            assert count.item() == (replays := replays + 20)
            assert torch.ones(2**22, device="cuda").sum().item() == 2**22
            release_cached_memory()
        return torch.cuda.current_stream().cuda_stream

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        working, capturing = first.submit(work), second.submit(capture)
    (total, own), other = capturing.result(), working.result()
    assert total == sum(range(1, 41))
    assert len({own, other, *(torch.cuda.Stream().cuda_stream for _ in range(64))} - {0}) == 2 + 32
