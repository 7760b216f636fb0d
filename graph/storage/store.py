"""Jobs and results. A file is listed before it is written, and unlisted once it is gone, so a crash strands none."""

import contextlib
import secrets
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import sqlalchemy as sql

from graph.storage.database import connect, files, jobs
from graph.storage.files import Files

DRAFT_S = 3600  # for a file whose job was never recorded
Record = dict[str, Any]
Row = Any  # with its columns as attributes
UNFINISHED = jobs.c.expires_at.is_(None)


class Store:
    def __init__(self, database: str, results: str) -> None:
        self.engine, self.files = connect(database), Files(results)

    def put_result(self, name: str, content: bytes, lifetime_s: float) -> None:
        with self._writing(name, content, lifetime_s):
            pass

    def result(self, name: str) -> bytes | None:
        listed = self._rows(sql.select(files).where(files.c.name == name, files.c.expires_at > time.time()))
        return self.files.read(name) if listed else None

    def add(self, owner: str, request: Mapping[str, Any], record: Record, source: bytes | None) -> None:
        file = None if source is None else f"{record['id']}.source"
        row = {"id": record["id"], "model": record["model"], "request": request, "record": record, "file": file}
        with self._writing(file, source, DRAFT_S), self.engine.begin() as db:
            db.execute(jobs.insert().values(**row, owner=owner, source_bytes=len(source or b"")))
            db.execute(_expiring(file, None))

    def backlog(self, owner: str) -> tuple[int, int]:
        """How many jobs are unfinished, and the bytes of their sources."""
        totals = sql.select(sql.func.count(), sql.func.sum(jobs.c.source_bytes))
        [(count, size)] = self._rows(totals.where(UNFINISHED, jobs.c.owner == owner))
        return count, int(size or 0)

    def job(self, owner: str, name: str) -> Row | None:
        return next(iter(self._rows(_visible(owner).where(jobs.c.id == name))), None)

    def video(self, owner: str, name: str) -> bytes | None:
        job = self.job(owner, name)
        return self.files.read(job.file) if job and job.record["status"] == "completed" else None

    def page(self, owner: str, after: str | None, limit: int, *, newest_first: bool) -> list[Record]:
        query = _visible(owner).order_by(jobs.c.id.desc() if newest_first else jobs.c.id).limit(limit)
        if after is not None:
            query = query.where(jobs.c.id < after if newest_first else jobs.c.id > after)
        return [job.record for job in self._rows(query)]

    def delete(self, owner: str, name: str) -> None:
        """The file goes first: on a full disk, that makes the room to change the database."""
        if job := self.job(owner, name):
            if job.file:
                self.files.remove(job.file)
            with self.engine.begin() as db:
                for file in db.scalars(jobs.delete().where(jobs.c.id == name).returning(jobs.c.file)).all():
                    db.execute(_expiring(file, 0))

    def claim(self, models: Collection[str], lease_s: float, running: Collection[str], lone: int) -> Row | None:
        """Leases the oldest job that nobody holds, if any. One with `lone` tries waits until none is `running`."""
        while True:
            free = UNFINISHED & (jobs.c.leased_until < self._now())
            oldest = sql.select(jobs.c.id, jobs.c.tries).order_by(jobs.c.id).limit(1)
            found = self._rows(oldest.where(free, jobs.c.model.in_(models), jobs.c.id.not_in(running)))
            if not found or (found[0].tries >= lone and running):
                return None
            lease = {"lease": secrets.token_hex(16), "leased_until": self._now() + lease_s, "tries": jobs.c.tries + 1}
            if won := self._rows(jobs.update().where(free, jobs.c.id == found[0].id).values(lease).returning(jobs)):
                return won[0]

    def renew(self, records: Mapping[str, Record], lease_s: float) -> list[str]:
        """Saves the records, which are by lease. Returns the leases whose jobs were deleted or taken over."""
        lost = []
        with self.engine.begin() as db:
            for lease, record in records.items():
                news = {"record": record, "leased_until": self._now() + lease_s}
                if not db.execute(jobs.update().where(_held(record["id"], lease)).values(news)).rowcount:
                    lost.append(lease)
        return lost

    def release(self, leases: Collection[str]) -> None:
        """Hands jobs back, with the try not counted."""
        back = {"lease": None, "leased_until": 0, "tries": jobs.c.tries - 1}
        with self.engine.begin() as db:
            db.execute(jobs.update().where(UNFINISHED, jobs.c.lease.in_(leases)).values(back))

    def finish(self, job: Row, record: Record, video: bytes | None) -> None:
        """Changes nothing if the job's lease is lost."""
        file = None if video is None else f"{job.id}.{secrets.token_hex(4)}.mp4"
        ending = {"record": record, "file": file, "lease": None, "expires_at": record["expires_at"]}
        with self._writing(file, video, DRAFT_S), self.engine.begin() as db:
            ours = db.execute(jobs.update().where(_held(job.id, job.lease)).values(ending)).rowcount
            db.execute(_expiring(file, record["expires_at"] if ours else 0))
            if ours:
                db.execute(_expiring(job.file, 0))

    def sweep(self) -> None:
        now = time.time()
        expired = sql.select(files.c.name).where(files.c.expires_at <= now).limit(500)
        while names := [row.name for row in self._rows(expired)]:
            for name in names:
                self.files.remove(name)
            with self.engine.begin() as db:
                db.execute(files.delete().where(files.c.name.in_(names)))
        with self.engine.begin() as db:
            db.execute(jobs.delete().where(jobs.c.expires_at <= now))

    @contextlib.contextmanager
    def _writing(self, name: str | None, content: bytes | None, lifetime_s: float) -> Iterator[None]:
        if name is None or content is None:
            yield
            return
        with self.engine.begin() as db:
            db.execute(files.insert().values(name=name, expires_at=time.time() + lifetime_s))
        try:
            self.files.write(name, content)
            yield
        except Exception:
            # A commit whose answer was lost may have happened. The sweep takes what is left here.
            with contextlib.suppress(Exception):
                if not self._rows(sql.select(jobs.c.id).where(jobs.c.file == name)):
                    self.files.remove(name)
            raise

    def _rows(self, statement: sql.Executable) -> list[Row]:
        with self.engine.begin() as db:
            return list(db.execute(statement))

    def _now(self) -> Any:
        """Leases go by one clock, however the nodes' differ."""
        return time.time() if self.engine.dialect.name == "sqlite" else sql.extract("epoch", sql.func.now())


def _visible(owner: str) -> Any:
    alive = UNFINISHED | (jobs.c.expires_at > time.time())
    return sql.select(jobs.c.record, jobs.c.file).where(jobs.c.owner == owner, alive)


def _held(name: str, lease: str) -> sql.ColumnElement[bool]:
    return (jobs.c.id == name) & (jobs.c.lease == lease)


def _expiring(file: str | None, when: float | None) -> sql.Update:
    return files.update().where(files.c.name == file).values(expires_at=when)
