"""The cases in tests/golden/qwen3_tts.npz. This module needs only NumPy, since the authors' venv imports it too."""

import numpy as np

from tests.support.paths import GOLDEN

FILE = GOLDEN / "qwen3_tts.npz"
STRIDE = 61  # of the samples that are kept
FRAMES = 36
TEXT = "Hello there, 世界!"
CHECKPOINTS = {  # each with its variant, and whether it never stops
    "custom": ("CustomVoice", False),
    "design": ("VoiceDesign", False),
    "base": ("Base", False),
    "endless": ("Base", True),
}
CASES = {  # each with its checkpoint, and the arguments of the authors' call
    "voice": ("custom", {"speaker": "ryan"}),
    "voice, language": ("custom", {"speaker": "vivian", "language": "german"}),
    "voice, instructions": ("custom", {"speaker": "aiden", "language": "english", "instruct": "Whisper it."}),
    "voice, long instructions": ("custom", {"speaker": "aiden", "instruct": "Very slowly, please. " * 14}),
    "voice, streamed text": ("custom", {"speaker": "serena", "non_streaming_mode": False}),
    "voice, strong penalty": ("custom", {"speaker": "ryan", "repetition_penalty": 3.0}),
    "dialect": ("custom", {"speaker": "eric"}),
    "dialect, chinese": ("custom", {"speaker": "dylan", "language": "chinese"}),
    "dialect, english": ("custom", {"speaker": "dylan", "language": "english"}),
    "design": ("design", {"instruct": "A deep voice."}),
    "design, no instructions": ("design", {"instruct": "", "language": "french"}),
    "design, streamed text": ("design", {"instruct": "Shrill.", "language": "korean", "non_streaming_mode": False}),
    "clone, text outlasts recording": ("endless", {"ref_text": "What the recording says."}),
    "clone, recording outlasts text": ("endless", {"ref_text": "Ah.", "language": "english"}),
    "clone, whole text": ("endless", {"ref_text": "Some words.", "non_streaming_mode": True}),
    "clone, ends at once": ("base", {"ref_text": "A", "text": "B"}),
    "x-vector": ("base", {"x_vector_only_mode": True, "ref_text": "Unused."}),
    "x-vector, whole text": (
        "endless",
        {"x_vector_only_mode": True, "language": "italian", "non_streaming_mode": True},
    ),
}


def recording(seed=0):
    """2.3 s at 24 kHz, which is no whole number of frames."""
    time = np.arange(55_001) / 24_000
    noise = np.random.RandomState(seed).standard_normal(len(time))
    return (0.5 * np.sin(900 * time**2) * np.sin(7 * time) + 0.12 * noise * np.cos(11 * time)).astype(np.float32)
