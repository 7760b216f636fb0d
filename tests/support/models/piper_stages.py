"""Piper's default voices in this process, for tests that need no server."""

import functools

import numpy as np

from stages.contract import StageOptions
from stages.core.step_loop import load_stage
from stages.models import piper
from stages.models.piper import files as piper_files
from stages.requests.speech import Passage, SpeechParams
from stages.speech.sentences import read

RATE = 22_050


@functools.cache
def model():
    return piper.describe(piper_files.find(piper_files.DEFAULT))


@functools.cache
def stages():
    return [load_stage(spec, StageOptions(model().checkpoint)) for spec in model().stages]


def words(text, **options):
    return tuple(word for sentence in read(text, **options) for word in sentence.words)


def passage(text, index=0, **params):
    return Passage(text, words(text), SpeechParams(**params), index)


def run(stage, message):
    job = stage.open(message)
    stage.start(job)
    while job.done < job.total:
        stage.step([job])
    return job


def speak(message):
    """The samples, and each word's start and end by the synthesiser's own durations."""
    talker, code2wav = stages()
    windows = run(talker, message).outputs
    waves = [chunk.wave for window in windows for chunk in run(code2wav, window).outputs]
    return np.concatenate(waves), windows[0].times
