"""The fork servers, with a script in the place of Ray's worker."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import torch

from graph.serve import forking
from graph.serve.forking import server
from tests.support.api_client import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")

MODULE = "import os; importer, setting = os.getpid(), os.environ.get('SETTING')\n"
WORKER = """
import json, os, sys
import numpy.random, some_stage
seen = {"forked": some_stage.importer != os.getpid(), "setting": some_stage.setting, "argv": sys.argv[1:]}
seen |= {"folder": os.getcwd(), "environment": dict(os.environ), "random": numpy.random.random()}
print(json.dumps(seen | {"leads_group": os.getpgid(0) == os.getpid()}))
"""


class Workers:
    def __init__(self, folder, module=MODULE):
        (folder / "some_stage.py").write_text(module)
        (folder / "worker.py").write_text(WORKER)
        self.folder, self.environment = folder, {**os.environ, "PYTHONPATH": str(folder), "SETTING": "usual"}
        # As after `activate` and `module load`. Bash drops the first, and reformats the second.
        self.environment |= {"PS1": "(.venv) ", "BASH_FUNC_module%%": "() { true; }"}
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            self.servers = forking.start(["numpy.random"], self.environment)
        self.servers.import_stages(["no_such_module", "some_stage"])

    def run(self, **variables):
        """Through bash, as Ray starts a worker."""
        command = ["bash", "-c", f"exec {self.servers.runtime_env(stages=True)['py_executable']} worker.py '--id=a b'"]
        environment = self.environment | variables
        return json.loads(subprocess.check_output(command, cwd=self.folder, env=environment, timeout=120))


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    yield (workers := Workers(tmp_path_factory.mktemp("forking")))
    workers.servers.close()


def test_a_fork_shares_the_imports_and_has_the_rest_of_a_new_process(workers):
    first, second = (workers.run(RAY_JOB_ID=job) for job in "12")
    assert (first["forked"], first["setting"], first["leads_group"]) == (True, "usual", True)
    assert (first["argv"], first["folder"]) == (["--id=a b"], str(workers.folder))
    assert [each["environment"]["RAY_JOB_ID"] for each in (first, second)] == ["1", "2"]
    assert "PYTORCH_NVML_BASED_CUDA_CHECK" not in first["environment"]
    assert first["random"] != second["random"]


def test_a_worker_with_variables_of_its_own_imports_for_itself(tmp_path, capfd):
    workers = Workers(tmp_path)
    try:
        seen = workers.run(SETTING="another")
        assert (seen["forked"], seen["setting"]) == (False, "another")
        assert "as it has its own SETTING\n" in capfd.readouterr().err
    finally:
        workers.servers.close()


@pytest.mark.parametrize(
    "statement",
    [
        "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
        "import ctypes as c; libc = c.CDLL(None); libc.pthread_create(c.byref(c.c_ulong()), None, libc.pause, None)",
    ],
    ids=["python", "native"],
)
def test_a_module_that_starts_a_thread_is_not_forked(statement, tmp_path, capfd):
    workers = Workers(tmp_path, MODULE + statement)
    try:
        assert not workers.run()["forked"]
        assert "as an import started a thread" in capfd.readouterr().err
    finally:
        workers.servers.close()


def test_workers_start_though_the_servers_have_died(tmp_path):
    workers = Workers(tmp_path)
    assert workers.run()["forked"]
    base = psutil.Process(workers.servers._process.pid)
    (stages,) = base.children()
    base.kill()
    wait_until(lambda: not stages.is_running() or stages.status() == psutil.STATUS_ZOMBIE)
    assert not workers.run()["forked"]
    workers.servers.close()


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_an_import_learns_the_number_of_gpus_from_another_process(monkeypatch, tmp_path):
    callers = []
    monkeypatch.setattr(server, "DRIVER", tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: callers.append(os.getpid()) or 3)
    with server.querying_gpus_elsewhere():
        assert (torch.cuda.device_count(), callers) == (3, [])
    assert (torch.cuda.device_count(), callers) == (3, [os.getpid()])


@pytest.mark.parametrize(("gpus", "asked_here"), [([(12, 1), (12, 1)], []), ([(9, 0), (8, 6)], [1])])
def test_an_import_learns_the_capability_from_another_process_if_the_gpus_share_it(
    gpus, asked_here, monkeypatch, tmp_path
):
    asked = []
    monkeypatch.setattr(server, "DRIVER", tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: asked.append(index) or gpus[index])
    with server.querying_gpus_elsewhere():
        assert torch.cuda.get_device_capability(1) == gpus[1]
    assert asked == asked_here


def test_a_process_that_has_opened_the_driver_is_not_forked(monkeypatch, tmp_path):
    monkeypatch.setattr(server, "DRIVER", tmp_path / "nvidiactl")
    with server.DRIVER.open("w"):
        assert server.reason_not_to_fork() == "initialised CUDA or NVML"
    assert server.reason_not_to_fork() in (None, "started a thread")


def test_forking_can_be_switched_off():
    assert forking.start([], {"STAGEGRAPH_FORK_WORKERS": "0"}) is None
