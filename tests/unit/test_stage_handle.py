"""Asking a stage's replicas for their state, with Serve's broadcast replaced."""

import asyncio
import logging
from unittest import mock

import pytest
from ray.serve.exceptions import DeploymentUnavailableError

from graph.serve import handle as link
from stages.messages import Backlog, ReplicaState

STATE = ReplicaState(1, "node", "cpu", 0, 0, Backlog((), 0))


async def answer(value):
    if isinstance(value, Exception):
        raise value
    return value


@pytest.mark.parametrize(
    ("answers", "states", "words"),
    [
        (KeyError("a new Ray"), [], ["the replicas for the state of stage m/dit: KeyError('a new Ray')"]),
        ([STATE, RuntimeError("it has stopped")], [STATE], ["a replica for the state of stage m/dit: RuntimeError"]),
        ([TimeoutError()], [], ["no answer in 3 s"]),
        (DeploymentUnavailableError("dit"), [], []),
    ],
)
def test_a_failure_to_get_a_state_is_logged_once(monkeypatch, caplog, answers, states, words):
    async def broadcast(handle, method, address):
        return [answer(each) for each in await answer(answers)]

    monkeypatch.setattr(link.ray_internals, "broadcast", broadcast)
    monkeypatch.setattr(logging.getLogger("ray.serve"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("ray.serve"), "propagate", False)
    stage = link.ServeStageHandle("m/dit", mock.Mock(deployment_name="dit"))
    assert [asyncio.run(stage.replicas()) for _ in range(3)] == [states] * 3
    assert len(caplog.messages) == len(words)
    assert all(word in line for word, line in zip(words, caplog.messages, strict=True))
