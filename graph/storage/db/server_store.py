"""The store as one server uses it: which jobs its keys own, which it lists, and which it may run."""

import time
from collections.abc import Collection, Mapping

import sqlalchemy as sql

from graph.config.api_keys import ApiKey
from graph.config.key_ring import KeyRing
from graph.storage.db import job_owners, version_1
from graph.storage.db.schema import files, jobs
from graph.storage.db.servers import ServerRegistry
from graph.storage.db.store import UNFINISHED, Condition, JobStore, Row, end_job
from graph.storage.messages import NewJob, Page
from graph.storage.owners.matching import KEYLESS, label, owner_of_former, resolve
from stages.checkpoint import Checkpoint

DAY_S = 24 * 3600
ABANDONED_DAYS = 30  # with no server that has its checkpoint, after which an unfinished job fails
# A job from a folder of version 1 may have its source in the results store of a server that has not started yet.
SOURCE_KNOWN = jobs.c.server.is_(None) | ~sql.exists().where(files.c.name == jobs.c.file, files.c.location.is_(None))


def checkpoint_id(checkpoint: Checkpoint) -> str:
    """The id leaves out the hub revision, since any commit to the repository would strand the waiting jobs.

    It names any chosen files, because one folder or repository may hold many models, such as Piper's voices.
    """
    name = f"{checkpoint.label} ({', '.join(sorted(checkpoint.files))})" if checkpoint.files else checkpoint.label
    return f"{name} with random weights" if checkpoint.dummy else name


def _includes(checkpoint: Checkpoint, stored_id: str) -> bool:
    """Whether it is that checkpoint, or that one with more files. So a further voice strands no narration."""
    listed = stored_id.removeprefix(f"{checkpoint.label} (").removesuffix(")").split(", ")
    has_more = (
        not checkpoint.dummy and stored_id.startswith(f"{checkpoint.label} (") and {*listed} <= {*checkpoint.files}
    )
    return has_more or stored_id == checkpoint_id(checkpoint)


