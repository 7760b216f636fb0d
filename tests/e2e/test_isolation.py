"""One misbehaving client slows no other on a real server. Runs the command `python -m benchmarks.isolation`."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT


@pytest.mark.long
@pytest.mark.parametrize("loads", [[], ["burst"]], ids=["rough clients", "burst"])
def test_no_client_hurts_another_on_a_real_server(loads):
    """It needs an idle machine, since it times the replies."""
    subprocess.run([sys.executable, "-m", "benchmarks.isolation", *loads], cwd=ROOT, check=True)
