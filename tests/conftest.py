import os

import pytest
import torch

from tests.support.models import tiny_glm
from training.tiny_qwen import build_pipeline

torch.set_num_threads(1)  # the models are tiny, and the servers need the other cores

# The longest files begin first, so that no worker is left with one at the end.
LONGEST = ["served", "e2e/test_speech", "e2e/test_plugins", "e2e/test_demo", "e2e/test_cluster", "api/test_jobs"]


def pytest_addoption(parser, pluginmanager):
    """The settings in pyproject.toml must also parse with pytest alone, as on a GPU host."""
    if not pluginmanager.hasplugin("xdist"):
        parser.addoption("--dist", dest="unused_dist")
        parser.addoption("--no-loadscope-reorder", action="store_true")
    if not pluginmanager.hasplugin("timeout"):
        parser.addini("timeout", "unused without pytest-timeout")


def pytest_configure(config):
    """Each worker keeps to its own cores, since servers that contend for them take several times as long."""
    config.addinivalue_line("markers", "xdist_group: tests that run on one worker")
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[int(worker[2:]) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])] or cores)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The files that need the shared server run together, on one worker. Marks the quick set too."""
    served = {item.path for item in items if item.path.parent.name == "e2e" and "server" in item.fixturenames}
    for item in items:
        item.group = "served" if item.path in served else f"{item.path.parent.name}/{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(item.group))
        if item.path.parent.name not in ("e2e", "gpu") and not any(map(item.get_closest_marker, ("slow", "long"))):
            item.add_marker(pytest.mark.quick)
    items.sort(key=lambda item: [*LONGEST, item.group].index(item.group))


def _own_data_folder(tmp_path_factory):
    """Jobs and voices go neither to the user's folder nor to another test file's servers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(folder := tmp_path_factory.mktemp("data")))
        patch.delenv("STAGEGRAPH_DATABASE", raising=False)
        patch.delenv("STAGEGRAPH_API_KEYS", raising=False)
        yield folder


session_data = pytest.fixture(_own_data_folder, scope="session", autouse=True, name="session_data")
data_home = pytest.fixture(_own_data_folder, scope="module", autouse=True, name="data_home")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_glm.save_checkpoint(folder)
    return folder


@pytest.fixture(scope="session")
def reference(checkpoint):
    return tiny_glm.Reference(checkpoint)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """diffusers' pipeline for a tiny Qwen-Image, and in `folder` what it saved."""
    pipeline = build_pipeline()
    pipeline.folder = tmp_path_factory.mktemp("qwen")
    pipeline.save_pretrained(pipeline.folder)
    return pipeline
