"""A burst of requests waits in the proxy, where health checks pass it."""

import asyncio
from types import SimpleNamespace

from graph.serve import ingress_router
from graph.serve.ingress_router import WINDOW, IngressRouter


async def through_the_gate(routes, act):
    """The indices of the requests that have passed at first, and of those that pass after `act`."""
    router, passed = object.__new__(IngressRouter), []
    router.initialize_state()
    requests = [SimpleNamespace(metadata=SimpleNamespace(route=route)) for route in routes]

    async def enter(index):
        async with router.gate(requests[index]):
            passed.append(index)
            await asyncio.Event().wait()

    tasks = [asyncio.create_task(enter(index)) for index in range(len(requests))]
    await asyncio.sleep(0)
    first = list(passed)
    await act(router, requests, tasks)
    for _ in range(5):
        await asyncio.sleep(0)
    return first, passed[len(first) :]


def test_health_passes_a_burst_that_goes_on_as_it_is_accepted(monkeypatch):
    async def accept_one_and_lose_one(router, requests, tasks):
        router.on_request_routed(requests[0], None, None)
        router.on_request_routed(requests[0], None, None)  # which frees no second place
        tasks[1].cancel()

    monkeypatch.setattr(ingress_router, "GIVE_UP_S", 60)
    first, then = asyncio.run(through_the_gate([*["/v1/images/generations"] * 100, "/health"], accept_one_and_lose_one))
    assert (first, then) == ([*range(WINDOW), 100], [WINDOW, WINDOW + 1])


def test_requests_that_no_replica_accepts_do_not_close_the_gate(monkeypatch):
    monkeypatch.setattr(ingress_router, "GIVE_UP_S", 0.01)
    _, then = asyncio.run(through_the_gate(["/"] * 2 * WINDOW, lambda *_: asyncio.sleep(0.05)))
    assert then == list(range(WINDOW, 2 * WINDOW))
