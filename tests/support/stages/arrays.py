"""A stage that makes and reads large arrays. It imports no torch."""

import os
import zlib

import numpy as np

from stages.contract import Job, Stage, StageSpec

MAKE, READ = (StageSpec(name, "tests.support.stages.arrays:ArrayStage", 1) for name in ("make", "read"))


def array_of(megabytes):
    return np.random.default_rng(megabytes).integers(0, 256, (megabytes, 2**20), np.uint8)


class ArrayStage(Stage):
    """For a number, it gives its pid and an array of that many MiB. For a dict of arrays, their checksums."""

    def __init__(self, options=None):
        pass

    def open(self, message):
        if isinstance(message, dict):
            return Job(outputs=[{name: zlib.crc32(array) for name, array in message.items()}])
        return Job(outputs=[(os.getpid(), array_of(message))])

    def step(self, jobs):
        jobs[0].done = 1
