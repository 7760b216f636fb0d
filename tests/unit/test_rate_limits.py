"""A key's limits over time, and over several ingresses."""

import asyncio
import random

import pytest

from graph.config.api_keys import ApiKey
from graph.runtime.keys import rate_limits
from graph.runtime.keys.account import Account, Session
from graph.runtime.keys.rate_limits import RateLimits
from graph.runtime.peers import LocalPeers, PeerLostError
from stages.errors import RateLimited


class SlowPeers(LocalPeers):
    """An answer is a while on its way, in which the one that gave it could accept more."""

    def __init__(self, values, living):
        super().__init__()
        self.values, self.living, self.delay_s, living[self.name] = values, living, 0.002, self

    async def is_alive(self, peer):
        return peer in self.living

    async def call(self, peer, handler, *arguments):
        if peer not in self.living:
            raise PeerLostError(peer)
        answer = await self.living[peer].handlers[handler](*arguments)
        await asyncio.sleep(self.living[peer].delay_s)
        return answer


async def ingresses(count):
    values, living = {}, {}
    for peers in [SlowPeers(values, living) for _ in range(count)]:
        await peers.join()
    return [RateLimits(peers) for peers in living.values()]


async def accepts(limits, key):
    try:
        await limits.take(key)
    except RateLimited:
        return False
    return True


def test_no_sixty_seconds_have_more_than_the_limit_and_the_wait_that_is_named_is_enough():
    async def scenario():
        now, rng, accepted = [0.0], random.Random(0), []
        limits, key = RateLimits(clock=lambda: now[0]), ApiKey(digest="0", requests_per_minute=5)
        for _ in range(500):
            now[0] += rng.expovariate(0.2)
            has_room = sum(now[0] - 60 < time for time in accepted) < 5
            if not has_room:
                with pytest.raises(RateLimited) as caught:
                    await limits.take(key)
                wait_s = int(caught.value.headers["retry-after-ms"]) / 1000
                assert now[0] + wait_s == pytest.approx(accepted[-5] + 60, abs=0.002)
                now[0] += wait_s
            await limits.take(key)
            accepted.append(now[0])

    asyncio.run(scenario())


@pytest.mark.parametrize("limit", ["requests_per_minute", "max_in_flight"])
def test_a_burst_over_three_ingresses_gets_just_the_limit(limit):
    async def scenario():
        key, three = ApiKey(digest="0", **{limit: 7}), await ingresses(3)
        return sum(await asyncio.gather(*(accepts(each, key) for each in three for _ in range(5))))

    assert asyncio.run(scenario()) == 7


def test_a_dead_ingress_holds_no_place_and_a_silent_one_shuts_no_key_out(monkeypatch):
    monkeypatch.setattr(rate_limits, "PEERS_TIMEOUT_S", 0.2)

    async def scenario():
        key, (first, second, third) = ApiKey(digest="0", max_in_flight=1), await ingresses(3)
        assert (await accepts(first, key), await accepts(second, key)) == (True, False)
        del second.peers.living[first.peers.name]
        assert await accepts(second, key)
        second.release(key)
        third.peers.delay_s = 100
        assert (await accepts(second, key), await accepts(second, key)) == (True, False)

    asyncio.run(scenario())


def test_a_client_that_leaves_while_the_others_are_asked_takes_no_place():
    async def scenario():
        key, (first, _) = ApiKey(digest="0", max_in_flight=1), await ingresses(2)
        leaving = asyncio.create_task(first.take(key))
        await asyncio.sleep(0)
        leaving.cancel()
        assert await accepts(first, key)

    asyncio.run(scenario())


def test_a_sockets_turns_that_overlap_share_one_place():
    async def scenario():
        key, limits = ApiKey(digest="0", max_in_flight=1), RateLimits()
        session = Session(limits)
        async with session.running(Account(key, print)):
            async with session.running(Account(key, print)):
                pass
            assert not await accepts(limits, key)
        assert await accepts(limits, key)

    asyncio.run(scenario())


@pytest.mark.parametrize("limit", ["requests_per_minute", "max_in_flight"])
def test_a_key_far_from_its_limit_seldom_asks_the_others_and_still_gets_just_the_limit(limit, monkeypatch):
    monkeypatch.setattr(rate_limits, "GRACE_S", 0)
    monkeypatch.setattr(rate_limits, "ALLOWANCE_S", 100)

    async def scenario():
        key, three, asked = ApiKey(digest="0", **{limit: 2000}), await ingresses(3), []
        answer = three[2].peers.handlers[rate_limits.HANDLER]
        three[2].peers.handlers[rate_limits.HANDLER] = lambda *arguments: asked.append(1) or answer(*arguments)
        assert all([await accepts(each, key) for _ in range(30) for each in three[:2]])
        assert len(asked) <= 8
        # The third gets what the others had set aside, and they then get nothing.
        assert sum(await asyncio.gather(*(accepts(three[2], key) for _ in range(2000)))) == 2000 - 60
        assert not any([await accepts(each, key) for each in three])

    asyncio.run(scenario())
