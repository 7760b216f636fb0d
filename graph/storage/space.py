"""Disk space: recognising a full disk, testing for room, and the reserve that lets SQLite delete on a full one."""

import contextlib
import errno
import os
import tempfile
from pathlib import Path

PROBE_BYTES = 64 * 1024  # a store with less room than this counts as full
RESERVE_BYTES = 256 * 1024


def is_full(error: BaseException | None) -> bool:
    """As the system, SQLite or PostgreSQL says it, anywhere among the error's causes."""
    return error is not None and (
        getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        or getattr(error, "sqlite_errorname", None) == "SQLITE_FULL"
        or getattr(error, "sqlstate", None) == "53100"
        or is_full(error.__cause__ or error.__context__)
    )


def probe(folder: str | Path) -> None:
    """Raises what a write to the folder would raise. It leaves no file, even if it is killed."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(os.urandom(PROBE_BYTES))  # zeros would take no room on a disk that compresses


def require_room(folder: str, size: int) -> None:
    """Spares the disk a write that would fill it and then fail. Some network file systems report no size at all."""
    disk = os.statvfs(folder)
    if disk.f_blocks and size > disk.f_bfree * disk.f_frsize:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def reserve_journal(database: str) -> None:
    """Even a delete needs room for SQLite's journal, so the journal's file is kept, at a size that is enough for one.

    It is overwritten with zeros, which SQLite reads as no journal, because it holds copies of deleted rows.
    The caller must hold the database's write lock, and have written nothing.
    """
    with contextlib.suppress(OSError):  # it takes as much as the disk has
        descriptor = os.open(f"{database}-journal", os.O_WRONLY | os.O_CREAT, os.stat(database).st_mode & 0o777)
        with open(descriptor, "wb", buffering=0) as journal:
            journal.write(bytes(max(os.fstat(descriptor).st_size, RESERVE_BYTES)))
