"""The owners of jobs, in the database."""

import time
from collections.abc import Sequence
from dataclasses import asdict

import sqlalchemy as sql

from graph.config.api_keys import ApiKey
from graph.storage.db import database
from graph.storage.db.schema import jobs, owners
from graph.storage.owners.matching import Owner, Resolution, resolve


def read(db: sql.Connection) -> list[Owner]:
    return [Owner(row.id, row.name, row.key_hash) for row in db.execute(sql.select(owners))]


def register(db: sql.Connection, keys: Sequence[ApiKey]) -> Resolution:
    """Brings the records up to date with a server's keys. It writes only what has changed."""
    database.lock(db)
    stored = {owner.id: owner for owner in read(db)}
    resolution = resolve(keys, stored.values())
    for source, target in resolution.merges.items():
        reassign(db, source, target)
    for owner in resolution.owners:
        if owner.id not in stored:
            db.execute(owners.insert().values(asdict(owner)))
        elif owner != stored[owner.id]:
            db.execute(owners.update().where(owners.c.id == owner.id).values(asdict(owner)))
    return resolution


def count(db: sql.Connection, *conditions: sql.ColumnElement[bool]) -> dict[str, int]:
    """How many jobs each owner has."""
    alive = jobs.c.expires_at.is_(None) | (jobs.c.expires_at > time.time())
    counts = sql.select(jobs.c.owner, sql.func.count()).where(alive, *conditions).group_by(jobs.c.owner)
    return {row[0]: row[1] for row in db.execute(counts)}


def reassign(db: sql.Connection, source: str, target: str, *conditions: sql.ColumnElement[bool]) -> int:
    return db.execute(jobs.update().where(jobs.c.owner == source, *conditions).values(owner=target)).rowcount
