"""Ids for weight versions that mean the same on any server. Imports no torch."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from stages.checkpoint import Checkpoint
from stages.errors import BadRequest

PATTERN = re.compile(r"v([0-9]{1,9})-([0-9a-f]{16})-([0-9a-f]{16})-([01])-([0-9a-f]{16})")


@dataclass(frozen=True)
class WeightsId:
    """Clients treat it as an opaque string.

    It says what its version had changed, so a server that has lost that version can still tell whether an update
    replaces all of it.
    """

    version: int
    checkpoint: str  # its fingerprint
    replaced: str  # a digest of the names of the weights that are not the checkpoint's
    has_lora: bool
    nonce: str

    @classmethod
    def new(cls, version: int, checkpoint: str, replaced: Iterable[str], *, has_lora: bool) -> Self:
        """Version 0 is the checkpoint itself, so its id is the same on every server."""
        return cls(version, checkpoint, digest(replaced), has_lora, secrets.token_hex(8) if version else "0" * 16)

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (found := PATTERN.fullmatch(text)):
            raise BadRequest("weights_id", "must be the weights_id of an earlier reply")
        return cls(int(found[1]), found[2], found[3], found[4] == "1", found[5])

    def __str__(self) -> str:
        return f"v{self.version}-{self.checkpoint}-{self.replaced}-{int(self.has_lora)}-{self.nonce}"


def digest(items: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(sorted(items)).encode(errors="surrogateescape")).hexdigest()[:16]


def fingerprint(checkpoint: Checkpoint) -> str:
    """Hashes a hub checkpoint's commit, or a folder's path with the sizes and modification times of its weights."""
    facts = [f"{checkpoint.label} {checkpoint.revision} {checkpoint.dummy}", *filter(None, [checkpoint.variant])]
    facts += [fingerprint(part) for _, part in checkpoint.parts if part]
    if checkpoint.revision is None:
        # Only the pipeline's own parts, since a trainer may save its steps in the same folder.
        for part in {"."} if checkpoint.files else {".", *checkpoint.read("model_index.json", required=False)}:
            folder = Path(checkpoint.source, part)
            for file in map(folder.joinpath, checkpoint.files) if checkpoint.files else folder.glob("*.safetensors"):
                status = file.stat()
                facts.append(f"{file} {status.st_size} {status.st_mtime_ns}")
    return digest(facts)
