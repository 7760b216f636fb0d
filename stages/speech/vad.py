"""Voice activity detection with Silero VAD. The model is 1 MB, so it runs where it is called, and needs no stage."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.requests.speech import Wave
from stages.speech import vad_model

RATE = 16_000
FRAME = 512  # samples for each probability, which is 32 ms
CONTEXT = 64  # samples of the previous frame that the model sees with each
Probabilities = NDArray[np.float32]


class VoiceDetector:
    """The state of one stream of audio. The model is shared, so a detector costs 3 kB."""

    def __init__(self) -> None:
        self._hidden = self._cell = np.zeros((1, 1, 128), np.float32)
        self._held: Wave = np.zeros(CONTEXT, np.float32)

    def feed(self, wave: Wave) -> Probabilities:
        """Takes any number of samples at 16 kHz, and gives the probability of speech in each frame that they complete.

        It blocks for under 1 ms for each second of audio, and frees the GIL meanwhile.
        """
        samples = np.concatenate([self._held, wave], dtype=np.float32)
        count = (len(samples) - CONTEXT) // FRAME
        self._held = samples[count * FRAME :].copy()
        if not count:
            return np.empty(0, np.float32)
        frames = np.lib.stride_tricks.sliding_window_view(samples, CONTEXT + FRAME)[::FRAME]
        inputs = {"steps": vad_model.stft_steps(frames), "h": self._hidden, "c": self._cell}
        probabilities, self._hidden, self._cell = load().run(None, inputs)
        return np.asarray(probabilities)


@functools.cache
def load() -> Any:
    """The ONNX session."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # it would keep a plan for each length of input
    return onnxruntime.InferenceSession(vad_model.build(), options, providers=["CPUExecutionProvider"])
