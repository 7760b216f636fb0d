"""An answer whose replica is lost goes on from the tokens that were sent."""

import asyncio
import dataclasses

import pytest
import torch
from transformers import AutoModelForCausalLM

from graph.runtime.stage_client import Retries, StageClient
from stages.errors import RetriesExhaustedError, StageLost
from stages.messages import Sampling
from stages.mot.messages import GenerateText, Visual
from stages.text_messages import TextDelta
from tests.support.models import mot_stages
from tests.support.models.tiny_lm import first_stage, greedy, request, save_lm, tokens, user

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return save_lm(tmp_path_factory.mktemp("lm"))


@pytest.fixture(scope="module")
def stage(lm):
    return first_stage(lm)


def text(deltas):
    return "".join(delta.text for delta in deltas)


class Replicas:
    """Runs a real stage. Each try has its own size of delta, count of deltas before it is lost, and change of seed."""

    def __init__(self, stage, *tries):
        self.stage, self.tries, self.messages = stage, list(tries), []

    async def submit(self, message, *_):
        size, lost_after, shift = self.tries.pop(0)
        self.messages.append(message)
        deltas = self.stage.run_alone(dataclasses.replace(message, seed=message.seed + shift))
        groups = [deltas[at : at + size] for at in range(0, len(deltas), size)]
        for group in groups[:lost_after]:
            yield TextDelta(text(group), tuple(tokens(group)), group[-1].finish_reason)
        if lost_after is not None:
            raise StageLost("lm")

    def answer(self, message):
        async def run():
            return [delta async for delta in StageClient({"lm": self}, 0, print, Retries(2)).stream("lm", message)]

        return asyncio.run(run())


@pytest.mark.parametrize("lost_after", [3, 99])
def test_a_replay_in_other_chunks_gives_the_seeds_answer(stage, lost_after):
    message = request("hi", 30, temperature=1, seed=5)
    expected = stage.run_alone(message)
    deltas = Replicas(stage, (4, lost_after, 0), (1, 2, 0), (5, None, 0)).answer(message)
    assert (tokens(deltas), text(deltas)) == (tokens(expected), text(expected))
    assert [delta.finish_reason for delta in deltas if delta.finish_reason] == [expected[-1].finish_reason]


def test_a_replay_that_differs_is_continued_from_what_was_sent(stage):
    message = dataclasses.replace(request("hi", 40, temperature=1), ignore_eos=True)
    replicas = Replicas(stage, (3, 4, 0), (2, None, 1), (4, 2, 0), (1, None, 1), (1, None, 0))
    deltas = replicas.answer(message)
    assert [len(each.sent_tokens) for each in replicas.messages] == [0, 0, 12, 12, 20]
    assert (tokens(deltas)[:12], len(tokens(deltas))) == (tokens(stage.run_alone(message))[:12], 40)
    assert (text(deltas), deltas[-1].finish_reason) == (
        stage.tokenizer.decode(tokens(deltas), skip_special_tokens=True),
        "length",
    )


def test_continuing_does_not_give_a_request_more_tries(stage):
    replicas = Replicas(stage, (1, 5, 0), (1, None, 1), (1, 5, 0), (1, None, 1), (1, 5, 0))
    with pytest.raises(RetriesExhaustedError):
        replicas.answer(dataclasses.replace(request("hi", 40, temperature=1), ignore_eos=True))


def test_a_stage_that_ignores_the_sent_tokens_is_an_error(stage, monkeypatch):
    run = stage.run_alone
    monkeypatch.setattr(stage, "run_alone", lambda message: run(dataclasses.replace(message, sent_tokens=())))
    with pytest.raises(StageLost):
        Replicas(stage, (1, 5, 0), (1, None, 1), (1, None, 1)).answer(request("hi", 20, temperature=1))


def test_a_continued_answer_is_that_of_transformers(stage, lm):
    """From tokens that the model would not have chosen."""
    sent, (prompt, _, _) = (70, 200, 131, 9), greedy(lm, user("hi"), 1)
    model = AutoModelForCausalLM.from_pretrained(lm)
    theirs = model.generate(torch.tensor([[*prompt, *sent]]), do_sample=False, max_new_tokens=16)[0, len(prompt) :]
    job = stage.open(dataclasses.replace(request("hi", 20), sent_tokens=sent))
    stage.start(job)
    while job.done < job.total:
        stage.step([job])
    stage.release(job)
    assert (tokens(job.outputs), job.usage.text, job.usage.output) == (theirs.tolist(), len(prompt), 20)


def test_a_stop_string_may_begin_in_the_sent_tokens(stage):
    sent = tuple(stage.tokenizer.encode("one two"))
    following = text(stage.run_alone(dataclasses.replace(request("hi", 24), sent_tokens=sent)))[7:9]
    deltas = stage.run_alone(dataclasses.replace(request("hi", 24, stop=("two" + following,)), sent_tokens=sent))
    assert (text(deltas), deltas[-1].finish_reason) == ("one ", "stop")


@pytest.mark.parametrize("folder", [mot_stages.BAGEL, mot_stages.LANCE], ids=["bagel", "lance"])
def test_bagel_and_lance_continue_as_they_would_have_gone_on(folder):
    stage = next(stage for stage in mot_stages.MotStages(folder).stages.values() if hasattr(stage, "context_encoder"))
    picture = Visual(torch.randint(256, (1, 56, 84, 3), generator=torch.Generator().manual_seed(0)).byte().numpy())
    message = GenerateText(("one two", picture, "what is it?"), 0, Sampling(0), 16, ignore_eos=True)
    whole = stage.run_alone(message)
    for count in (1, 7, 15):
        deltas = stage.run_alone(dataclasses.replace(message, sent_tokens=tuple(tokens(whole)[:count])))
        assert (tokens(deltas), text(deltas), len(deltas)) == (tokens(whole), text(whole), 16 - count)
    sampled = dataclasses.replace(message, sampling=Sampling(1.0))
    deltas = Replicas(stage, (2, 3, 0), (1, None, 1), (1, None, 0)).answer(sampled)
    assert (tokens(deltas)[:6], len(tokens(deltas))) == (tokens(stage.run_alone(sampled))[:6], 16)
