"""Lost replicas, full memory, stuck steps, deadlines and overload, with the stages in this process."""

import asyncio
import collections
import dataclasses
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from graph.runtime.admission import Admission
from graph.runtime.driver import Driver
from graph.runtime.stage_client import Retries
from stages.contract import Job, Stage
from stages.core.step_loop import StepLoop
from stages.errors import Overloaded, RetriesExhaustedError, StageLost
from stages.messages import Latents, Progress
from tests.support.api_client import (
    GENERATIONS,
    QUICK,
    decode_image,
    generate_image,
    pixel_distance,
    sse_events,
    stage_status,
    wait_until,
)
from tests.support.servers.in_process import serve_in_process
from tests.support.speech_client import refused_param

pytestmark = pytest.mark.slow

LONG = QUICK | {"num_inference_steps": 200, "size": "512x512"}


@pytest.fixture(scope="module")
def api(checkpoint):
    with serve_in_process(model=str(checkpoint), max_requests=4) as client:
        yield client


@pytest.fixture
def calls(api, monkeypatch):
    """Counts the calls to each stage. `losses[stage]` says after how many outputs each next one is lost."""
    counts = collections.Counter()
    counts.losses, counts.spoil = collections.defaultdict(list), False
    for name, link in api.links.items():

        async def submit(message, *rest, name=name, real=link.submit):
            counts[name] += 1
            left = counts.losses[name].pop(0) if counts.losses[name] else -1
            async for item in real(message, *rest):
                if left == 0:
                    raise StageLost(name)
                left -= not isinstance(item, Progress)
                spoilt = counts.spoil and counts[name] > 1 and isinstance(item, Latents)
                yield dataclasses.replace(item, values=item.values + 1) if spoilt else item

        monkeypatch.setattr(link, "submit", submit)
    return counts


@pytest.mark.parametrize("stage", ["ar", "dit", "vae"])
def test_only_the_lost_stage_runs_again(api, calls, stage):
    expected = generate_image(api, temperature=1)
    calls.clear()
    calls.losses[stage] = [0, 1]
    assert pixel_distance(generate_image(api, temperature=1), expected) == 0
    assert calls == {"ar": 1, "dit": 1, "vae": 1} | {stage: 3}


def test_a_stream_goes_on_where_it_was_or_ends_with_an_error(api, calls):
    def stream():
        calls.clear()
        return sse_events(
            api.post(GENERATIONS, json=QUICK | {"num_inference_steps": 8, "stream": True, "partial_images": 3}).text
        )

    expected = stream()
    calls.losses["dit"] = [2]
    assert [np.asarray(decode_image(event["b64_json"])).tobytes() for event in stream()] == [
        np.asarray(decode_image(event["b64_json"])).tobytes() for event in expected
    ]
    for calls.spoil, calls.losses["dit"] in ((True, [2]), (False, [1, 1, 1])):
        found = stream()
        assert (found[0]["b64_json"], found[-1]["type"]) == (expected[0]["b64_json"], "error")


def test_tries_are_bounded(api, calls):
    calls.losses["dit"] = [0] * 9
    reply = api.post(GENERATIONS, json=QUICK)
    assert (reply.status_code, reply.headers["x-should-retry"], calls["dit"]) == (500, "false", 3)
    assert "stage dit lost its replica in all 3 tries" in reply.text


def test_a_poisonous_request_takes_no_other_with_it():
    class Replica:
        """Dies with all its calls when it meets the poison."""

        deaths = 0

        async def submit(self, message, *_):
            born = self.deaths
            await asyncio.sleep(0.01 if message == "poison" else 0.05)
            self.deaths += message == "poison"
            if self.deaths > born:
                raise StageLost("only")
            yield message

    async def flow(message, stages):
        yield await stages.call("only", message)

    async def ask(driver, message):
        return [event.item async for event in driver.run(flow, [message])]

    async def main():
        driver = Driver("m", None, {"only": (replica := Replica())}, retries=Retries(2))
        return replica, await asyncio.gather(*(ask(driver, m) for m in ("a", "poison", "b")), return_exceptions=True)

    replica, (first, poison, second) = asyncio.run(main())
    assert (first, type(poison), second, replica.deaths) == (["a"], RetriesExhaustedError, ["b"], 3)


