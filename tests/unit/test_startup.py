"""What the log says while a stage starts."""

import logging

from stages import startup
from tests.support.api_client import wait_until


def test_a_long_phase_is_reported_again_with_its_progress(caplog, monkeypatch):
    monkeypatch.setattr(startup, "PERIOD_S", 0.01)
    caplog.set_level(logging.INFO, "stages")
    with startup.starting("model/dit"), startup.phase("downloading", lambda: "3 GB"):
        wait_until(lambda: any(line.endswith(" s (3 GB)") for line in caplog.messages))
    startup.report("compiling")  # no stage is starting
    assert any(line.startswith("Stage model/dit is still downloading after ") for line in caplog.messages)
    changes = [line.removeprefix("Stage model/dit is ") for line in caplog.messages if "still" not in line]
    assert changes == ["loading", "downloading", "loading"]
