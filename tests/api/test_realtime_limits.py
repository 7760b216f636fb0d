"""`/v1/realtime` under keys, admission, its own limits and a shutdown, and with a history that outgrows the context."""

import json
import threading

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.support.agents.realtime_client import MANUAL, TRANSCRIBED, calling, of_type, silence, speech
from tests.support.api_client import CHAT, wait_until
from tests.support.models.tiny_lm import save_lm, user
from tests.support.servers.in_process import serve_in_process
from tests.support.servers.scripted_voice import HOLD, serve_scripted_voice

pytestmark = pytest.mark.slow
PARTS = "stages.tasks.realtime"


@pytest.fixture
def api():
    with serve_scripted_voice(max_requests=1) as client:
        yield client


def socket(api, query="", **options):
    return connect(f"ws://127.0.0.1:{api.base_url.port}/v1/realtime{query}", **options)


def is_closed(connection, code=1000):
    with pytest.raises(ConnectionClosed) as closed:
        connection.recv(10)
    return closed.value.rcvd.code == code


def failure(events):
    return events[-1]["response"]["status_details"]["error"]


def test_a_key_comes_in_a_header_or_a_subprotocol():
    with serve_scripted_voice(api_keys=["secret"]) as api:
        with (
            calling(api, key="secret"),
            socket(api, subprotocols=["realtime", "openai-insecure-api-key.secret"]) as own,
        ):
            assert (own.subprotocol, json.loads(own.recv())["type"]) == ("realtime", "session.created")
        for offered in (None, ["realtime", "openai-insecure-api-key.other"]):
            with pytest.raises(InvalidStatus, match=r"40[13]"):
                socket(api, subprotocols=offered)


def test_another_sites_page_and_an_unknown_model_are_refused(api):
    with pytest.raises(InvalidStatus, match="403"):
        socket(api, origin="https://elsewhere.example")
    with socket(api, "?model=other") as unknown:
        assert json.loads(unknown.recv())["error"]["param"] == "model"
        assert is_closed(unknown)


def test_idle_sessions_hold_no_slot_and_a_refused_answer_keeps_its_turn(api):
    lm = api.stages["lm"]
    with calling(api) as first, calling(api) as second:
        first.respond()
        first.append(silence(1) + speech())
        first.next("input_audio_buffer.speech_started")
        assert api.post(CHAT, json={"messages": user("Hi")}).status_code == 200
        lm.lines = [f"{HOLD}Mine."]
        second.send("response.create")
        wait_until(lambda: lm.running)
        first.append(silence(1))
        assert failure(first.until("response.done"))["code"] == "rate_limit_exceeded"
        lm.released = True
        second.until("response.done")
        assert first.respond()[-1]["response"]["status"] == "completed"
    assert lm.messages[-1].messages[-1].content == "Hello."


def test_audio_is_bounded(api, monkeypatch):
    monkeypatch.setattr(f"{PARTS}.transcriber.MAX_BUFFERED_S", 5)
    monkeypatch.setattr(f"{PARTS}.turns.MAX_TURN_S", 2)
    with calling(api, "ears") as caller:
        caller.append(silence(20) + speech() * 3)  # silence is not kept
        assert caller.next(TRANSCRIBED)["usage"]["seconds"] == pytest.approx(2, abs=0.04)
    with calling(api, "ears", **MANUAL) as caller:
        caller.append(silence(4) + silence(2), size=4 * 48_000)
        assert caller.next("error")["error"]["code"] == "input_audio_buffer_full"
        caller.send("input_audio_buffer.commit")
        assert caller.next(TRANSCRIBED)["usage"]["seconds"] == 4


