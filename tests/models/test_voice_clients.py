"""Spoken conversations with the preset `voice_agent`, through real clients. `.ci/voice-clients` runs them all.

Each asks for a story, interrupts it to ask for the weather, and gets a forced tool call and then a spoken answer.
"""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.agents.realtime_client import (
    AUDIO,
    MANUAL,
    TRANSCRIBED,
    audio_of,
    calling,
    joined,
    of_type,
    silence,
    speech,
)
from tests.support.servers.in_process import serve_in_process

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]
SCRIPTS = Path(__file__).parents[1] / "support" / "agents"
SAID = {"story": "Please tell me a long story about a dragon.", "weather": "What is the weather in London?"}
TRANSCRIPT = "response.output_audio_transcript.delta"
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
KEEP_TRACK = """() => {
  const open = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  navigator.mediaDevices.getUserMedia = (kind) => open(kind).then((got) => (([window.track] = got.getTracks()), got));
}"""


@pytest.fixture(scope="module")
def api():
    with serve_in_process(config="voice_agent", defaults={"temperature": 0}) as client:
        yield client


def words(text):
    return re.findall(r"[a-z']+", text.lower())


def check(result):
    print(json.dumps(result, indent=1))
    assert not result.get("errors")
    assert [words(turn)[-1] for turn in result["turns"]] == ["dragon", "london"]
    assert result["sent"].startswith(result["kept"])
    assert 2 <= len(words(result["kept"])) < len(words(result["sent"]))
    assert {(name, *arguments) for name, arguments in result["calls"]} == {("weather", "city")}
    assert "arguments" not in result["answer"]
    assert 0.15 < result["answer_s"] / len(words(result["answer"])) < 1.5


def run_script(api, name, folder):
    clients = Path(os.environ.get("VOICE_CLIENTS") or pytest.skip("run .ci/voice-clients, which installs the clients"))
    for stem, text in SAID.items():
        (folder / f"{stem}.pcm").write_bytes(speech(text))
    command = [clients / "bin" / "python", SCRIPTS / name, str(api.base_url.join("/v1")), folder]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr[-5000:]
    return json.loads(run.stdout)


def test_openai(api, monkeypatch):
    monkeypatch.setattr("secrets.randbits", lambda _: 0)  # the voice's seed, since Whisper mishears some of its takes
    with calling(api, timeout_s=120, instructions="You are a storyteller.", max_output_tokens=80) as caller:
        caller.speak(SAID["story"], pace_s=0.1)
        events = caller.until(AUDIO)
        story, weather = events[-1]["item_id"], {"type": "function", "name": "weather"}
        caller.send("session.update", session={"tools": [weather | {"parameters": CITY}], "tool_choice": weather})
        time.sleep(1.5)
        caller.speak(SAID["weather"], pace_s=0.1)
        caller.sdk.conversation.item.truncate(item_id=story, content_index=0, audio_end_ms=2000)
        events += caller.until("response.function_call_arguments.done")
        call = events[-1]
        caller.until("response.done")
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "It is raining."}
        caller.sdk.conversation.item.create(item=result)
        answer, kept = caller.respond(tool_choice="none"), caller.transcript(story)
    said = {"turns": [each["transcript"] for each in of_type(events, TRANSCRIBED)], "sent": joined(events, TRANSCRIPT)}
    said |= {"kept": kept, "calls": [[call["name"], json.loads(call["arguments"])]]}
    check(said | {"answer": joined(answer, TRANSCRIPT), "answer_s": len(audio_of(answer)) / 48_000})

    with calling(api, "openai/whisper-base", timeout_s=120, **MANUAL) as caller:  # what a listener had heard by then
        caller.append(audio_of(events)[: 2000 * 48])
        caller.send("input_audio_buffer.commit")
        heard = words(caller.next(TRANSCRIBED)["transcript"])
    assert heard[: len(words(kept))] == words(kept)
    assert len(heard) <= len(words(kept)) + 1


def test_the_playground(api, tmp_path):
    """The fake microphone cannot wait for the answer, so it is muted until then."""
    from tests.support.browser import chromium_with_microphone, expect, field, press, status, visiting

    sound = silence(1) + speech(SAID["story"]) + silence(4) + speech(SAID["weather"]) * 100
    with chromium_with_microphone(sound, tmp_path) as browser, visiting(browser, api, "talk") as page:
        page.evaluate(KEEP_TRACK)
        field(page, "Instructions").fill("You are a storyteller.")
        field(page, "Call a clock tool").select_option("required")
        press(page, "Start talking")
        expect(status(page)).to_have_text("Hearing you")
        expect(status(page)).not_to_have_text("Hearing you")
        page.evaluate("track.enabled = false")
        expect(status(page)).to_have_text("Speaking", timeout=120_000)
        page.wait_for_timeout(1000)
        page.evaluate("track.enabled = true")
        expect(page.get_by_text("You interrupted")).to_be_visible()
        press(page, "Stop")
        print(bubbles := page.locator(".log > div").all_inner_texts())
        page.screenshot(path=tmp_path / "talk.png")
    assert words(bubbles[0])[-1] == "dragon"
    assert bubbles[1].startswith("get_time: ")
    assert not bubbles[2].startswith("{")
    assert words(bubbles[2].partition("You interrupted")[0])


def test_pipecat(api, tmp_path):
    check(run_script(api, "with_pipecat.py", tmp_path))


def test_livekit(api, tmp_path):
    check(result := run_script(api, "with_livekit.py", tmp_path))
    assert words(result["dictated"])[-1] == "london"
