"""Keeps uploaded voices in a folder: one safetensors file each, with its description in the metadata."""

import contextlib
import hashlib
import json
import logging
import os
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from graph.config.api_keys import ApiKey
from graph.config.key_ring import KeyRing
from graph.storage.owners import voices
from graph.storage.owners.matching import KEYLESS, label, owner_of_former, resolve
from graph.storage.paths import voices_folder
from graph.storage.space import is_full
from stages.errors import BadRequest, StorageFull
from stages.requests.speech import Reference, Samples
from stages.speech.audio import resample

FORMAT_VERSION = 1
MAX_VOICES = 1000
DRAFT_S = 3600  # after which an upload that was never finished is removed
log = logging.getLogger("ray.serve")


class VoiceStore:
    """Names match in any case. Every call reads the folder, so replicas that share it share their voices.

    Each owner has a folder within it. The voices at the top were uploaded with no keys: all keys may speak with them,
    and the config's first may delete them. Methods take the request's API key, and block.
    """

    def __init__(self, folder: Path | None, ring: KeyRing | None = None) -> None:
        self.shared, self.ring = voices_folder(folder), ring or KeyRing()
        self._keys: tuple[ApiKey, ...] | None = None  # those that `_ids` has
        self._ids: dict[ApiKey | None, str] = {}
        self._recorded, self._updating = False, threading.Lock()
        self._owners()
        with contextlib.suppress(OSError):
            self._remove_drafts()

    def orphans(self) -> dict[str, int]:
        """How many voices belong to each owner that none of the server's keys is."""
        reachable = {*self._owners().values(), KEYLESS}
        records, counts = voices.read(self.shared), voices.count(self.shared)
        return {label(owner, records): count for owner, count in counts.items() if owner not in reachable}

    def describe_all(self, key: ApiKey | None) -> list[dict[str, Any]]:
        infos = []
        folders = self.shared, self._folder(key)
        paths = {path.name: path for folder in folders for path in folder.glob("*.safetensors")}
        for path in paths.values():
            try:
                with safe_open(path, "numpy") as file:
                    infos.append(json.loads(file.metadata()["card"]))
            except (OSError, SafetensorError, KeyError, TypeError, ValueError):
                log.warning("%s is not a voice, and is left out", path)
        return sorted(infos, key=lambda info: (info["created_at"], info["name"]))

    def get(self, key: ApiKey | None, name: str, rate: int) -> Reference | None:
        own = self._path(key, name)
        try:
            with safe_open(own if own.exists() else self.shared / own.name, "numpy") as file:
                metadata, names = file.metadata(), file.keys()
                arrays = {name: file.get_tensor(name) for name in names}
        except FileNotFoundError:
            return None
        if int(metadata["format_version"]) > FORMAT_VERSION:
            raise BadRequest("voice", f"{name!r} was stored by a later version of this server")
        if "wave" not in arrays:
            return Reference(embedding=arrays["embedding"])
        wave = resample(Samples(arrays["wave"], int(metadata["rate"])), rate)
        return Reference(wave, json.loads(metadata["card"])["ref_text"])

    def put(self, key: ApiKey | None, info: dict[str, Any], voice: Reference, rate: int) -> bool:
        """True if it replaced a voice of that name."""
        try:
            self._owners(must_record=True)
            return self._write(key, info, voice, rate)
        except OSError as error:
            if is_full(error):
                raise StorageFull("the server's disk for voices is full; delete some") from None
            raise

    def delete(self, key: ApiKey | None, name: str) -> bool:
        own = self._path(key, name)
        is_heir = key is not None and key == self.ring.heir
        for path in (own, self.shared / own.name) if is_heir else (own,):
            with contextlib.suppress(FileNotFoundError):
                path.unlink()
                return True
        return False

    def _write(self, key: ApiKey | None, info: dict[str, Any], voice: Reference, rate: int) -> bool:
        path = self._path(key, info["name"])
        if not (replaced := path.exists()) and len(list(path.parent.glob("*.safetensors"))) >= MAX_VOICES:
            raise BadRequest("name", f"at most {MAX_VOICES} voices may be kept; delete one first")
        arrays = {name: values for name in ("wave", "embedding") if (values := getattr(voice, name)) is not None}
        metadata = {"format_version": str(FORMAT_VERSION), "rate": str(rate), "card": json.dumps(info)}
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = path.parent / f"{uuid.uuid4().hex}.draft"
        try:
            with draft.open("wb") as file:
                file.write(save(arrays, metadata))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        return replaced

    def _owners(self, *, must_record: bool = False) -> dict[ApiKey | None, str]:
        """The owner that each of the server's keys now is."""
        with self._updating:
            if (keys := self.ring.keys) is not self._keys:
                self._ids = resolve(keys, voices.read(self.shared) if keys else []).ids
                self._keys, self._recorded = keys, False
                if self.shared.is_dir():
                    with contextlib.suppress(OSError):  # a folder that is full or read-only still gives its voices
                        self._ids, self._recorded = voices.register(self.shared, keys).ids, True
            if must_record and not self._recorded:
                self._ids, self._recorded = voices.register(self.shared, keys).ids, True
            return self._ids

    def _remove_drafts(self) -> None:
        for draft in (*self.shared.glob("*.draft"), *self.shared.glob("*/*.draft")):
            if draft.stat().st_mtime < time.time() - DRAFT_S:
                draft.unlink()

    def _folder(self, key: ApiKey | None) -> Path:
        owners = self._owners()
        return self.shared / (owners[key] if key in owners else owner_of_former(key, voices.read(self.shared)))

    def _path(self, key: ApiKey | None, name: str) -> Path:
        digest = hashlib.sha256(name.casefold().encode(errors="replace")).hexdigest()
        return self._folder(key) / f"{digest}.safetensors"
