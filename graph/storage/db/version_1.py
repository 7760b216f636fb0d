"""Takes over what version 1 stored: the databases in `jobs/HASH/N`, and rows that name no checkpoint.

HASH stood for the names and checkpoints of a server's video models, and N told two such servers apart.
"""

import contextlib
import hashlib
import itertools
import json
import logging
import shutil
import sqlite3
from collections.abc import Iterable, Mapping
from pathlib import Path

import sqlalchemy as sql

from graph.storage.db import locks
from graph.storage.db.schema import files, jobs
from graph.storage.db.store import JobStore
from graph.storage.files import sync_folder
from stages.checkpoint import Checkpoint

JOB_COLUMNS = "id, owner, model, request, record, file, source_bytes, tries, lease, expires_at"
MAX_SEARCH = 2**16  # hashes tried for one folder
log = logging.getLogger("ray.serve")


def import_folders(home: Path) -> dict[Path, Exception]:
    """Moves each folder beside `home` into it, unless a server of version 1 still uses it. Returns the failures."""
    faults: dict[Path, Exception] = {}
    for folder in sorted(home.parent.glob(f"{'[0-9a-f]' * 16}/[0-9]*/")):
        try:
            with locks.exclusive(folder.parent):
                if not locks.held(folder):
                    _import_folder(folder, home)
        except (OSError, sqlite3.Error) as error:
            faults[folder] = error
    return faults


def _import_folder(folder: Path, home: Path) -> None:
    """Each step can be done again: the files move, then the rows move in one commit, and then the rest is removed."""
    if (old := folder / "jobs.sqlite").exists():
        with contextlib.closing(sqlite3.connect(home / "jobs.sqlite", timeout=30)) as db:
            db.execute("ATTACH ? AS old", (str(old),))
            if db.execute("SELECT 1 FROM old.sqlite_master").fetchone():
                if db.execute("SELECT version FROM old.stagegraph_version").fetchone() != (1,):
                    return  # a server has it as its `database`
                _move(db, folder, home)
        old.unlink()
        log.info("Moved the jobs and results in %s to %s", folder, home)
    (folder / "jobs.sqlite-journal").unlink(missing_ok=True)
    for emptied in (folder / "files", folder):
        with contextlib.suppress(OSError):  # files that were never listed are left alone
            emptied.rmdir()


def _move(db: sqlite3.Connection, folder: Path, home: Path) -> None:
    (home / "files").mkdir(mode=0o700, exist_ok=True)
    rows = []
    for name, expires_at in db.execute("SELECT name, expires_at FROM old.stagegraph_files").fetchall():
        source, target = folder / "files" / name, home / "files" / name
        if source.exists():
            shutil.move(source, target)
        rows.append((name, expires_at, "" if target.exists() else None))  # else it is in some `results_store`
    sync_folder(home / "files")
    with db:  # SQLite commits to both databases or to neither
        db.executemany(
            "INSERT OR IGNORE INTO main.stagegraph_files (name, expires_at, location) VALUES (?, ?, ?)", rows
        )
        db.execute(
            f"INSERT OR IGNORE INTO main.stagegraph_jobs ({JOB_COLUMNS}, leased_until, server) "
            f"SELECT {JOB_COLUMNS}, 0, ? FROM old.stagegraph_jobs",
            (f"{folder.parent.name}-{folder.name}",),
        )
        db.execute("DELETE FROM old.stagegraph_jobs")
        db.execute("DELETE FROM old.stagegraph_files")


def recognise(db: sql.Connection, models: Mapping[str, Checkpoint]) -> list[tuple[sql.ColumnElement[bool], Checkpoint]]:
    """Which rows with no checkpoint are for which of a server's models, given by served name."""
    unknown = jobs.c.checkpoint.is_(None)
    groups = db.execute(sql.select(jobs.c.server, jobs.c.model).where(unknown).distinct()).all()
    by_source = {checkpoint.source: checkpoint for checkpoint in models.values()}
    found = []
    for server, name in groups:
        if server is None:  # in a named database, version 1 went by the name alone
            checkpoint = models.get(name) or by_source.get(_source_named(name))
        else:
            names = [model for other, model in groups if other == server]
            source = _unhash(server.partition("-")[0], names, models).get(name)
            checkpoint = by_source.get(source or (_source_named(name) if Path(name).is_absolute() else ""))
        if checkpoint:
            same_name = checkpoint.source == models.get(name, Checkpoint("")).source
            rows = unknown & (jobs.c.server == server) & (jobs.c.model == name)
            found.append((rows, models[name] if same_name else checkpoint))
    return found


def locate_files(store: JobStore) -> None:
    """Records which of the files with no location are in this server's results store, so that any server finds them."""
    unknown = store.rows(sql.select(files.c.name).where(files.c.location.is_(None)))
    if found := [file.name for file in unknown if store.files.own.exists(file.name)]:
        located = files.update().where(files.c.name == sql.bindparam("found")).values(location=store.files.location)
        store.transact(lambda db: db.execute(located, [{"found": name} for name in found]))


def _unhash(digest: str, names: Iterable[str], models: Mapping[str, Checkpoint]) -> dict[str, str]:
    """The sources, by name, for which a folder's HASH stands, if they are among those that can be guessed.

    A name alone proves nothing, because two servers may have given it to different checkpoints.
    """
    sources = {checkpoint.source for checkpoint in models.values()}
    guesses: dict[str, list[str | None]] = {name: [each.source, None] for name, each in models.items()}
    guesses |= {name: [*{*sources, _source_named(name)}] for name in names}
    for choice in itertools.islice(itertools.product(*guesses.values()), MAX_SEARCH):
        pairs = sorted((name, source) for name, source in zip(guesses, choice, strict=True) if source)
        if hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:16] == digest:
            return dict(pairs)
    return {}


def _source_named(name: str) -> str:
    """With no `served_model_name`, a model was served under its path or hub id, as the operator typed it."""
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        if (folder := Path(name).expanduser()).is_dir():
            return str(folder.resolve())
    return name
