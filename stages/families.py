"""The model families, and which of them a checkpoint belongs to.

A family is a module that imports no torch and has `NAME`, `recognises(checkpoint)`,
`describe(checkpoint)` and `OUTLINES`: by hub id, shipped folders of configs without weights.
"""

from stages import causal_lm, glm_image
from stages.checkpoint import Checkpoint
from stages.contract import Model
from stages.errors import BadSetup

FAMILIES = (glm_image, causal_lm)
DEMO_NAME = "stagegraph-demo"


def open_model(name: str | None, *, dummy: bool = False) -> Model:
    """Describes the checkpoint in a folder or at a hub id, or else the demo."""
    if name is None or name == DEMO_NAME:
        name = str(glm_image.DEMO)
    elif dummy:
        name = next((str(family.OUTLINES[name]) for family in FAMILIES if name in family.OUTLINES), name)
    checkpoint = Checkpoint.find(name, dummy=dummy)
    for family in FAMILIES:
        if family.recognises(checkpoint):
            return family.describe(checkpoint)
    known = ", ".join(family.NAME for family in FAMILIES)
    raise BadSetup(f"model: {name!r} is not in the layout of a supported family ({known})")
