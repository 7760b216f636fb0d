"""Model families from plugins, with their stages in this process."""

import hashlib

import pytest

from stages.errors import BadSetup
from stages.families import open_model
from tests.support.api_client import generate_image, pixel_distance
from tests.support.models.qwen_reference import run
from tests.support.models.tiny_flux import tiny_flux
from tests.support.paths import GOLDEN
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import SPEECH, refused_param, speech_samples


@pytest.mark.parametrize(
    ("code", "cause"),
    [("import absent", "'absent'"), ("NAME = 'x'", "recognises"), ("NAME = describe = recognises = 1", "TypeError")],
)
def test_a_broken_plugin_is_named_and_stops_no_other_model(tmp_path, monkeypatch, code, cause):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[stagegraph.families]\nbroken = {tmp_path.name}\n")
    (tmp_path / f"{tmp_path.name}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    assert open_model("zai-org/GLM-Image", dummy=True).tasks["images"]
    with pytest.raises(BadSetup, match=f"plugin broken .*{cause}"):
        open_model(str(tmp_path))


VOICE_PLUGIN = """
import numpy as np
from stages.contract import Job, Model, Stage, StageSpec
from stages.tasks.speech import SpeechTask
from stages.speech.flow import talk
from stages.requests.speech import Samples

NAME = "hum"


class Hum(Stage):
    def __init__(self, options):
        pass

    def open(self, message):
        return Job()

    def step(self, jobs):
        for job in jobs:
            job.outputs, job.done = [Samples(np.full(240, 0.5, np.float32), 24_000)], 1


def recognises(checkpoint):
    return "hum" in checkpoint.read("config.json", required=False)


def describe(checkpoint):
    stages = tuple(StageSpec(name, f"{__name__}:Hum", 1) for name in ("talker", "code2wav"))
    return Model(checkpoint, stages, speech=SpeechTask(talk, lambda params, words: None, {"hum": None}))
"""


def test_a_plugins_speech_model_starts_with_no_aligner(tmp_path, monkeypatch):
    (info := tmp_path / "hum-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: hum\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[stagegraph.families]\nhum = hum_family\n")
    (tmp_path / "hum_family.py").write_text(VOICE_PLUGIN)
    (tmp_path / "config.json").write_text('{"hum": true}')
    monkeypatch.syspath_prepend(tmp_path)
    with serve_in_process(model=str(tmp_path)) as api:
        assert speech_samples(api, "Hello.").tolist() == [16384] * 240
        reply = api.post(SPEECH, json={"input": "Hello.", "word_timestamps": True})
        assert (refused_param(reply), "aligner=" in reply.text) == ("word_timestamps", True)


def test_the_released_flux_example_is_unchanged_and_matches_diffusers(tmp_path, monkeypatch):
    """If this fails, mend the source and not the sample. tests/e2e/test_plugins.py installs it and serves it on Ray."""
    example, names = (
        GOLDEN / "flux_0.1.0",
        ["pyproject.toml", "stagegraph_flux/__init__.py", "stagegraph_flux/parts.py"],
    )
    digest = hashlib.sha256(b"".join((example / name).read_bytes() for name in names)).hexdigest()
    assert digest == "2b39f541251ffb639e65d33dccb4aa99342c81534b5c776cba730d2030c9db7f"
    (info := tmp_path / "flux-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: flux\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[stagegraph.families]\nflux = stagegraph_flux\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(example)
    (pipeline := tiny_flux()).save_pretrained(tmp_path / "model")
    with serve_in_process(model=str(tmp_path / "model")) as api:
        ours = generate_image(api, prompt="a red cat", size="96x64", num_inference_steps=3, guidance_scale=2)
    assert pixel_distance(ours, run(pipeline, "a red cat", size=(96, 64), guidance_scale=2)) <= 1
