"""Piper voices that are added and removed while a server runs. The reference is the voice named in a config."""

import shutil

import pytest

from stagegraph.__main__ import main
from stages.models.piper import files as piper_files
from tests.support.api_client import wait_until
from tests.support.servers.live import change, listed, live_server, refusal
from tests.support.speech_client import SPEECH, VOICES, SpeechSocket, post_speech, refused_param

pytestmark = pytest.mark.slow
FIRST, SECOND = piper_files.DEFAULT.split(",")
TEXT, WAV = "The bus is late.", {"response_format": "wav"}


def copy_voice(name, folder):
    checkpoint = piper_files.find(name)
    folder.mkdir(exist_ok=True)
    for file in checkpoint.files:
        shutil.copy(checkpoint.path(file), folder)
    return folder / f"{name}.onnx"


def finished_audio(client, job):
    wait_until(lambda: client.get(f"/v1/jobs/{job}").json()["status"] in ("completed", "failed"))
    reply = client.get(f"/v1/jobs/{job}/content/audio.wav")
    assert reply.status_code == 200, client.get(f"/v1/jobs/{job}").text
    return reply.content


def test_voices_come_and_go_and_no_narration_is_stranded(tmp_path):
    own, more = copy_voice(FIRST, tmp_path / "own").parent, copy_voice(SECOND, tmp_path / "more")
    settings = {"model": str(own), "aligner": "none", "allowed_model_dirs": [str(more.parent)]}
    settings |= {"database": str(tmp_path / "db.sqlite")}
    with live_server(**settings) as server:
        first, second = server.ingresses
        for client in server.ingresses:  # so that the jobs wait
            client.app.state.job_runner.storage = type("Idle", (), {"models": {}})
        stock = post_speech(first, TEXT, voice="onyx", **WAV).content
        (more.parent / "cut.onnx").write_bytes(more.read_bytes()[: 2**20])
        shutil.copy(f"{more}.json", more.parent / "cut.onnx.json")
        assert "cut short" in refusal(first, "POST", "voices", source="cut.onnx")
        assert "allowed_model_dirs" in refusal(first, "POST", "voices", source=str(own))
        assert change(first, "POST", "voices", source=more.name, name="Guest")["name"] == "guest"
        change(first, "POST", "replicas", stage="code2wav", num_replicas=2)
        assert "guest" in second.get(VOICES).text
        spoken = {post_speech(second, TEXT, voice="guest", **WAV).content for _ in range(2)}
        assert post_speech(second, TEXT, voice="onyx", **WAV).content == stock
        job = second.post(f"{SPEECH}/jobs", json={"input": TEXT, "voice": "guest", "seed": 1, **WAV}).json()["id"]
        assert "default voice" in refusal(first, "DELETE", "voices/ljspeech")
        change(first, "DELETE", "voices/guest")
        change(first, "POST", "replicas", stage="code2wav", num_replicas=1)
        assert refused_param(second.post(SPEECH, json={"input": TEXT, "voice": "guest"})) == "voice"

    copy_voice(SECOND, own)  # which gives the config's model another list of files
    with live_server(1, **settings) as server:
        [client] = server.ingresses
        expected = post_speech(client, TEXT, voice="john", **WAV).content
        assert spoken == {expected} != {stock}
        assert finished_audio(client, job) == expected
        assert refused_param(client.post(SPEECH, json={"input": TEXT, "voice": "guest"})) == "voice"
        change(client, "DELETE", "voices/john")
        assert post_speech(client, TEXT, voice="onyx", **WAV).content == stock
        assert ("voice", "john", "applied") in listed(client)

        change(client, "POST", "models", model="stagegraph-demo")
        with SpeechSocket(client, model=str(own)) as socket:
            socket.utter("Hello.")
            change(client, "DELETE", f"models/{own}")  # which does not wait for the idle socket
            socket.send("input.text", text="Hello.")
            socket.send("input.done")
            assert "has been removed" in str(socket.until("error")[-1])


def test_a_key_that_is_added_live_gets_no_job_of_the_open_server_until_it_is_assigned(tmp_path, capsys):
    settings = {"model": str(copy_voice(FIRST, tmp_path / "own").parent), "database": str(tmp_path / "db.sqlite")}
    with live_server(1, **settings, aligner="none") as server:
        [client] = server.ingresses
        job = client.post(f"{SPEECH}/jobs", json={"input": TEXT, **WAV}).json()["id"]
        audio = finished_audio(client, job)
        client.headers["authorization"] = "Bearer " + change(client, "POST", "keys", name="guest")["key"]
        assert (client.get("/v1/jobs").json()["data"], client.get(f"/v1/jobs/{job}").status_code) == ([], 404)
        command = ["assign", *(f"{key}={value}" for key, value in settings.items())]
        assert main(command) == main([*command, "--from", "none", "--to", "guest"]) == 0
        assert capsys.readouterr().out.startswith("none: 1 job and 0 voices\n")
        assert finished_audio(client, job) == audio
