"""`stagegraph assign`: lists the jobs and voices whose API key was removed, and reassigns them to another key."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field

import sqlalchemy as sql

from graph.config.api_keys import NO_KEY, ApiKey, digest_of
from graph.config.key_ring import KeyRing
from graph.config.load import load_config
from graph.config.schema import Config
from graph.live.keys import restored
from graph.live.state import State
from graph.live.stored import read_stored, server_name
from graph.storage.db import database, job_owners, version_1
from graph.storage.owners import voices as voice_owners
from graph.storage.owners.matching import KEYLESS, label, resolve
from graph.storage.paths import StorePaths, voices_folder
from stages.errors import BadSetup
from stages.families import DEMO_NAME


@dataclass
class OrphanedData:
    """How many jobs and voices one former owner has, by its ids in the database and in the voices folder."""

    jobs: dict[str, int] = field(default_factory=dict)
    voices: dict[str, int] = field(default_factory=dict)


def run(args: Namespace) -> int:
    config = load_config(args.settings)
    voices, engine = voices_folder(config.voices_dir), _connect(StorePaths(config))
    keys = _with_live_changes(config)
    (ring := KeyRing(config.api_keys)).replace_all(keys)
    inherited = {KEYLESS} if ring.heir else set()
    orphans: dict[str, OrphanedData] = {}
    if engine:
        with engine.begin() as db:
            records, counts = job_owners.read(db), job_owners.count(db)
        for owner in counts.keys() - {*inherited, *resolve(keys, records).ids.values()}:
            orphans.setdefault(label(owner, records), OrphanedData()).jobs[owner] = counts[owner]
    records, counts = voice_owners.read(voices), voice_owners.count(voices)
    for owner in counts.keys() - {*inherited, *resolve(keys, records).ids.values()}:
        orphans.setdefault(label(owner, records), OrphanedData()).voices[owner] = counts[owner]

    if args.to is None:
        for name, orphan in sorted(orphans.items()):
            print(f"{name}: {_format_counts(sum(orphan.jobs.values()), sum(orphan.voices.values()))}")
        print("Give them to a key with --from OWNER --to KEY." if orphans else "All jobs and voices have their keys.")
        return 0
    key, orphan = _target_key(args.to, keys), _source_owner(args.source, orphans)
    if engine and orphan.jobs:
        with engine.begin() as db:
            target = job_owners.register(db, keys).ids.get(key, KEYLESS)
            for owner in orphan.jobs:
                job_owners.reassign(db, owner, target)
    for owner in orphan.voices:
        voice_owners.reassign(voices, owner, voice_owners.register(voices, keys).ids.get(key, KEYLESS))
    remaining = sum(voice_owners.count(voices).get(owner, 0) for owner in orphan.voices)
    print(f"Assigned {_format_counts(sum(orphan.jobs.values()), sum(orphan.voices.values()) - remaining)}.")
    if remaining:
        raise BadSetup(
            f"--to: has voices with the names of {remaining} more; delete those, or give the rest to another key"
        )
    return 0


def _connect(paths: StorePaths) -> sql.Engine | None:
    if paths.is_default and not paths.has_default_store():
        return None
    engine = database.connect(paths.database)
    for folder, error in (version_1.import_folders(paths.home) if paths.is_default else {}).items():
        print(f"The jobs in {folder} are left out: {error}")
    return engine


def _with_live_changes(config: Config) -> tuple[ApiKey, ...]:
    """The keys that the server has once it has started."""
    first = config.sections[0]
    stored = read_stored(config, server_name(config, [first.served_model_name or first.model or DEMO_NAME]))
    return restored(State({}, config.api_keys, {}, frozenset()), stored)[0].keys


def _target_key(given: str, keys: Sequence[ApiKey]) -> ApiKey | None:
    if given == NO_KEY:
        return None
    digest = digest_of(given.encode())
    for number, key in enumerate(keys, 1):
        if given in (key.label, str(number)) or key.digest == digest:
            return key
    choices = [key.name or str(number) for number, key in enumerate(keys, 1)]
    raise BadSetup(f"--to: must be a key's name or its number in api_keys; here, {', '.join([*choices, NO_KEY])}")


def _source_owner(given: str | None, orphans: dict[str, OrphanedData]) -> OrphanedData:
    if not orphans:
        raise BadSetup("nothing to assign: all jobs and voices have their keys")
    if given is None and len(orphans) == 1:
        return next(iter(orphans.values()))
    if given not in orphans:
        raise BadSetup(f"--from: must be one of the owners whose keys are gone: {', '.join(sorted(orphans))}")
    return orphans[str(given)]


def _format_counts(jobs: int, voices: int) -> str:
    return f"{jobs} job{'s' * (jobs != 1)} and {voices} voice{'s' * (voices != 1)}"
