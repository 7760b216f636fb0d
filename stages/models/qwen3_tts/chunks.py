"""Splits the talker's codec frames into chunks that code2wav can decode independently. Imports no torch."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.int16]  # (frames, groups)

LONGEST_CHUNK = 16  # frames; each chunk is twice as long as the last, up to this


@dataclass(frozen=True, eq=False)
class Chunk:
    codes: Codes  # the new frames, preceded by the earlier ones in their receptive field
    new: int


def conv_receptive_field(decoder: dict[str, Any]) -> int:
    """Returns the receptive field of the codec's convolutional decoder, in past frames."""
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
    """Adds the first convolution and each layer's attention window to `conv_receptive_field`."""
    return 2 + decoder["num_hidden_layers"] * (decoder["sliding_window"] - 1) + conv_receptive_field(decoder)


class Chunker:
    """Chunk boundaries depend only on the frame count, so the audio has the same bits under any load."""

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
