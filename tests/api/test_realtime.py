"""Conversations at `/v1/realtime` through OpenAI's package, on scripted stages and the real voice detector."""

import base64
import itertools
import json
import time

import av
import numpy as np
import pytest
from scipy import signal

from stages.errors import GenerationFailed
from stages.tasks.realtime.settings import DEFAULT_INSTRUCTIONS
from tests.support.agents.realtime_client import (
    AUDIO,
    MANUAL,
    TRANSCRIBED,
    audio_of,
    calling,
    joined,
    loudest_hz,
    of_type,
    silence,
    speech,
)
from tests.support.api_client import in_flight, wait_until
from tests.support.servers.scripted_voice import HOLD, WORD_MS, serve_scripted_voice

pytestmark = pytest.mark.slow
TRANSCRIPT, TEXT = "response.output_audio_transcript.delta", "response.output_text.delta"
WEATHER = {"type": "function", "name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
STORY = "I am extraordinarily, uncharacteristically well. So are you."


@pytest.fixture(scope="module")
def server():
    with serve_scripted_voice() as client:
        yield client


@pytest.fixture
def api(server):
    for name, stage in server.stages.items():
        stage.reset()
        setattr(server, name, stage)
    yield server
    wait_until(lambda: not in_flight(server), 10)


def prompt(api):
    """What the chat model was last given, less the instructions."""
    return [(each.role, each.content) for each in api.lm.messages[-1].messages[1:]]


def test_a_spoken_turn_is_detected_transcribed_and_answered_aloud(api):
    api.decoder.lines, api.lm.lines = ["How are you?"], ["Very *well*. And you?"]
    with calling(api) as caller:
        caller.append(silence(3) + speech() + silence(1), size=4801)  # so that samples are split between events
        events = caller.until("response.done")
    assert [kind for kind, _ in itertools.groupby(event["type"] for event in events)] == [
        *(f"input_audio_buffer.{name}" for name in ("speech_started", "speech_stopped", "committed")),
        *("conversation.item.added", "conversation.item.done", TRANSCRIBED.replace("completed", "delta"), TRANSCRIBED),
        *("response.created", "response.output_item.added", "conversation.item.added", "response.content_part.added"),
        *(TRANSCRIPT, AUDIO, TRANSCRIPT, AUDIO, "response.output_audio.done", "response.output_audio_transcript.done"),
        *("response.content_part.done", "conversation.item.done", "response.output_item.done", "response.done"),
    ]
    started, stopped, committed = events[:3]
    assert started["item_id"] == stopped["item_id"] == committed["item_id"] == events[6]["item_id"]
    assert started["audio_start_ms"] == pytest.approx(3000 - 300, abs=150)
    assert stopped["audio_end_ms"] == pytest.approx(3000 + len(speech()) / 48 + 500, abs=250)
    assert events[6]["transcript"] == "How are you?"
    assert events[6]["usage"]["seconds"] == (stopped["audio_end_ms"] - started["audio_start_ms"]) / 1000
    assert api.lm.messages[0].messages[0].content == DEFAULT_INSTRUCTIONS
    assert prompt(api) == [("user", "How are you?")]
    assert joined(events, TRANSCRIPT) == "Very well. And you?"
    assert (len(audio_of(events)), loudest_hz(audio_of(events), 24_000)) == (4 * WORD_MS * 48, 440)
    done = events[-1]["response"]
    assert (done["status"], done["usage"]["input_tokens"], done["usage"]["output_tokens"]) == ("completed", 7, 4)
    assert done["output"][0]["content"] == [{"type": "output_audio", "transcript": "Very well. And you?"}]
    assert list(done["metrics"]["first_audio_stages"]) == ["decoder", "lm", "talker", "code2wav"]
    assert sum(done["metrics"]["first_audio_stages"].values()) <= done["metrics"]["first_audio_ms"]


def test_the_voice_begins_with_the_first_clause_that_is_not_tiny_and_goes_on_in_sentences(api):
    api.lm.lines = [f"Well, it rains in Oslo, and{HOLD} it is cold in Bergen, too. So it is, I fear."]
    with calling(api) as caller:
        caller.send("response.create")
        caller.next(AUDIO)
        api.lm.released = True
        done = caller.next("response.done")["response"]
    passages = ["Well, it rains in Oslo,", "and it is cold in Bergen, too.", "So it is, I fear."]
    assert [passage.text for passage in api.talker.messages] == passages
    assert done["output"][0]["content"][0]["transcript"] == " ".join(passages)


def test_recordings_sent_faster_than_they_play_keep_each_whole_answer(api):
    api.decoder.lines, api.lm.lines = ["One.", "Two."], [STORY]
    with calling(api) as caller:
        for _ in range(2):
            caller.speak()
            caller.until("response.done")
    assert prompt(api) == [("user", "One."), ("assistant", STORY), ("user", "Two.")]


def test_an_interruption_stops_the_stages_and_keeps_what_was_heard(api):
    api.decoder.lines, api.lm.lines = ["Stop."], [f"{STORY} And{HOLD} more."]
    with calling(api) as caller:
        caller.write("Go on.")
        caller.send("response.create")
        first = caller.next(AUDIO)
        time.sleep(1.05)
        assert api.lm.running == 1
        caller.append(speech())
        events = caller.until("conversation.item.truncated")
        played_ms = 1000 * (events[-1]["at"] - first["at"])
        done = of_type(events, "response.done")[0]["response"]
        assert (done["status"], done["status_details"]["reason"]) == ("cancelled", "turn_detected")
        wait_until(lambda: not any(stage.running for stage in api.stages.values()), 10)
        assert events[-1]["audio_end_ms"] == pytest.approx(played_ms, abs=300)
        assert caller.transcript(first["item_id"]) == " ".join(
            STORY.split()[: (events[-1]["audio_end_ms"] + 100) // 500]
        )

        # The client knows better. Times by characters would put the end of the third word after 1,400 ms.
        heard = {399: "", 400: "I", 10**6: STORY, 2400: "I am extraordinarily, uncharacteristically well."}
        for end_ms, words in (heard | {1399: "I am", 1400: "I am extraordinarily,"}).items():
            caller.sdk.conversation.item.truncate(item_id=first["item_id"], content_index=0, audio_end_ms=end_ms)
            assert caller.transcript(first["item_id"]) == words
        caller.append(silence(0.8))
        caller.until("response.done")
    assert prompt(api) == [("user", "Go on."), ("assistant", "I am extraordinarily,"), ("user", "Stop.")]


def test_a_live_microphone_interrupts_an_answer_that_is_made_but_still_playing(api):
    api.lm.lines = [" ".join([STORY] * 3)]
    with calling(api) as caller:
        caller.append(silence(1.3), pace_s=0.1)
        item = caller.respond()[-1]["response"]["output"][0]
        caller.append(silence(0.5) + speech()[:24_000], pace_s=0.1)
        heard_ms = caller.next("conversation.item.truncated")["audio_end_ms"]
        assert 500 <= heard_ms < 3000
        assert caller.transcript(item["id"]) == " ".join(STORY.split()[: (heard_ms + 100) // 500])


def test_without_an_aligner_the_heard_words_are_estimated():
    with serve_scripted_voice(aligner=False) as api, calling(api) as caller:
        api.stages["lm"].lines = ["Red cat. Big dog ran off."]
        item = caller.respond()[-1]["response"]["output"][0]
        caller.send("conversation.item.truncate", item_id=item["id"], content_index=0, audio_end_ms=2200)
        assert caller.transcript(item["id"]) == "Red cat. Big dog"


def test_a_pause_in_a_turn_gets_one_answer_and_noise_gets_none(api):
    api.decoder.lines = [f"{HOLD}Book a table", "for two.", "", "Thanks."]
    with calling(api) as caller:
        caller.speak()
        caller.append(speech())
        for _ in range(2):
            caller.until("input_audio_buffer.speech_started")
        api.decoder.released = True
        caller.until(TRANSCRIBED)
        caller.append(silence(0.8))
        caller.until("response.done")
        assert prompt(api) == [("user", "Book a table\nfor two.")]
        caller.append(np.random.default_rng(0).integers(-3000, 3000, 48_000, np.int16).tobytes())
        caller.speak()
        assert caller.next(TRANSCRIBED)["transcript"] == ""
        caller.speak()
        assert len(of_type(caller.until("response.done"), "input_audio_buffer.speech_started")) == 1
    assert len(api.lm.messages) == 2
    assert prompt(api)[1:] == [("assistant", "Good day."), ("user", "Thanks.")]


def test_coughs_that_cancel_an_answer_before_its_first_word_do_not_lose_the_question(api):
    api.decoder.lines, api.lm.lines = ["Why?", "", ""], [f"{HOLD}Never.", f"{HOLD}Never.", "Because."]
    with calling(api) as caller:
        caller.speak()
        for left in (2, 1):
            wait_until(lambda left=left: len(api.lm.lines) == left)
            caller.speak()
            assert caller.next("response.done")["response"]["status"] == "cancelled"
        assert joined(caller.until("response.done"), TRANSCRIPT) == "Because."
    assert prompt(api) == [("user", "Why?")]


def test_detection_can_leave_responses_and_interruptions_to_the_client(api):
    api.lm.lines = [f"One.{HOLD} Two."]
    detection = {"type": "semantic_vad", "eagerness": "low", "create_response": False, "interrupt_response": False}
    with calling(api, audio={"input": {"turn_detection": detection}}) as caller:
        caller.send("response.create")
        caller.append(speech() + silence(0.8) + speech() + silence(1.5))
        assert len(of_type(caller.until(TRANSCRIBED), "input_audio_buffer.committed")) == 1
        assert caller.refusal("response.create")["code"] == "conversation_already_has_active_response"
        api.lm.released = True
        assert caller.next("response.done")["response"]["status"] == "completed"
        caller.send("input_audio_buffer.clear")
        assert [event["type"] for event in caller.until("input_audio_buffer.cleared")] == ["input_audio_buffer.cleared"]


def test_manual_commits_and_a_cancelled_text_response(api):
    api.decoder.lines, api.lm.lines = [f"{HOLD}Count."], [f"<think> Hm. </think> One two{HOLD} three"]
    with calling(api, output_modalities=["text"], **MANUAL) as caller:
        caller.append(speech())
        caller.send("input_audio_buffer.clear")
        assert caller.refusal("input_audio_buffer.commit")["code"] == "input_audio_buffer_commit_empty"
        caller.append(speech() + silence(2))
        caller.send("input_audio_buffer.commit")
        caller.send("response.create", response={"metadata": {"mine": "1"}})
        assert caller.next("response.created")["response"]["metadata"] == {"mine": "1"}
        assert caller.refusal("response.create")["code"] == "conversation_already_has_active_response"
        api.decoder.released = True
        assert caller.next(TRANSCRIBED)["usage"]["seconds"] == pytest.approx(len(speech()) / 48_000 + 2, abs=0.001)
        assert [caller.next(TEXT)["delta"], caller.next(TEXT)["delta"]] == ["One", " two"]
        caller.sdk.response.cancel()
        done = caller.next("response.done")["response"]
        assert done["status_details"] == {"type": "cancelled", "reason": "client_cancelled"}
        assert done["output"][0]["content"] == [{"type": "output_text", "text": "One two"}]
        assert caller.refusal("response.cancel")["code"] == "response_cancel_not_active"
    assert prompt(api) == [("user", "Count.")]
    assert not api.talker.messages


def test_a_tool_call_and_its_result(api):
    api.lm.lines = [f"Let me see. {CALL}", "It rains.", CALL]
    with calling(api, tools=[WEATHER]) as caller:
        caller.write("Weather?")
        events = caller.respond()
        message, call = events[-1]["response"]["output"]
        assert (message["content"][0]["transcript"], call["name"]) == ("Let me see.", "weather")
        assert [event["type"] for event in events[-7:-1]] == [
            *("response.output_item.added", "conversation.item.added", "response.function_call_arguments.delta"),
            *("response.function_call_arguments.done", "conversation.item.done", "response.output_item.done"),
        ]
        assert json.loads(events[-4]["arguments"]) == json.loads(call["arguments"]) == {"city": "Oslo"}
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "rain"}
        assert caller.refusal("conversation.item.create", item=result | {"call_id": "x"})["param"] == "item.call_id"
        caller.sdk.conversation.item.create(item=result)
        assert joined(caller.respond(), TRANSCRIPT) == "It rains."
        _, _, asked, answered = api.lm.messages[-1].messages
        assert (asked.content, asked.tool_calls, answered.content) == ("Let me see.", (answered.answers,), "rain")

        cut = caller.respond(tool_choice={"type": "function", "name": "weather"}, max_output_tokens=4)[-1]["response"]
        assert (cut["status"], cut["output"]) == ("incomplete", [])  # a client would run half a call
    assert [request.tools.required for request in api.lm.messages] == [False, False, True]


def test_a_result_that_comes_after_more_talk_follows_its_call_at_the_end_of_the_prompt(api):
    api.lm.lines = [f"Let me see. {CALL}", "Still looking."]
    with calling(api, tools=[WEATHER], output_modalities=["text"]) as caller:
        caller.write("Weather?")
        call_id = caller.respond()[-1]["response"]["output"][1]["call_id"]
        caller.write("Are you there?")
        caller.respond()
        caller.sdk.conversation.item.create(item={"type": "function_call_output", "call_id": call_id, "output": "rain"})
        caller.respond()
    said = [(each.content, len(each.tool_calls)) for each in api.lm.messages[-1].messages[1:]]
    assert said == [("Weather?", 0), ("Let me see.", 0), ("Are you there?", 0), ("Still looking.", 1), ("rain", 0)]


def test_items_are_inserted_and_deleted_and_a_response_can_stay_out_of_the_conversation(api):
    with calling(api, output_modalities=["text"]) as caller:
        last, gone = caller.write("Last."), caller.write("Gone.")
        caller.write("First.", "assistant", previous_item_id="root")
        content = [{"type": "input_audio", "audio": base64.b64encode(speech()).decode()}]
        item = {"id": "mine", "type": "message", "role": "user", "content": content}
        caller.sdk.conversation.item.create(item=item, previous_item_id=last)
        assert caller.next("conversation.item.added")["previous_item_id"] == last
        assert caller.refusal("conversation.item.create", item=item)["code"] == "item_create_duplicate_item_id"
        caller.sdk.conversation.item.delete(item_id=gone)
        aside = caller.respond(
            conversation="none", input=[{"type": "item_reference", "id": last}], instructions="Sum up."
        )
        assert not of_type(aside, "conversation.item.added")
        assert [each.content for each in api.lm.messages[-1].messages] == ["Sum up.", "Last."]
        caller.respond()
    assert api.lm.messages[-1].messages[0].content == DEFAULT_INSTRUCTIONS
    assert prompt(api) == [("assistant", "First."), ("user", "Last.\nHello.")]


def test_a_transcription_session(api):
    api.decoder.lines = ["Eins.", "Zwei."]
    wanted = {"transcription": {"model": "gpt-4o-transcribe", "language": "de", "prompt": "Zahlen"}}
    session = {
        "type": "transcription",
        "include": ["item.input_audio_transcription.logprobs"],
        "audio": {"input": wanted},
    }
    with calling(api, "ears") as caller:
        assert caller.session["type"] == "transcription"
    with calling(api, "gpt-realtime-whisper", query={"intent": "transcription"}, **session) as caller:
        caller.append((speech() + silence(1)) * 2, size=10**6)
        done = [caller.next(TRANSCRIBED), caller.next(TRANSCRIBED)]
        assert [(each["transcript"], each["logprobs"][0]["logprob"]) for each in done] == [
            ("Eins.", -0.25),
            ("Zwei.", -0.25),
        ]
        assert "transcription session" in caller.refusal("response.create")["message"]
    assert [(window.language, window.prompt) for window in api.decoder.messages] == [("de", "Zahlen")] * 2
    assert not api.lm.messages


@pytest.mark.parametrize(("kind", "codec"), [("audio/pcmu", "pcm_mulaw"), ("audio/pcma", "pcm_alaw")])
def test_telephone_audio(api, kind, codec):
    def coder(mode):
        context = av.CodecContext.create(codec, mode)
        context.sample_rate, context.layout, context.format = 8000, "mono", "s16"
        return context

    frame = av.AudioFrame.from_ndarray(np.frombuffer(speech(rate=8000), "<i2")[None], "s16", "mono")
    frame.sample_rate, formats = 8000, {"format": {"type": kind}}
    with calling(api, audio={"input": formats | {"turn_detection": None}, "output": formats}) as caller:
        caller.append(b"".join(map(bytes, coder("w").encode(frame))), size=160)
        caller.send("input_audio_buffer.commit")
        (answer,) = coder("r").decode(av.Packet(audio_of(caller.respond())))
    assert (answer.samples, loudest_hz(answer.to_ndarray().tobytes(), 8000)) == (2 * WORD_MS * 8, 440)
    assert np.abs(answer.to_ndarray()).max() == pytest.approx(2**13, rel=0.05)
    sent, heard = np.frombuffer(speech(rate=16_000), "<i2") / 2**15, api.decoder.messages[0].wave
    assert signal.correlate(heard, sent, method="fft").max() / np.linalg.norm(heard) / np.linalg.norm(sent) > 0.9


def test_a_failure_ends_only_its_turn(api):
    api.decoder.lines, api.lm.lines = [GenerationFailed("deaf")], [GenerationFailed("mute")]
    with calling(api) as caller:
        caller.speak()
        events = caller.until("response.done")
        assert of_type(events, TRANSCRIBED.replace("completed", "failed"))[0]["error"]["message"] == "deaf"
        assert events[-1]["response"]["status_details"]["error"]["message"] == "deaf"
        assert not api.lm.messages
        for status in ("failed", "completed"):
            caller.speak()
            assert caller.next("response.done")["response"]["status"] == status


def test_half_a_question_is_not_answered_until_the_client_has_been_told(api):
    api.decoder.lines = [GenerationFailed("deaf"), "for two."]
    with calling(api, **MANUAL) as caller:
        for _ in range(2):
            caller.append(speech())
            caller.send("input_audio_buffer.commit")
        for conversation in ("none", "auto"):
            details = caller.respond(conversation=conversation)[-1]["response"]["status_details"]
            assert details["error"]["message"] == "deaf"
        assert not api.lm.messages
        for conversation in ("none", "auto"):
            assert caller.respond(conversation=conversation)[-1]["response"]["status"] == "completed"


def message(**part):
    return {"type": "conversation.item.create", "item": {"type": "message", "role": "user", "content": [part]}}


def update(**session):
    return {"type": "session.update", "session": {"instructions": "Changed.", **session}}


MALFORMED = [
    *((raw, "message") for raw in ("{", "[]", "", b"\xff\x00", "[" * 10**5)),
    *((event, "type") for event in ({}, {"type": []}, {"type": "output_audio_buffer.clear"})),
    *(({"type": "input_audio_buffer.append", "audio": audio}, "audio") for audio in (None, 7, "a", "é", "AA AA")),
    ({"type": "session.update", "session": []}, "session"),
    (update(audio=3), "session.audio"),
    (update(voice="ash"), "session.voice"),
    (update(model="other"), "model"),
    (update(instructions="\ud800"), "session.instructions"),
    (update(max_output_tokens=0), "session.max_output_tokens"),
    *((update(**{name: [1]}), f"session.{name}") for name in ("tool_choice", "max_output_tokens", "truncation")),
    (update(output_modalities=["video"]), "session.output_modalities.0"),
    (update(tools=[{"type": "mcp"}]), "tools"),
    (update(tools=[WEATHER, WEATHER]), "tools"),
    (update(audio={"output": {"voice": "nobody"}}), "audio.output.voice"),
    (update(audio={"input": {"format": {"type": "audio/opus"}}}), "session.audio.input.format.type"),
    (update(audio={"input": {"format": {"type": "audio/pcmu", "rate": 24000}}}), "session.audio.input.format"),
    (update(audio={"input": {"turn_detection": {"threshold": 2}}}), "session.audio.input.turn_detection.threshold"),
    (update(audio={"input": {"transcription": {"model": "chat"}}}), "audio.input.transcription.model"),
    ({"type": "conversation.item.create", "item": {}}, "item.type"),
    ({"type": "conversation.item.create", "item": {"type": "function_call", "name": "f", "arguments": "{"}}, "item"),
    (message(type="input_text"), "item.content.0.text"),
    (message(type="input_text", text="\ud800"), "item.content.0.text"),
    (message(type="input_text", text="a" * 2**21), "item.content.0.text"),
    (message(type="input_image", image_url="data:,"), "item.content.0.type"),
    (message(type="input_audio", audio="AA=="), "item.content.0.audio"),
    (message(type="input_text", text="Hi") | {"previous_item_id": "none"}, "previous_item_id"),
    ({"type": "conversation.item.retrieve", "item_id": "none"}, "item_id"),
    ({"type": "conversation.item.truncate", "item_id": "none", "audio_end_ms": -1}, "audio_end_ms"),
    ({"type": "response.create", "response": {"metadata": {"a": 1}}}, "response.metadata.a"),
    ({"type": "response.create", "response": {"input": [{"type": "item_reference"}]}}, "response.input.0.id"),
]


def test_a_malformed_event_gets_an_error_and_changes_nothing(api):
    with calling(api) as caller:
        for event, field in MALFORMED:
            is_object = isinstance(event, dict)
            caller.socket.send(json.dumps(event | {"event_id": "mine"}) if is_object else event)
            (error,) = (each["error"] for each in caller.until("error"))
            assert (error["type"], error["param"]) == ("invalid_request_error", field), (event, error)
            assert error["event_id"] == ("mine" if is_object else None)
        updated = caller.update(tracing="auto", audio={"input": {"noise_reduction": {"type": "far_field"}}})
        assert updated["session"] == caller.session
        assert caller.session["audio"]["input"]["transcription"] == {"model": "default"}  # pipecat takes no more
        assert updated["ignored_fields"] == ["tracing", "audio.input.noise_reduction"]
        caller.speak()
        assert caller.next("response.done")["response"]["status"] == "completed"
    assert prompt(api) == [("user", "Hello.")]


def test_a_client_that_leaves_stops_the_stages(api):
    api.decoder.lines, api.lm.lines = [f"{HOLD}Wait."], [f"{HOLD}Never."]
    with calling(api, **MANUAL) as caller:
        caller.send("response.create")
        caller.append(speech())
        caller.send("input_audio_buffer.commit")
        wait_until(lambda: api.lm.running and api.decoder.running, 10)
    wait_until(lambda: not api.lm.running and not api.decoder.running, 10)
