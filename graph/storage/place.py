"""Which folder a server keeps its jobs in, when it is given no database."""

import fcntl
import hashlib
import itertools
import json
import uuid
from pathlib import Path
from typing import TextIO

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from graph.lineup import Lineup


def take_folder(root: Path, lineup: Lineup) -> tuple[Path, TextIO]:
    """The first of its video models' numbered folders that no other live server holds, and the open file that holds it.

    So a restart finds its jobs on any port, a server's replicas share theirs, and two servers do not.
    """
    models = sorted((name, model.checkpoint.source) for name, model in lineup.models.items() if model.video)
    root, server = root / hashlib.sha256(json.dumps(models).encode()).hexdigest()[:16], _server()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (root / "turn").open("a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        # The name is that of an empty file, which can be made even on a full disk.
        folders = [path.parent for path in root.glob(f"*/{server}.held")]
        numbered = (root / str(number) for number in itertools.count(1))
        folder = next(filter(_is_held, folders), None) or next(itertools.filterfalse(_is_held, numbered))
        folder.mkdir(exist_ok=True)
        fcntl.flock(hold := (folder / f"{server}.held").open("a"), fcntl.LOCK_SH)
        return folder, hold


def _is_held(folder: Path) -> bool:
    for path in folder.glob("*.held"):
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        path.unlink()
    return False


def _server() -> str:
    """A name that only the replicas of one application on one Ray cluster have."""
    try:
        application = serve.get_replica_context().app_name
    except RayServeException:
        return uuid.uuid4().hex
    return uuid.uuid5(uuid.NAMESPACE_URL, f"{ray.get_runtime_context().gcs_address}/{application}").hex
