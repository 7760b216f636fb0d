"""The bounds in pyproject.toml, and the lock file of what CI tests."""

import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.paths import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
WANTED = [Requirement(line) for line in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["dev"]]
BOUNDS = {canonicalize_name(each.name): each.specifier for each in WANTED}
PINS = [line for line in (ROOT / "requirements-lock.txt").read_text().splitlines() if not line.startswith("#")]
LOCKED = dict(line.split("==") for line in PINS)


def test_the_lock_file_pins_every_dependency_within_its_bounds_and_names_no_source():
    assert all(re.fullmatch(r"[a-z0-9-]+==[\w.]+", line) for line in PINS)
    assert [name for name, bounds in BOUNDS.items() if name not in LOCKED or LOCKED[name] not in bounds] == []


@pytest.mark.parametrize("name", ["ray", "torch", "transformers", "diffusers", "cache-dit"])
def test_a_library_whose_internals_are_used_is_bounded_at_the_tested_minor_version(name):
    tested = Version(LOCKED[name])
    assert f"{tested.major}.{tested.minor + 1}.0" not in BOUNDS[name]


def test_the_versions_that_ran_on_a_gpu_are_within_the_bounds():
    measured = {"torch": "2.11.0", "transformers": "5.17.0", "huggingface-hub": "1.33.0", "diffusers": "0.43.0"}
    assert all(version in BOUNDS[name] for name, version in measured.items())


def test_ci_and_the_image_install_the_locked_versions():
    for file in (".ci/run", "Dockerfile"):
        text = (ROOT / file).read_text()
        assert "--constraint requirements-lock.txt" in text
        assert all(LOCKED[name] == version for name, version in re.findall(r"(\w+)(?:\[\w+])?==([\d.]+)", text))
