"""The model families, and which of them a checkpoint belongs to.

A family is a module that imports no torch and has `NAME`, `recognises(checkpoint)`,
`describe(checkpoint)` and `OUTLINES`: by hub id, shipped folders of configs without weights.
"""

from stages import bagel, causal_lm, glm_image, lance, piper, qwen3_aligner, qwen3_tts, qwen_image, wav2vec2
from stages.checkpoint import ROOT, Checkpoint
from stages.contract import Model
from stages.errors import BadSetup

FAMILIES = (piper, glm_image, qwen_image, bagel, lance, qwen3_tts, qwen3_aligner, wav2vec2, causal_lm)
ALIGNERS = ((piper, wav2vec2.DEFAULT), (qwen3_tts, qwen3_aligner.RELEASED))
DEMO_NAME, VOICE_NAME = "stagegraph-demo", "piper"


def open_model(name: str | None, *, dummy: bool = False) -> Model:
    """Describes the checkpoint in a folder or at a hub id, or else the demo."""
    if name is None or name == DEMO_NAME:
        name = str(glm_image.DEMO)
    elif dummy:
        name = next((str(family.OUTLINES[name]) for family in FAMILIES if name in family.OUTLINES), name)
    checkpoint = piper.find(piper.DEFAULT if name == VOICE_NAME else name) or lance.find(name, dummy=dummy)
    return _describe(checkpoint or Checkpoint.find(name, dummy=dummy), name)


def open_default_aligner(voice: Model) -> Model:
    """Fetches its weights too, so that a server can start without it if they cannot be had."""
    name = next(aligner for family, aligner in ALIGNERS if family.recognises(voice.checkpoint))
    if not voice.checkpoint.dummy and (cached := Checkpoint.cached(name)):
        return _describe(cached, name)
    aligner = open_model(name, dummy=voice.checkpoint.dummy)
    aligner.checkpoint.fetch_weights(ROOT)
    return aligner


def _describe(checkpoint: Checkpoint, name: str) -> Model:
    for family in FAMILIES:
        if family.recognises(checkpoint):
            return family.describe(checkpoint)
    known = ", ".join(family.NAME for family in FAMILIES)
    raise BadSetup(f"model: {name!r} is not in the layout of a supported family ({known})")
