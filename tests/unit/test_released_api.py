"""The Python names that release 0.1.0 documents stay in their modules, and still take the calls that they took."""

import ast
import importlib
import inspect
import pkgutil

import pytest

import stagegraph
from stages import families
from tests.support.paths import GOLDEN

# One `module:name(parameters)` a line, recorded from the release. Lines may be added, but not changed.
SIGNATURES = dict(line[:-1].split("(") for line in (GOLDEN / "released_signatures.txt").read_text().splitlines())
OTHER_NAMES = [
    "stagegraph.pipeline:RequestError",
    "stages.errors:BadSetup",
    "stages.checkpoint:ROOT",
    "stages.messages:Pixels",
    "stages.flow.mesh:KeysValues",
]


@pytest.mark.parametrize("name", [*SIGNATURES, *OTHER_NAMES])
def test_a_released_name_is_defined_in_its_module_and_not_re_exported(name):
    module, _, attribute = name.partition(":")
    assert pkgutil.resolve_name(name) is not None
    statements = ast.parse(inspect.getsource(importlib.import_module(module))).body
    imported = [alias.asname or alias.name for node in statements for alias in getattr(node, "names", ())]
    assert attribute.partition(".")[0] not in imported
    if name in SIGNATURES:
        assert pkgutil.resolve_name(f"{module}:{attribute.partition('.')[0]}").__module__ == module


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_released_name_takes_its_released_arguments(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters.values()
    current = inspect.signature(pkgutil.resolve_name(name))
    current = current.replace(parameters=[each for each in current.parameters.values() if each.name != "self"])
    positional = [each.name for each in released if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    named = [each for each in released if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    required = [each.name for each in named if each.default is each.empty]
    unnamed = [each.name for each in released if each.kind == each.POSITIONAL_ONLY]

    assert list(current.parameters)[: len(positional)] == positional
    current.bind(*unnamed, **dict.fromkeys(each.name for each in named))
    current.bind(*unnamed, **dict.fromkeys(required))
    variadic = {each.kind for each in released} & {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}
    assert variadic <= {each.kind for each in current.parameters.values()}


def test_the_package_gives_pipeline_and_its_error():
    assert {stagegraph.Pipeline.__module__, stagegraph.RequestError.__module__} == {"stagegraph.pipeline"}


def test_a_plugin_is_found_by_the_released_entry_point_and_names(tmp_path, monkeypatch):
    (info := tmp_path / "outlined-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: outlined\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[stagegraph.families]\noutlined = outlined_family\n")
    (tmp_path / "config.json").write_text('{"outlined": true}')
    (tmp_path / "outlined_family.py").write_text(
        "from stages.contract import Model\n"
        f"NAME, OUTLINES = 'outlined', {{'someone/outlined': {str(tmp_path)!r}}}\n"
        "def recognises(checkpoint): return 'outlined' in checkpoint.read('config.json', required=False)\n"
        "def describe(checkpoint): return Model(checkpoint, (), about='from the plugin')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert families.open_model("someone/outlined", dummy=True).about == "from the plugin"
