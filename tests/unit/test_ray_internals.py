"""Ray's private names are used in one module, which names the one that a Ray lacks."""

import ast
import runpy
from unittest import mock

import pytest

from graph.serve import ray_internals
from stages.errors import BadSetup
from tests.support.paths import ROOT

NAMED_TUPLE = {"_replace", "_make", "_asdict", "_fields"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE | {"_exit"}


def private_names(source):
    """Of a file that imports Ray: private modules, and private attributes and keywords that it does not define."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [
        f"{node.module}.{each.name}" for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names
    ]
    if not (of_ray := [path for path in imported if path.split(".")[0] == "ray"]):
        return set()
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    used = {node.attr for node in attributes} | {node.arg or "" for node in nodes if isinstance(node, ast.keyword)}
    texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    found = {text for text in texts if "._private" in text or "__internal" in text}
    return found | set(filter(is_private, (used - own) | {part for path in of_ray for part in path.split(".")}))


def test_no_other_module_uses_a_private_name_of_ray():
    files = [file for package in ("graph", "stagegraph", "stages") for file in (ROOT / package).rglob("*.py")]
    found = {str(file.relative_to(ROOT)): names for file in files if (names := private_names(file.read_text()))}
    assert list(found) == ["graph/serve/ray_internals.py"], found


@pytest.mark.parametrize(
    ("path", "named"),
    [
        ("ray.serve.handle.DeploymentBroadcastResponse._fetch_replica_results_async", "_fetch_replica_results_async"),
        ("ray.serve.request_router.RunningReplica.__init__", "_channel"),
        ("ray.serve._private.replica.Replica._on_initialized", "add_port_to_grpc_server"),
        ("ray._private.node.Node.start_head_processes", "start_api_server"),
        ("ray._private.services.get_node_ip_address", "ENABLE_RAY_CLUSTER"),
    ],
)
def test_a_ray_that_has_changed_stops_the_import(path, named, monkeypatch):
    """The name is gone, or the code that used it no longer does, so that replacing it would have no effect."""
    monkeypatch.delattr(path) if path.endswith(named) else monkeypatch.setattr(path, mock.Mock(spec=[]))
    with pytest.raises(BadSetup, match=rf"Ray [\d.]+ lacks {named} .* pip install"):
        runpy.run_path(ray_internals.__file__)
