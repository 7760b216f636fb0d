"""The playground's Transcribe and Talk tabs, with a fake microphone and scripted stages."""

import pytest

from stages.speech.encoding import encode
from stages.tasks.realtime.formats import AudioFormat
from tests.support.agents.realtime_client import silence, speech
from tests.support.api_client import wait_until
from tests.support.browser import (
    PHONE,
    attach,
    chromium_with_microphone,
    cut_off,
    downloaded,
    expect,
    field,
    history,
    labels,
    press,
    status,
    submit,
    visiting,
)
from tests.support.servers.scripted_voice import serve_scripted_voice

KEY = "a/b+c=%41 long enough"  # a subprotocol can hold neither its marks nor its space
KEEP_SOCKET = """() => {
  const send = WebSocket.prototype.send;
  WebSocket.prototype.send = function (data) { window.socket = this; send.call(this, data); };
}"""
STORY = " ".join(f"Part {'abcdefghij'[index]}x goes on." for index in range(10))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    sound = silence(1) + speech() + silence(3) + speech() + silence(1)
    with chromium_with_microphone(sound, tmp_path_factory.mktemp("microphone")) as running:
        yield running


def test_a_conversation_with_a_tool_call_and_an_interruption(browser):
    call = '<tool_call>{"name": "get_time", "arguments": {}}</tool_call>'
    with serve_scripted_voice(api_keys=[KEY]) as api, visiting(browser, api, "talk", **PHONE) as page:
        lm = api.stages["lm"]
        api.stages["decoder"].lines, lm.lines = ["<b>Begin</b>.", "Stop."], [call, STORY, call, "Fine."]
        page.get_by_label("API key", exact=True).fill(KEY)
        press(page, "Use this key")
        field(page, "Voice").select_option("bob")
        field(page, "Call a clock tool").select_option("required")
        page.evaluate(KEEP_SOCKET)
        press(page, "Start talking")
        expect(status(page)).to_have_text("Speaking")
        page.evaluate("""socket.send('{"type": "conversation.item.retrieve", "item_id": "gone"}')""")
        expect(page.get_by_text("has no item 'gone'")).to_be_visible()
        expect(page.locator(".assistant").last).to_have_text("Fine.")
        expect(page.locator("#timeline")).to_contain_text("code2wav")
        press(page, "Stop")
        expect(history(page)).to_have_count(1)
        asked, clock, story, stop, _, _ = page.locator(".log > div").all_inner_texts()
        assert cut_off(page) == []
        wait_until(lambda: not api.app.state.sockets.open, 10)
    heard, *_, note = story.splitlines()
    assert (asked, stop) == ("<b>Begin</b>.", "Stop.")
    assert "You interrupted" in note
    assert STORY.startswith(heard)
    assert 1 <= len(heard.split()) <= 8
    said = [message.content for message in lm.messages[2].messages[1:]]
    assert said == [asked, "", clock.removeprefix("get_time: "), heard, stop]
    assert [bool(request.tools and request.tools.required) for request in lm.messages] == [True, False] * 2
    assert api.stages["talker"].messages[0].params.voice == "bob"


def test_a_recording_and_a_file_are_transcribed(browser):
    with serve_scripted_voice(models=["ears"]) as api, visiting(browser, api) as page:
        decoder = api.stages["decoder"]
        decoder.lines = ["From the microphone.", "From a file."]
        expect(page.get_by_role("tab")).to_have_text(["Transcribe"])
        assert labels(page) == [
            "Recording",
            "Language",
            "Format",
            "Names and terms to expect",
            "Translate into English",
        ]
        press(page, "Record")
        expect(page.get_by_role("button", name="Stop recording")).to_be_visible()
        page.wait_for_timeout(2500)
        press(page, "Stop recording")
        expect(page.get_by_role("button", name="Remove recording-")).to_be_visible()
        submit(page)
        expect(page.locator(".script")).to_have_text("From the microphone.")

        attach(page, "talk.mp3", encode(AudioFormat.model_validate({}).decode(speech()), "mp3", 24_000))
        field(page, "Language").select_option("de")
        field(page, "Format").select_option("srt")
        field(page, "Translate into English").check()
        submit(page)
        assert downloaded(page).decode().split("\n")[::2][:2] == ["1", "From a file."]
    assert [(each.language, each.translate) for each in decoder.messages] == [(None, False), ("de", True)]
