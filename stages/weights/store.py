"""The server's copy of every updated weight, from which any replica can catch up. Imports no torch.

Each tensor is a file of raw bytes, and a version is a manifest that lists them. No file changes once it is written.
"""

import contextlib
import functools
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from stages.core.commands import sleep_marker
from stages.errors import BadRequest
from stages.weights.names import Names, Scaling

FOLDER_PREFIX = "stagegraph-weights-run-"
THREADS = 8
PIECE = 2**21  # bytes: small enough to be checked while it is in the processor's cache
# For each dtype: the unsigned integer of its width, and the bit pattern of infinity. NaNs are above that.
FORMATS = {"BF16": (np.uint16, 0x7F80), "F16": (np.uint16, 0x7C00), "F32": (np.uint32, 0x7F800000)}


class Entry(NamedTuple):
    file: str
    dtype: str
    shape: tuple[int, ...]


class Manifest(BaseModel):
    name: str | None = None  # None for the checkpoint as it is
    id: str | None = None  # a WeightsId
    version: int = 0
    weights: dict[str, Entry] = {}
    lora: dict[str, Entry] = {}
    scaling: Scaling = Scaling()

    @property
    def files(self) -> set[str]:
        entries = (*self.weights.values(), *self.lora.values())
        return {entry.file for entry in entries} | ({self.name} if self.name else set())


def fresh_folder(parent: Path | None) -> str:
    """Names the folder of one server run. It is made on first use, and outlives the run so that it can be resumed."""
    return str((parent or Path(tempfile.gettempdir())).expanduser().resolve() / f"{FOLDER_PREFIX}{uuid.uuid4().hex}")


class WeightStore:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)

    def read(self, name: str | None) -> Manifest:
        return Manifest.model_validate_json((self.folder / name).read_bytes()) if name else Manifest()

    def current(self) -> Manifest:
        with contextlib.suppress(FileNotFoundError):
            return self.read("current")
        return Manifest()

    def new_path(self) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.folder / uuid.uuid4().hex

    def write(self, manifest: Manifest) -> Manifest:
        path = self.new_path()
        manifest = manifest.model_copy(update={"name": path.name})
        path.write_text(manifest.model_dump_json())
        return manifest

    def make_current(self, manifest: Manifest) -> None:
        """Commits a version, with one atomic rename."""
        (path := self.new_path()).write_text(manifest.model_dump_json())
        path.replace(self.folder / "current")

    @property
    def asleep(self) -> bool:
        """Whether the model has freed its GPUs for a trainer."""
        return sleep_marker(self.folder).exists()

    def set_asleep(self, asleep: bool) -> None:
        if asleep:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            sleep_marker(self.folder).touch()
        else:
            sleep_marker(self.folder).unlink(missing_ok=True)

    def drop(self, files: Iterable[str]) -> None:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lambda file: (self.folder / file).unlink(missing_ok=True), files))

    def copy_from(self, other: "WeightStore", manifest: Manifest) -> Manifest:
        """Copies a version's tensors into this store, as hard links where possible. A failure leaves nothing behind."""
        moved = {entry.file: self.new_path().name for entry in (*manifest.weights.values(), *manifest.lora.values())}
        try:
            for old, new in moved.items():
                try:
                    os.link(other.folder / old, self.folder / new)
                except OSError:
                    shutil.copyfile(other.folder / old, self.folder / new)
        except BaseException:
            self.drop(moved.values())
            raise
        weights, lora = (
            {name: entry._replace(file=moved[entry.file]) for name, entry in entries.items()}
            for entries in (manifest.weights, manifest.lora)
        )
        return manifest.model_copy(update={"name": None, "weights": weights, "lora": lora})

    def take_in(self, path: Path, names: Names, field: str) -> dict[str, Entry]:
        """Validates a safetensors file and copies its tensors, so its owner may reuse it. A failure leaves nothing."""
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            try:
                with safe_open(path, "numpy"):  # checks the header against the file
                    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            except (SafetensorError, ValueError) as error:
                raise BadRequest(field, f"is not a whole safetensors file ({error})") from None
            header.pop("__metadata__", None)
            start, entries = file.tell(), _entries(header, names, self)
            try:
                with ThreadPoolExecutor(THREADS) as pool:
                    spans = [[start + at for at in about["data_offsets"]] for about in header.values()]
                    list(pool.map(functools.partial(self._copy, file.fileno()), header, spans, entries.values()))
                after = os.fstat(file.fileno())
                if (after.st_mtime_ns, after.st_size) != (before.st_mtime_ns, before.st_size):
                    raise BadRequest(field, "changed while it was being read")
            except BaseException:
                self.drop(entry.file for entry in entries.values())
                raise
        return entries

    def _copy(self, source: int, given: str, span: Sequence[int], entry: Entry) -> None:
        with (self.folder / entry.file).open("xb") as sink:
            for at in range(span[0], span[1], PIECE):
                piece = os.pread(source, min(PIECE, span[1] - at), at)
                if entry.dtype in FORMATS:
                    integer, infinity = FORMATS[entry.dtype]
                    unsigned = np.frombuffer(piece, integer) << 1  # without the sign
                    if unsigned.max(initial=0) >= infinity << 1:
                        raise BadRequest(given, "has values that are NaN or infinite")
                sink.write(piece)


def _entries(header: dict[str, Any], names: Names, store: WeightStore) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for given, about in header.items():
        name = names.resolve(given, about["shape"])
        if name in entries:
            raise BadRequest(given, "is given twice")
        if about["dtype"] not in FORMATS and not (name.endswith(":alpha") and about["dtype"] == "I64"):
            raise BadRequest(given, f"must be one of {', '.join(FORMATS)}, got {about['dtype']}")
        entries[name] = Entry(store.new_path().name, about["dtype"], tuple(about["shape"]))
    return entries
