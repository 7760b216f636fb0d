"""Records what the authors' package makes of the tiny checkpoints, greedily, in qwen3_tts.npz.

The package pins an older transformers, so it needs a venv of its own. From the repository's root:

    python -m tests.support.models.tiny_speech /tmp/tiny
    python -m venv /tmp/authors && /tmp/authors/bin/pip install qwen-tts==0.1.1
    /tmp/authors/bin/python -m tests.golden.qwen3_tts /tmp/tiny
"""

import sys
from pathlib import Path

import numpy as np

FILE = Path(__file__).with_suffix(".npz")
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


def main(folder):
    from qwen_tts import Qwen3TTSModel

    results = {}
    for name, (checkpoint, arguments) in CASES.items():
        model = Qwen3TTSModel.from_pretrained(str(folder / checkpoint))
        codec, decode = model.model.speech_tokenizer, model.model.speech_tokenizer.decode

        def note_codes(items, name=name, decode=decode):
            results[f"{name}: codes"] = items[0]["audio_codes"].numpy().astype(np.int16)  # after the recording's
            return decode(items)

        codec.decode = note_codes
        # The package drops the frame of its last token.
        arguments = {"text": TEXT, "do_sample": False, "subtalker_dosample": False, **arguments}
        arguments["max_new_tokens"] = FRAMES + 1
        if CHECKPOINTS[checkpoint][0] == "Base":
            [wave], _ = model.generate_voice_clone(ref_audio=(recording(), 24_000), **arguments)
            results["embedding"] = model.model.extract_speaker_embedding(recording(), 24_000).numpy()
        elif checkpoint == "design":
            [wave], _ = model.generate_voice_design(**arguments)
        else:
            [wave], _ = model.generate_custom_voice(**arguments)
        results[f"{name}: wave"] = wave[::-STRIDE]  # from the end, since its cut after a recording can be a sample off
    np.savez_compressed(FILE, **results)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
