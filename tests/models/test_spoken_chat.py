"""A spoken answer leaves out only what its voice cannot say."""

import asyncio

import numpy as np
import pytest

from stages.contract import AlignTask, TextTask
from stages.models.wav2vec2.alphabet import Alphabet
from stages.outputs import Modality, Output
from stages.requests.speech import Samples, SpeechParams
from stages.speech.flow import SpeechRequest, answer_aloud
from tests.support.models import piper_stages


class Recorder:
    """Stages that note each passage's words, and give each word 100 ms."""

    def __init__(self):
        self.said = []

    async def stream(self, stage, message):
        if stage == "talker":
            self.said += [word.spoken + word.pause for word in message.words]
            yield len(message.words)
        else:
            yield Samples(np.zeros(2400 * message, np.float32), 24_000)

    async def call(self, stage, message):
        return np.int32([[100 * index, 100 * index + 90] for index in range(len(message.words))])


def spoken(text, align=None):
    async def write(request, stages):
        yield Output(Modality.TEXT, text, finish_reason="stop")

    async def run():
        speech = SpeechRequest(piper_stages.model().speech, SpeechParams(), align=align)
        return [output async for output in answer_aloud((TextTask(write, {}), None, speech), stages)]

    stages = Recorder()
    return asyncio.run(run()), " ".join(stages.said)


@pytest.mark.parametrize(
    ("text", "said", "transcript"),
    [
        ("The word привет means hello.", "The word means hello.", "The word means hello."),
        ("It is 你好. Привет! Bye.", "It is. Bye.", "It is . Bye."),
        ("Use the α-helix and βcarotene.", "Use the helix and carotene.", "Use the -helix and carotene."),
    ],
)
def test_a_foreign_word_takes_nothing_else_with_it(text, said, transcript):
    outputs, words = spoken(text)
    assert words == said
    assert "".join(output.text for output in outputs if output.modality == Modality.AUDIO) == transcript


def test_a_word_that_only_the_aligner_lacks_is_still_said():
    outputs, words = spoken("See the zoo today.", AlignTask(24_000, Alphabet(dict.fromkeys("sethoday", 1)).check))
    times = np.concatenate([output.data[Modality.TIMESTAMPS] for output in outputs if output.modality == "timestamps"])
    assert words == "See the zoo today."
    assert times.tolist() == [("See", 0, 90), ("the", 100, 190), ("zoo", 190, 190), ("today", 200, 290)]
