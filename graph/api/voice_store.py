"""Keeps uploaded voices in a folder: one safetensors file each, with its card in the metadata."""

import hashlib
import json
import logging
import os
import uuid
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from graph.api.access import OWNER
from graph.service_config import data_folder
from stages.errors import BadRequest
from stages.speech.audio import resample
from stages.speech.messages import Reference, Samples

FORMAT_VERSION = 1
MAX_VOICES = 1000
log = logging.getLogger("ray.serve")


class VoiceStore:
    """Names match in any case. Every call reads the folder, so replicas that share it share their voices.

    Each API key has a folder within it. All keys may speak with the voices at the top, and none may change them.
    """

    def __init__(self, folder: Path | None) -> None:
        self.shared = (folder or data_folder() / "voices").expanduser()

    @property
    def folder(self) -> Path:
        return self.shared / OWNER.get()

    def cards(self) -> list[dict[str, Any]]:
        cards = []
        paths = {path.name: path for folder in (self.shared, self.folder) for path in folder.glob("*.safetensors")}
        for path in paths.values():
            try:
                with safe_open(path, "numpy") as file:
                    cards.append(json.loads(file.metadata()["card"]))
            except (OSError, SafetensorError, KeyError, TypeError, ValueError):
                log.warning("%s is not a voice, and is left out", path)
        return sorted(cards, key=lambda card: (card["created_at"], card["name"]))

    def get(self, name: str, rate: int) -> Reference | None:
        own = self._path(name)
        try:
            with safe_open(own if own.exists() else self.shared / own.name, "numpy") as file:
                about, names = file.metadata(), file.keys()
                arrays = {key: file.get_tensor(key) for key in names}
        except FileNotFoundError:
            return None
        if int(about["format_version"]) > FORMAT_VERSION:
            raise BadRequest("voice", f"{name!r} was stored by a later version of this server")
        if "wave" not in arrays:
            return Reference(embedding=arrays["embedding"])
        wave = resample(Samples(arrays["wave"], int(about["rate"])), rate)
        return Reference(wave, json.loads(about["card"])["ref_text"])

    def put(self, card: dict[str, Any], voice: Reference, rate: int) -> bool:
        """True if it replaced a voice of that name."""
        path = self._path(card["name"])
        if not (replaced := path.exists()) and len(list(self.folder.glob("*.safetensors"))) >= MAX_VOICES:
            raise BadRequest("name", f"at most {MAX_VOICES} voices may be kept; delete one first")
        arrays = {name: values for name in ("wave", "embedding") if (values := getattr(voice, name)) is not None}
        about = {"format_version": str(FORMAT_VERSION), "rate": str(rate), "card": json.dumps(card)}
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.folder / f"{uuid.uuid4().hex}.draft"
        try:
            with draft.open("wb") as file:
                file.write(save(arrays, about))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        return replaced

    def delete(self, name: str) -> bool:
        try:
            self._path(name).unlink()
        except FileNotFoundError:
            return False
        return True

    def _path(self, name: str) -> Path:
        return self.folder / f"{hashlib.sha256(name.casefold().encode(errors='replace')).hexdigest()}.safetensors"
