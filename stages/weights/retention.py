"""Resumes from, and cleans up, the stores that other runs of the server have left in `weights_store`.

Each run has its own folder, and touches it as a heartbeat. File locks would not work on all shared disks.
"""

import contextlib
import logging
import os
import shutil
import stat
import threading
import time
import weakref
from pathlib import Path

from stages.weights.store import FOLDER_PREFIX, Manifest, WeightStore

HEARTBEAT_S = 30
STOPPED_AFTER_S = 600
RETENTION_S = 3 * 86_400
SPARE_BYTES = 2**30
log = logging.getLogger("ray.serve")


class Retention:
    def __init__(self, store: WeightStore) -> None:
        self.store = store
        self.superseded: set[str] = set()  # the ids of other runs' versions that this run has continued from
        self._lock = threading.Lock()

    def start(self) -> None:
        """Sweeps periodically, for as long as this object lives."""
        threading.Thread(target=_keep_sweeping, args=(weakref.ref(self),), name="weights-sweep", daemon=True).start()

    def take_over(self, weights_id: str) -> Manifest | None:
        """Copies a version into this run's store, if it is the last that another run committed. Otherwise None."""
        with self._lock:
            for other, _ in self._others():
                with contextlib.suppress(FileNotFoundError, ValueError):  # removed meanwhile, or cut short by a crash
                    if (manifest := other.current()).id == weights_id:
                        return self.store.copy_from(other, manifest)
        return None

    def sweep(self) -> None:
        """A stopped run keeps only its last version, until that is superseded or has expired."""
        with contextlib.suppress(FileNotFoundError):
            os.utime(self.store.folder)
        with self._lock:
            for other, touched in self._others(STOPPED_AFTER_S):
                try:
                    manifest = other.current()
                except ValueError:
                    manifest = Manifest()
                if not manifest.name or manifest.id in self.superseded or time.time() - touched > RETENTION_S:
                    shutil.rmtree(other.folder, ignore_errors=True)
                elif unused := set(os.listdir(other.folder)) - manifest.files - {"current"}:
                    other.drop(unused)
                    os.utime(other.folder, (touched, touched))

    def make_room(self, needed_bytes: int) -> None:
        """Deletes stopped runs' stores, oldest first, until the disk has room for an update."""
        with self._lock:
            for other, _ in self._others(STOPPED_AFTER_S):
                if shutil.disk_usage(other.folder.parent).free >= needed_bytes + SPARE_BYTES:
                    return
                log.warning("weights_store is nearly full; removing %s, which a stopped server left", other.folder)
                shutil.rmtree(other.folder, ignore_errors=True)

    def _others(self, silent_s: float = -float("inf")) -> list[tuple[WeightStore, float]]:
        """Lists this user's other stores that have had no heartbeat for `silent_s`, with its time, oldest first."""
        found = []
        for folder in set(self.store.folder.parent.glob(f"{FOLDER_PREFIX}*")) - {self.store.folder}:
            with contextlib.suppress(FileNotFoundError):
                status = folder.lstat()
                ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
                if ours and time.time() - status.st_mtime > silent_s:
                    found.append((WeightStore(Path(folder)), status.st_mtime))
        return sorted(found, key=lambda each: each[1])


def _keep_sweeping(reference: weakref.ref[Retention]) -> None:
    while retention := reference():
        try:
            retention.sweep()
        except OSError as error:
            log.warning("Could not sweep weights_store: %s", error)
        del retention
        time.sleep(HEARTBEAT_S)