class ServerStore:
    """`models` are those that run jobs, by served name. Servers that were given one `database` need no `registry`."""

    def __init__(
        self, store: JobStore, models: Mapping[str, Checkpoint], ring: KeyRing, registry: ServerRegistry | None
    ) -> None:
        self.store, self.models, self.ring, self.registry = store, models, ring, registry
        self.checkpoints = {name: checkpoint_id(checkpoint) for name, checkpoint in models.items()}
        stored = store.rows(sql.select(jobs.c.checkpoint).where(jobs.c.checkpoint.is_not(None)).distinct())
        ids = {*self.checkpoints.values(), *(row.checkpoint for row in stored)}
        # The served names of the models that can run a job, by the id of its checkpoint.
        self._runnable = {
            each: names for each in ids if (names := [name for name in models if _includes(models[name], each)])
        }
        self._is_ours = jobs.c.checkpoint.in_(self._runnable) | jobs.c.model.in_(models)
        self._listed: Condition | None = None  # once it has joined
        self._last_turn: dict[str, float] = {}  # by owner
        self._register(ring.keys)
        self._recognise()
        store.reserve_room()  # moving in a folder of version 1 gives it up

    def follow_keys(self) -> None:
        """Brings the owners up to date, if the server's keys have changed."""
        if (keys := self.ring.keys) is not self.keys:
            self._register(keys)

    def owner(self, key: ApiKey | None) -> str:
        owners = self.owners
        return owners[key] if key in owners else owner_of_former(key, self.store.transact(job_owners.read))

    def join(self, address: str) -> Condition:
        """Works out which jobs this server lists, and gives the config's first key those made with no keys."""
        if (listed := self._listed) is None:
            if self.registry is None:
                listed = self._is_ours | jobs.c.checkpoint.is_(None)
            else:
                hints = [jobs.c.owner.in_(self.owners.values()), jobs.c.model.in_(self.models)]
                unrecognised = jobs.c.checkpoint.is_(None) & jobs.c.model.in_(self.models)
                is_ours = jobs.c.checkpoint.in_(self._runnable) | unrecognised
                server = self.registry.join(address, set(self._runnable), is_ours, hints)
                listed = self._is_ours & (jobs.c.server == server)
            if self.models and (heir := self.ring.heir):
                first = self.owner(heir)
                self.store.transact(lambda db: job_owners.reassign(db, KEYLESS, first, listed))
            self._listed = listed
        return listed

    def add(self, key: ApiKey | None, address: str, job: NewJob) -> None:
        self.join(address)
        origin = {"kind": job.kind, "checkpoint": self.checkpoints[job.record["model"]], "base_url": job.base_url}
        if self.registry:
            origin |= {"server": str(self.registry.id), "address": address}
        self.store.add(self.owner(key), job.request, job.record, job.source, **origin)

    def page(self, key: ApiKey | None, address: str, page: Page) -> list[Row]:
        only = [self.join(address), *([jobs.c.kind == page.kind] if page.kind else [])]
        return self.store.page(self.owner(key), page.after, page.limit, *only, newest_first=page.newest_first)

    def owner_for(self, key: ApiKey | None, name: str) -> str:
        """The owner as whom a key asks for a job. The config's first also finds a stopped server's keyless jobs."""
        job = self.store.job(KEYLESS, name) if key and key == self.ring.heir else None
        return KEYLESS if job and job.server not in self._other_servers() else self.owner(key)

    def claim(
        self, lease_s: float, running: Collection[str], isolate_after: int, *, first_only: bool = False
    ) -> Row | None:
        """Takes the oldest job of the owner who has the fewest running, or else has waited longest for a turn.

        With `first_only`, that owner must have none running. Another server's job is taken only while it is stopped.
        """
        checkpoints, only = self._runnable, (self._not_of_other_servers(), self._has_inputs)
        if not self.keys:
            return self.store.claim(checkpoints, lease_s, running, isolate_after, *only)
        owners, leased = self.store.waiting_owners(jobs.c.checkpoint.in_(checkpoints), jobs.c.id.not_in(running), *only)
        limits = {owner: key.max_in_flight for key, owner in self.owners.items() if key}
        for owner in sorted(owners, key=lambda each: (leased.get(each, 0), self._last_turn.get(each, 0.0))):
            limit = 1 if first_only else limits.get(owner)
            if limit is None or leased.get(owner, 0) < limit:
                own = *only, jobs.c.owner == owner
                if job := self.store.claim(checkpoints, lease_s, running, isolate_after, *own, at_most=limit):
                    self._last_turn[owner] = time.monotonic()
                return job
        return None

    def model_for(self, job: Row) -> str:
        """The name under which this server has the job's checkpoint."""
        names = self._runnable[job.checkpoint]
        return str(job.model) if job.model in names else names[0]

    def count_unfinished(self, model: str | None = None) -> int:
        """The jobs that this server is to run, on that model or on any."""
        ids = [each for each, names in self._runnable.items() if model in (None, *names)]
        only = [jobs.c.checkpoint.in_(ids), self._not_of_other_servers(), self._has_inputs]
        rows = self.store.rows(sql.select(jobs.c.model, jobs.c.checkpoint).where(UNFINISHED, *only))
        return sum(model in (None, self.model_for(row)) for row in rows)

    def key_for(self, job: Row) -> ApiKey | None:
        return next((key for key, owner in self.owners.items() if owner == job.owner), None)

    def orphans(self) -> dict[str, int]:
        """How many jobs, of those for this server's models, belong to each owner that none of its keys is."""
        reachable = {*self.owners.values(), *([KEYLESS] if self.ring.heir else [])}
        conditions = self._is_ours, self._not_of_other_servers(), jobs.c.owner.not_in(reachable)
        with self.store.engine.begin() as db:
            records = job_owners.read(db)
            return {label(owner, records): count for owner, count in job_owners.count(db, *conditions).items()}

    def sweep(self) -> None:
        try:
            self.store.sweep()
        finally:
            self._recognise()
            self.store.transact(self._fail_abandoned)

    def _register(self, keys: tuple[ApiKey, ...]) -> None:
        # A server that runs no jobs leaves the records of their owners as they are.
        owners = self.store.transact(
            lambda db: job_owners.register(db, keys) if self.models else resolve(keys, job_owners.read(db))
        ).ids
        # A video job has all its inputs with it. Any other may use its owner's voices, and so needs the owner's key.
        has_key = jobs.c.owner.in_({*owners.values(), KEYLESS})
        self._has_inputs = SOURCE_KNOWN & ((jobs.c.kind == "video") | has_key)
        self.owners, self.keys, self._listed = owners, keys, None

    def _recognise(self) -> None:
        def record(db: sql.Connection) -> None:
            for rows, checkpoint in version_1.recognise(db, self.models):
                db.execute(jobs.update().where(rows).values(checkpoint=checkpoint_id(checkpoint)))

        self.store.transact(record)
        if self.registry:
            version_1.locate_files(self.store)

    def _fail_abandoned(self, db: sql.Connection) -> None:
        """Fails the jobs that no server can run. Their prompts and uploads would otherwise be kept for ever."""
        now = int(time.time())
        runnable = jobs.c.checkpoint.in_(self._runnable) & self._has_inputs
        due = (runnable & (jobs.c.runnable_at < now - DAY_S)) | jobs.c.runnable_at.is_(None)
        db.execute(jobs.update().where(UNFINISHED, due).values(runnable_at=now))
        abandoned = UNFINISHED & (jobs.c.runnable_at < now - ABANDONED_DAYS * DAY_S)
        message = f"no server has had this job's checkpoint for {ABANDONED_DAYS} days"
        error = {"message": message, "type": "server_error", "param": None, "code": "503"}
        for job in db.execute(sql.select(jobs).where(abandoned)).all():
            record = job.record | {"status": "failed", "error": error, "completed_at": now, "expires_at": now + DAY_S}
            end_job(db, job, record, abandoned)

    def _other_servers(self) -> set[str]:
        return self.registry.others() if self.registry else set()

    def _not_of_other_servers(self) -> Condition:
        return jobs.c.server.is_(None) | jobs.c.server.not_in(self._other_servers())
