"""When `CudaGraphCache` captures and replays, with a stand-in for torch's CUDA calls."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from stages.execution.cuda_graphs import CudaGraphCache


@pytest.fixture
def graphs(monkeypatch):
    """Every graph that has been made."""
    made = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(mock.Mock()) or made[-1])
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    for name in ("graph", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, **more: contextlib.nullcontext())
    return made


def new_cache(max_entries=None):
    weights = SimpleNamespace(address_version=0)
    runtime = SimpleNamespace(
        optimized=True,
        options=SimpleNamespace(colocated=False),
        weights=weights,
        without_compiling=contextlib.nullcontext,
    )
    return CudaGraphCache(runtime, max_entries)


def replays(graphs):
    return [graph.replay.call_count for graph in graphs]


def test_a_graph_is_replayed_until_the_weights_move(graphs):
    cache, function = new_cache(), mock.Mock()
    cache.capture(function, 4)
    cache.run(function, 4, count=3)
    assert (function.call_count, replays(graphs)) == (2, [3])
    cache.runtime.weights.address_version += 1
    cache.run(function, 4)
    assert (function.call_count, replays(graphs)) == (3, [3, 1])


def test_each_piece_runs_once_a_call_and_the_least_recently_used_shape_goes(graphs):
    cache = new_cache(2)
    for key in "abacab":
        cache.run_piecewise(key, lambda: iter([None]), None)
    assert replays(graphs) == [3, 3, 1, 1, 1, 1, 1, 1]


def test_a_failed_capture_is_ended_and_its_pool_is_not_used_again(graphs):
    cache = new_cache()
    with pytest.raises(ZeroDivisionError):
        cache.run_piecewise("a", lambda: (1 / 0 for _ in range(1)), None)
    assert (cache.capturing, graphs[0].capture_end.call_count) == (False, 1)
    cache.run_piecewise("a", lambda: iter(()), None)
    assert graphs[0].capture_begin.call_args.kwargs["pool"] is not graphs[1].capture_begin.call_args.kwargs["pool"]
