"""A chat model and two voices on one server, with defaults and a limit on requests."""

import base64
import threading

import pytest

from stages.models.piper.talker import TalkerStage
from tests.support.api_client import CHAT
from tests.support.models.tiny_lm import save_lm
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import SPEECH, SpeechSocket, refused_param, same_audio, samples, speech_samples

FIRST, SECOND = "en_US-ljspeech-medium", "en_US-john-medium"
DEFAULTS = {"speed": 2, "voice": "onyx", "language": "en-US", "extra_params": {"noise_scale": "0.1"}}
ASK = {"messages": [{"role": "user", "content": "hi"}], "seed": 1, "temperature": 0, "max_tokens": 6}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    models = [
        {"model": str(save_lm(tmp_path_factory.mktemp("lm"))), "speech_model": FIRST, "aligner": "none"},
        {"model": SECOND, "aligner": "none", "defaults": DEFAULTS},
    ]
    with serve_in_process(models=models, max_requests=1) as client:
        yield client


def spoken(api, **audio):
    reply = api.post(CHAT, json=ASK | {"audio": audio})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


def test_every_speech_model_is_listed(api):
    assert [model["id"] for model in api.get("/v1/audio/models").json()["models"]] == [FIRST, SECOND]


@pytest.mark.parametrize("model", [FIRST, SECOND])
def test_chat_speaks_with_the_model_that_it_names(api, model):
    audio = spoken(api, model=model)["message"]["audio"]
    assert same_audio(samples(base64.b64decode(audio["data"])), speech_samples(api, audio["transcript"], model=model))


@pytest.mark.parametrize("name", ["format", "response_format"])
def test_chat_takes_the_format_under_either_name(api, name):
    assert spoken(api, **{name: "flac"})["audio_metadata"]["format"] == "flac"
    assert refused_param(api.post(CHAT, json=ASK | {"audio": {name: "x"}})) == f"audio.{name}"


def test_a_default_takes_what_a_request_would(api):
    usual = speech_samples(api, "Hello.", model=SECOND)
    assert same_audio(usual, speech_samples(api, "Hello.", model=SECOND, noise_scale=0.1))
    assert not same_audio(usual, speech_samples(api, "Hello.", model=SECOND, noise_scale=0.6))


def test_the_socket_speaks_with_the_model_that_it_names_and_its_defaults(api):
    with SpeechSocket(api, model=SECOND, seed=1) as ws:
        assert same_audio(samples(ws.utter("Hello.")[1]["data"]), speech_samples(api, "Hello.", model=SECOND, speed=2))
        ws.send("session.config", extra_params={"model": SECOND})
        assert ws.utter()[0].get("param") == "model"


def test_too_much_work_is_refused_on_each_route_and_the_socket_goes_on(api, monkeypatch):
    began, release, step = threading.Event(), threading.Event(), TalkerStage.step
    monkeypatch.setattr(TalkerStage, "step", lambda *args: (began.set(), release.wait(30), step(*args)))
    with SpeechSocket(api, split_granularity="sentence") as holder, SpeechSocket(api, seed=1) as ws:
        holder.send("input.text", text="Hello. And")
        assert began.wait(30)
        for delivery in (None, "audio", "sse"):
            reply = api.post(SPEECH, json={"input": "Hello.", "stream_format": delivery})
            assert (reply.status_code, "retry-after" in reply.headers) == (429, True)
        assert ws.utter("Hello.")[0]["code"] == 429
        release.set()
        holder.utter()
        assert ws.utter("Hello.")[-1]["total_sentences"] == 1
