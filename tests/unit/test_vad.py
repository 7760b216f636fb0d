"""The voice detector, against Silero's released graph."""

import numpy as np
import onnxruntime
from scipy.signal import chirp

from stages.speech import vad, vad_model


def test_the_probabilities_are_those_of_the_released_graph_however_the_wave_is_split():
    time = np.arange(200 * vad.FRAME) / vad.RATE
    vowels = np.sign(chirp(time % 0.4, 110, 0.4, 180)) * np.sin(time * 9).clip(0) * 0.2
    wave = (vowels + np.random.default_rng(0).normal(0, 0.01, len(time))).astype("f")
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(wave, (vad.CONTEXT, 0)), vad.CONTEXT + vad.FRAME)
    released, state = onnxruntime.InferenceSession(str(vad_model.released_file())), np.zeros((1, 1, 128), "f")
    expected = released.run(None, {"input": frames[:: vad.FRAME].copy(), "h": state, "c": state})[0]
    detector = vad.VoiceDetector()
    found = np.concatenate([detector.feed(part) for part in np.split(wave, [100, 700, 90_000])])
    assert np.ptp(expected) > 0.3
    np.testing.assert_allclose(found, expected, atol=1e-5)
