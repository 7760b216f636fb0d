"""The owners of uploaded voices. Each has a folder in `voices_dir`, and their records are in a file beside those.

The records are not in the database, because a server with no jobs opens none.
"""

import fcntl
import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from graph.config.api_keys import ApiKey
from graph.storage.owners.matching import KEYLESS, Owner, Resolution, resolve
from stages.errors import BadSetup

FORMAT_VERSION = 1
RECORDS = "owners.json"


def read(root: Path) -> list[Owner]:
    try:
        stored = json.loads((root / RECORDS).read_bytes())
        if stored["format_version"] <= FORMAT_VERSION:
            return [Owner(**owner) for owner in stored["owners"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (ValueError, KeyError, TypeError) as error:
        raise BadSetup(f"voices_dir: {root / RECORDS} is damaged: {error!r}") from None
    raise BadSetup(f"voices_dir: {root / RECORDS} was written by a later version of stagegraph")


def register(root: Path, keys: Sequence[ApiKey]) -> Resolution:
    """Brings the records up to date with a server's keys. If it is killed, the next call finishes its work."""
    if not keys:
        return resolve(keys, [])
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (root / "owners.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        resolution = resolve(keys, stored := read(root))
        for source, target in resolution.merges.items():
            reassign(root, source, target)
        if resolution.owners != stored:
            content = {"format_version": FORMAT_VERSION, "owners": list(map(asdict, resolution.owners))}
            with (draft := root / "owners.draft").open("w") as file:
                json.dump(content, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(root / RECORDS)
    return resolution


def count(root: Path) -> dict[str, int]:
    """How many voices each owner has. Those at the top were uploaded with no keys."""
    owners = [path.parent.name for path in root.glob("*/*.safetensors")]
    return Counter(owners + [KEYLESS for _ in root.glob("*.safetensors")])


def reassign(root: Path, source: str, target: str) -> int:
    """Returns how many voices moved. One whose name the target already has stays where it is."""
    moved = 0
    for path in list((root / source).glob("*.safetensors")):
        (root / target).mkdir(mode=0o700, exist_ok=True)
        if not (destination := root / target / path.name).exists():
            path.rename(destination)
            moved += 1
    return moved
