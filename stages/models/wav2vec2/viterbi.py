"""CTC forced alignment by the Viterbi algorithm."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def frames_needed(tokens: Sequence[int]) -> int:
    """Counts one frame for each token, and one for the blank between two equal tokens."""
    return len(tokens) + sum(a == b for a, b in itertools.pairwise(tokens))


def best_path(scores: NDArray[np.float32], tokens: Sequence[int], blank: int) -> NDArray[np.int64]:
    """Returns each frame's best CTC state, given log-probabilities (frames, vocabulary).

    Token i is state 2i + 1, and the even states are blanks.
    """
    labels = np.full(2 * len(tokens) + 1, blank)
    labels[1::2] = tokens
    no_skip = np.append([True, True], labels[2:] == labels[:-2])
    best = np.full(len(labels), -np.inf)
    best[0] = 0
    options = np.full((3, len(labels)), -np.inf)  # to stay, to advance, and to pass over a blank
    moves = np.empty((len(scores), len(labels)), np.int8)
    for frame, row in enumerate(scores):
        options[0], options[1, 1:], options[2, 2:] = best, best[:-1], best[:-2]
        options[2, no_skip] = -np.inf
        moves[frame], best = options.argmax(0), options.max(0) + row[labels]
    state = len(labels) - 2 + int(best[-2:].argmax())
    path = np.empty(len(scores), np.int64)
    for frame in reversed(range(len(scores))):
        path[frame] = state
        state -= int(moves[frame, state])
    return path


def token_spans(scores: NDArray[np.float32], tokens: Sequence[int], blank: int) -> NDArray[np.float64]:
    """Returns each token's start and end in frames, (tokens, 2). If there are too few frames, tokens share them."""
    shares = -(-frames_needed(tokens) // len(scores))
    path = best_path(scores.repeat(shares, axis=0), tokens, blank)
    return np.searchsorted(path, np.arange(1, 2 * len(tokens) + 1)).reshape(-1, 2) / shares
