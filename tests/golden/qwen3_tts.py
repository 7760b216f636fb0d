"""Records what the authors' package makes of the tiny checkpoints, greedily, in qwen3_tts.npz.

The package pins an older transformers, so it needs a venv of its own. From the repository's root:

    python -m tests.support.models.tiny_speech /tmp/tiny
    python -m venv /tmp/authors && /tmp/authors/bin/pip install qwen-tts==0.1.1
    /tmp/authors/bin/python -m tests.golden.qwen3_tts /tmp/tiny
"""

import sys
from pathlib import Path

import numpy as np

from tests.support.models.qwen3_tts_cases import CASES, CHECKPOINTS, FILE, FRAMES, STRIDE, TEXT, recording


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
