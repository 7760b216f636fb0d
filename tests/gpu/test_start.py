"""Loading onto a GPU, and stages that share a process there. Skipped where there is no GPU."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from stages.checkpoint import Checkpoint
from stages.contract import StageOptions
from stages.execution import upload
from stages.execution.cuda_graphs import CudaGraphCache
from stages.execution.runtime import Runtime
from stages.execution.streams import release_cached_memory

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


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


def test_one_stage_captures_graphs_while_another_works_and_frees_memory():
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
        Runtime(options)
        while not done.is_set():
            assert torch.ones(2**22, device="cuda").sum().item() == 2**22
            release_cached_memory()
        return torch.cuda.current_stream().cuda_stream

    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        working, capturing = first.submit(work), second.submit(capture)
    (total, own), other = capturing.result(), working.result()
    assert total == sum(range(1, 41))
    assert len({own, other, *(torch.cuda.Stream().cuda_stream for _ in range(64))} - {0}) == 2 + 32
