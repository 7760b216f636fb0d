"""Which speech stages a server gets, and what it says of those that it lacks."""

import os
import socket
import subprocess
import sys

import pytest

import graph
from graph.config.load import load_config
from graph.deploy.plan import plan_stages
from graph.runtime.served_models import open_served_models
from tests.support.models.tiny_speech import save_qwen3_aligner
from tests.support.paths import ROOT
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import SPEECH, refused_param

pytestmark = pytest.mark.slow

WITH_NO_HUB = """
from tests.support.api_client import CHAT, GENERATIONS
from tests.support.speech_client import SPEECH, VOICES
from tests.support.servers.in_process import serve_in_process
with serve_in_process() as api:
    assert api.post(GENERATIONS, json={"prompt": "a red circle", "num_inference_steps": 1}).status_code == 200
    assert (api.get("/health").status_code, len(api.get("/v1/models").json()["data"])) == (200, 1)
    for reply in api.post(SPEECH, json={"input": "Hello.", "model": "tts-1"}), api.get(VOICES):
        print(reply.status_code, reply.json()["error"]["message"])
"""


def shares(**args):
    config = load_config(args)
    return {each.spec.name: each.share for each in plan_stages(config, open_served_models(config))}


def test_the_stages_that_each_start_gets():
    pictures = dict.fromkeys(("ar", "dit", "vae"), 0.33)
    assert shares(num_gpus=1, aligner="none") == {**pictures, "talker": 0, "code2wav": 0}
    assert shares(num_gpus=1, speech_model="none") == shares(num_gpus=1, model="stagegraph-demo") == pictures
    voice = {"talker": 1, "code2wav": 0.495, "aligner": 0.495}
    assert shares(num_gpus=2, config="qwen3_tts", load_format="dummy", colocate="none") == voice


@pytest.mark.parametrize(
    ("args", "deployments"),
    [
        ({"num_gpus": 0}, "ar dit vae talker+code2wav+aligner"),
        ({"num_gpus": 1}, "ar dit vae talker+code2wav aligner"),
        ({"num_gpus": 0, "stages": {"code2wav": {"num_replicas": 2}}}, "ar dit vae talker+aligner code2wav"),
        ({"num_gpus": 0, "model": "piper"}, "talker code2wav aligner"),
        ({"num_gpus": 1, "config": "qwen3_tts", "load_format": "dummy"}, "talker+code2wav+aligner"),
        ({"num_gpus": 3, "config": "qwen3_tts", "load_format": "dummy"}, "talker code2wav aligner"),
    ],
)
def test_the_stages_that_the_demo_and_the_presets_colocate(args, deployments):
    plans = plan_stages(config := load_config(args), open_served_models(config))
    assert " ".join(dict.fromkeys(each.deployment for each in plans)) == deployments


def test_with_no_hub_pictures_work_and_the_speech_routes_say_why_they_do_not(tmp_path):
    environment = {**os.environ, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    run = subprocess.run([sys.executable, "-c", WITH_NO_HUB], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("400 model: the default voice could not be fetched") == 2


def test_with_no_aligner_word_times_are_refused():
    with serve_in_process(model="en_US-ljspeech-medium", aligner="none") as api:
        assert refused_param(api.post(SPEECH, json={"input": "Hello.", "word_timestamps": True})) == "word_timestamps"
        assert api.post(SPEECH, json={"input": "Hello."}).status_code == 200


def test_a_bad_setup_names_its_key(tmp_path):
    aligner = str(save_qwen3_aligner(tmp_path))
    for args, words in [
        ({"speech_model": "/no/such/folder"}, "speech_model: '/no/such/folder' is neither"),
        ({"speech_model": aligner}, "speech_model: .* is another kind of model"),
        ({"model": "piper", "speech_model": "piper"}, "speech_model: model= is a speech model already"),
        ({"model": aligner}, "model: .* is an aligner"),
        ({"model": "stagegraph-demo", "aligner": aligner}, "aligner: this server has no speech model"),
        ({"aligner": "stagegraph-demo"}, "aligner: .* is another kind of model"),
        ({"stages": {"talker": {"num_gpus": 1}}}, "stages.talker.num_gpus: this stage runs only on the CPU"),
    ]:
        with pytest.raises(graph.StartRefused, match=words):
            graph.app(args)


def test_a_second_start_does_not_wait_for_the_hub():
    open_served_models(load_config({}))
    check = (
        "from graph.config.schema import Config; from graph.runtime.served_models import open_served_models;"
        "from stages.checkpoint import ROOT;"
        "print(open_served_models(Config()).models['piper'].stages[-1].checkpoint.path(ROOT, weights=True))"
    )
    with socket.create_server(("127.0.0.1", 0)) as silent:
        environment = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        folder = subprocess.check_output([sys.executable, "-c", check], cwd=ROOT, env=environment, timeout=60)
    assert b"wav2vec2" in folder