def test_a_recording_may_be_sent_much_faster_than_it_is_handled(api, monkeypatch):
    sent = threading.Event()
    monkeypatch.setattr(f"{PARTS}.turns.InputBuffer.append", lambda *_: [] if sent.wait(10) else None)
    with calling(api, "ears") as caller:
        caller.append(silence(15 * 60), size=48_000)
        wait_until(lambda: api.app.state.sockets.held > 15 * 60 * 64_000 or not api.app.state.sockets.open, 10)
        sent.set()
        caller.send("input_audio_buffer.clear")
        assert caller.until("input_audio_buffer.cleared")
    sent.clear()
    monkeypatch.setattr("graph.api.realtime.routes.MAX_WAITING", 2**20)
    with calling(api, "ears") as caller:
        caller.append(silence(18), size=48_000)
        error = caller.next("error")["error"]
        sent.set()
        assert (error["param"], error["message"]) == (None, "at most 1 MiB of messages may wait to be handled")


def test_the_oldest_items_give_way_and_a_session_expires(api, monkeypatch):
    monkeypatch.setattr(f"{PARTS}.history.MAX_ITEMS", 2)
    monkeypatch.setattr(f"{PARTS}.session.MAX_SESSION_S", 3)
    with calling(api) as caller:
        references = [{"type": "item_reference", "id": caller.write("a" * 2000)}] * 4000
        assert caller.refusal("response.create", response={"input": references})["param"] == "response.input"
    with calling(api) as caller:
        _, oldest = caller.write("Be kind.", "system"), caller.write("One.")
        assert [each["item_id"] for each in of_type(caller.respond(), "conversation.item.deleted")] == [oldest]
        assert caller.next("error")["error"]["code"] == "session_expired"
        assert is_closed(caller.socket)


def test_a_draining_server_lets_the_turn_end_though_the_microphone_stays_open(api, monkeypatch):
    monkeypatch.setattr("graph.api.middleware.draining.IDLE_S", 0.2)
    state, lm = api.app.state, api.stages["lm"]
    lm.lines = [f"{HOLD}Goodbye."]
    with calling(api) as idle, calling(api) as busy:
        busy.speak()
        wait_until(lambda: lm.running)
        next(iter(state.sockets.open)).ended.get_loop().call_soon_threadsafe(state.drain.start)
        with pytest.raises(ConnectionClosed, match="1012"):
            idle.append(silence(10), pace_s=0.1)
        lm.released = True
        assert busy.next("response.done")["response"]["status"] == "completed"
        assert is_closed(busy.socket, 1012)


def test_a_long_history_loses_its_oldest_turns_and_leaves_room_for_the_answer(tmp_path, monkeypatch):
    with serve_in_process(model=str(save_lm(tmp_path, max_position_embeddings=256))) as api:
        stage, prompts = api.links["lm"].stage, []
        monkeypatch.setattr(stage, "start", lambda job, start=stage.start: (prompts.append(job.prompt), start(job)))
        with calling(api, instructions="Rule.", temperature=0, max_output_tokens=8) as caller:
            assert caller.session["output_modalities"] == ["text"]  # it has no voice
            assert caller.refusal("input_audio_buffer.append", audio="AAAA")["param"] == "model"
            caller.write("Pinned.", "system")
            for index in range(12):
                caller.write(f"Question {index} is here.")
            done = caller.respond(max_output_tokens=4096)[-1]["response"]
            text = stage.tokenizer.decode(prompts[-1])
            kept = [index for index in range(12) if f"Question {index} " in text]
            assert "Rule.\nPinned." in text
            assert kept == list(range(done["metrics"]["dropped_items"], 12))
            assert 1 < len(kept) < 12
            assert done["usage"]["output_tokens"] == 256 - len(prompts[-1]) >= 64

            assert failure(caller.respond(truncation="disabled"))["code"] == "context_length_exceeded"
            huge = caller.write("word " * 300)
            assert failure(caller.respond())["code"] == "context_length_exceeded"
            caller.sdk.conversation.item.delete(item_id=huge)
            caller.sdk.conversation.item.delete(item_id=done["output"][0]["id"])
            assert caller.respond()[-1]["response"]["usage"]["output_tokens"] == 8
            assert stage.tokenizer.decode(prompts[-1]) == text