def test_a_batch_that_does_not_fit_is_shrunk(api, monkeypatch):
    expected = [generate_image(api, seed=seed, temperature=1) for seed in range(4)]
    stage, sizes, gate = api.links["ar"].stage, [], threading.Event()
    step, wake = stage.step, stage.wake

    def cramped(jobs):
        sizes.append(len(jobs))
        if len(jobs) > 1 or jobs[0].seed == 99:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        step(jobs)

    monkeypatch.setattr(stage, "step", cramped)
    monkeypatch.setattr(stage, "wake", lambda: gate.is_set() and wake())
    with ThreadPoolExecutor(4) as pool:
        ours = pool.map(lambda seed: generate_image(api, seed=seed, temperature=1), range(4))
        wait_until(lambda: stage_status(api)["ar"]["queued"] == 4)
        gate.set()
        assert list(map(pixel_distance, ours, expected)) == [0] * 4
    assert (max(sizes), sizes[-1]) == (4, 1)
    reply = api.post(GENERATIONS, json=QUICK | {"seed": 99})
    assert (reply.status_code, "out of memory on this request alone" in reply.text) == (500, True)
    assert (api.get("/health").status_code, stage.engine.cache._allocated) == (200, {})


def test_a_stuck_step_stops_the_stage_and_an_idle_one_does_not():
    class Stuck(Stage):
        def open(self, message):
            return Job(step_cost=message)

        def step(self, jobs):
            freed.wait(jobs[0].step_cost)
            jobs[0].done = 1

    async def main():
        [item async for item in loop.submit(0)]
        await asyncio.sleep(0.6)
        assert not loop.stopped.done()
        with pytest.raises(StageLost):
            [item async for item in loop.submit(60)]

    freed, loop = threading.Event(), StepLoop(Stuck, step_timeout_s=0.3)
    asyncio.run(main())
    assert isinstance(loop.stopped.result(0), StageLost)
    freed.set()


def test_a_deadline_ends_the_request_and_its_work(api):
    assert api.post(GENERATIONS, json=LONG, headers={"x-request-timeout": "0.2"}).status_code == 504
    reply = api.post(GENERATIONS, json=LONG | {"stream": True}, headers={"x-request-timeout": "0.5"})
    assert sse_events(reply.text)[-1]["error"]["code"] == 504
    wait_until(lambda: all(link.load() == (0, 0) for link in api.links.values()), 5)
    assert api.post(GENERATIONS, json=QUICK, headers={"x-request-timeout": "1e300"}).status_code == 200
    for wrong in ("0", "-1", "nan", "soon"):
        assert (
            refused_param(api.post(GENERATIONS, json=QUICK, headers={"x-request-timeout": wrong}))
            == "x-request-timeout"
        )


def test_a_full_server_refuses_before_any_work(api, calls, monkeypatch):
    gate = threading.Event()
    monkeypatch.setattr(api.links["vae"].stage, "wake", gate.is_set)
    with ThreadPoolExecutor(4) as pool:
        accepted = pool.map(lambda _: api.post(GENERATIONS, json=QUICK), range(4))
        wait_until(lambda: calls["vae"] == 4)
        for fields in ({}, {"stream": True}):
            reply = api.post(GENERATIONS, json=QUICK | fields)
            assert (reply.status_code, reply.headers["x-should-retry"], calls["ar"]) == (429, "true", 4)
            assert 1 <= int(reply.headers["retry-after"]) <= 60
        assert api.post(GENERATIONS, content=b"{ not parsed").status_code == 429
        assert api.get("/health").status_code == 200
        gate.set()
        assert [reply.status_code for reply in accepted] == [200] * 4
    with pytest.raises(httpx.ReadTimeout):
        api.post(GENERATIONS, json=LONG, timeout=0.05)
    assert api.post(GENERATIONS, json=QUICK).status_code == 200


@pytest.mark.parametrize("service_s", [0.1, 1.0])
def test_at_ten_times_capacity_the_wait_stays_near_its_bound(service_s):
    """One server that takes requests in turn, on a clock of the test's own."""
    now, rng, line, waits = 0.0, random.Random(0), collections.deque(), []
    admission = Admission(10_000, 20, lambda: now)
    for _ in range(20_000):
        arrival = now + rng.expovariate(10 / service_s)
        while line and line[0][0] <= arrival:
            now, holding = line.popleft()
            admission.finish()
            holding.__exit__(None, None, None)
        now = arrival
        try:
            admission.check()
        except Overloaded:
            continue
        line.append((max(now, line[-1][0] if line else 0) + service_s * rng.uniform(0.5, 1.5), admission.holding(1)))
        line[-1][1].__enter__()
        waits.append(line[-1][0] - now)
    assert 15 < np.median(waits) < max(waits) < 30
