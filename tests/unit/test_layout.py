"""The layout of the repository. `lint-imports` checks the layers of the source; see pyproject.toml."""

import ast
import collections
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

SOURCE = ["graph", "stages", "stagegraph", "benchmarks", "training", "tests/support"]
MAX_FILES = 16
RAY_STARTERS = {"serving", "local_cluster", "Process", "quiet_environment"}  # of tests.support.servers.ray_serve


def imports(file):
    """The dotted name of everything that the file imports, at any depth."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names)


def imports_under(*folders):
    files = (file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    return [(str(file.relative_to(ROOT)), name) for file in files for name in imports(file)]


def run_without(modules, code):
    """Runs the code in a new process, in which these modules cannot be imported."""
    blocked = f"import sys; sys.modules.update(dict.fromkeys({modules}))"
    result = subprocess.run([sys.executable, "-c", f"{blocked}; {code}"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def test_no_source_folder_has_many_files():
    files = (file for folder in SOURCE for kind in ("py", "js") for file in (ROOT / folder).rglob(f"*.{kind}"))
    counts = collections.Counter(str(file.parent.relative_to(ROOT)) for file in files if file.stem != "__init__")
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES} == {}


def test_tests_and_benchmarks_share_code_only_through_tests_support():
    def is_allowed(file, name):
        if name.startswith("tests."):
            return name.startswith("tests.support.")
        return file.startswith("benchmarks/") or not name.startswith(("benchmarks", "."))

    assert [each for each in imports_under("tests", "benchmarks") if not is_allowed(*each)] == []


def test_only_end_to_end_and_gpu_tests_start_ray():
    found = imports_under("tests/unit", "tests/models", "tests/api", "tests/docs")
    starters = {f"tests.support.servers.ray_serve.{name}" for name in RAY_STARTERS}
    assert [(file, name) for file, name in found if name in starters] == []


@pytest.mark.slow
def test_the_gpu_tests_collect_with_no_pyav_and_no_other_test_tools():
    absent = ["av", "jsonschema", "litellm", "matplotlib", "playwright", "psycopg", "schemathesis", "scipy", "skimage"]
    plugins = "import os; os.environ['PYTEST_DISABLE_PLUGIN_AUTOLOAD'] = '1'"
    listed = run_without(
        absent, f"{plugins}; import pytest; sys.exit(pytest.main(['tests/gpu', '--collect-only', '-q', '-m', '']))"
    )
    assert all(f"{file.name}::" in listed for file in (ROOT / "tests/gpu").glob("test_*.py"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "absent"),
    [
        (["seeds", "cluster.placement", "cluster.faults", "cluster.ceiling"], ["av", "pytest", "torch"]),
        (["speed", "accuracy"], ["av", "pytest"]),
    ],
)
def test_the_benchmarks_import_only_what_they_need(names, absent):
    run_without(absent, "; ".join(f"import benchmarks.{name}" for name in names))
