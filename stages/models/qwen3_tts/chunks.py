"""How the talker's frames are cut into messages that code2wav can decode one by one. Imports no torch."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.int16]  # (frames, groups)

LONGEST_CHUNK = 16  # frames; each chunk is twice as long as the last, up to this


@dataclass(frozen=True, eq=False)
class Chunk:
    codes: Codes  # the new frames, after all earlier ones that can affect their sound
    new: int


def conv_receptive_field(decoder: dict[str, Any]) -> int:
    """How many earlier frames of the transformer's output can affect a frame's samples."""
    context_frames, rate = 0.0, 1  # the rate is in steps a frame; a convolution of 7 taps looks 6 steps back
    for ratio in decoder["upsampling_ratios"]:
        rate *= ratio
        context_frames += 6 / rate
    context_frames += 6 / rate
    for ratio in decoder["upsample_rates"]:
        context_frames += 1 / rate + 6 * (1 + 3 + 9) / (rate * ratio)
        rate *= ratio
    return math.ceil(context_frames + 6 / rate)


def receptive_field(decoder: dict[str, Any]) -> int:
    """How many earlier frames of codes can: through a convolution of 3 taps, each layer's window, and the above."""
    return 2 + decoder["num_hidden_layers"] * (decoder["sliding_window"] - 1) + conv_receptive_field(decoder)


class Chunker:
    """Its cuts depend on nothing but the number of frames, so neither does the rounding of the audio."""

    def __init__(self, first: int, context_frames: int) -> None:
        self.size, self.context_frames = min(first or LONGEST_CHUNK, LONGEST_CHUNK), context_frames
        self.frames: list[Codes] = []
        self.sent = 0

    def continue_from(self, recording: Codes) -> None:
        self.frames, self.sent = list(recording), len(recording)

    def take(self, *, final: bool) -> list[Chunk]:
        new = len(self.frames) - self.sent
        if new < (1 if final else self.size):
            return []
        codes = np.stack(self.frames[max(0, self.sent - self.context_frames) :])
        self.sent, self.size = len(self.frames), min(2 * self.size, LONGEST_CHUNK)
        return [Chunk(codes, new)]
