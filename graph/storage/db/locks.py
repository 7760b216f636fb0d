"""File locks that show which servers are running. The system lets go of them when a process ends, however it ends."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """`hold` and `held` are called within this, so that no test of a lock is mistaken for a holder."""
    with (folder / "turn").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def hold(folder: Path, name: str) -> TextIO:
    """Until the file is closed. It is empty, so it can be made even on a full disk."""
    file = (folder / f"{name}.held").open("a")
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def held(folder: Path) -> list[str]:
    """The names that a running process holds. The files of the others are removed."""
    names = []
    for path in folder.glob("*.held"):
        with path.open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                names.append(path.stem)
            else:
                path.unlink()
    return names
