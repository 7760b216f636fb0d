"""Finds a checkpoint's files, in a folder or on the hub, without loading them."""

import functools
import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from stages.errors import BadSetup

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
ROOT = "."  # the part name of a checkpoint that is one model, with no subfolders


@dataclass(frozen=True)
class Checkpoint:
    source: str  # an absolute folder, or a hub id
    revision: str | None = None  # the hub commit, so that all stages load the same one; None for a folder
    dummy: bool = False  # random weights at the sizes that the configs give
    files: tuple[str, ...] = ()  # if given, only these files of the source are the checkpoint

    @classmethod
    def find(cls, model: str, *, dummy: bool = False) -> "Checkpoint":
        folder = Path(model).expanduser()
        if folder.is_dir():
            return cls(str(folder.resolve()), dummy=dummy)
        if not HUB_ID.fullmatch(model):
            raise BadSetup(f"model: {model!r} is neither a folder nor a hub id")
        try:
            snapshot = snapshot_download(model, allow_patterns=list(SMALL_FILES))
        except Exception as error:  # the hub client raises its own errors and its HTTP library's
            raise BadSetup(
                f"model: {model!r} is not a folder, and the hub did not give it ({type(error).__name__})"
            ) from error
        return cls(model, Path(snapshot).name, dummy)

    @classmethod
    def cached(cls, model: str) -> "Checkpoint | None":
        """The copy of a one-part hub model that this machine has, found without asking the hub for a newer one."""
        weights = try_to_load_from_cache(model, "model.safetensors")
        return cls(model, Path(weights).parent.name) if isinstance(weights, str) else None

    def path(self, name: str, *, weights: bool = False) -> Path:
        """A file or folder of the checkpoint. From the hub, only that part's weights are fetched."""
        if self.revision is None:
            return Path(self.source, name)
        if name in self.files:
            return Path(hf_hub_download(self.source, name, revision=self.revision))
        folder = _small_files(self.source, self.revision)
        if weights:  # at the root, some repositories hold the same weights again under another name
            pattern = "model*.safetensors" if name == ROOT else f"{name}/*.safetensors"
            snapshot_download(self.source, revision=self.revision, allow_patterns=[pattern])
        return folder / name

    def file(self, name: str) -> Path:
        """One file of weights. From the hub, nothing else is fetched with it."""
        if self.revision is None:
            return Path(self.source, name)
        return Path(hf_hub_download(self.source, name, revision=self.revision))

    def read(self, name: str, *, required: bool = True) -> dict[str, Any]:
        """A JSON file of the checkpoint; empty if it is absent and not required."""
        try:
            content = json.loads(self.path(name).read_bytes())
        except FileNotFoundError:
            if required:
                raise BadSetup(f"model: {self.source} has no {name}") from None
            return {}
        except (OSError, ValueError) as error:
            raise BadSetup(f"model: cannot read {name} in {self.source}: {error}") from error
        if not isinstance(content, dict):
            raise BadSetup(f"model: {name} in {self.source} is not a JSON object")
        return content

    def fetch_weights(self, part: str) -> None:
        try:
            folder = self.path(part, weights=not self.dummy)
        except Exception as error:  # as in `find`
            raise BadSetup(f"model: the hub did not give {self.source}'s weights ({type(error).__name__})") from error
        Checkpoint(str(folder), dummy=self.dummy).check_weights(ROOT)

    def check_weights(self, part: str) -> None:
        """Catches a local part whose weights are missing or cut short, before any replica starts."""
        if self.dummy or self.revision is not None:
            return
        folder = self.path(part)
        files = set(folder.glob("*.safetensors"))
        for index in folder.glob("*.safetensors.index.json"):
            files |= {folder / name for name in self.read(f"{part}/{index.name}").get("weight_map", {}).values()}
        if not files:
            raise BadSetup(f"model: {folder} has no .safetensors file (for random weights, set load_format: dummy)")
        for file in sorted(files):
            _check_file(file)

    def check_files(self, *names: str) -> None:
        """As `check_weights`, for single files."""
        for name in () if self.dummy or self.revision is not None else names:
            if not self.file(name).is_file():
                raise BadSetup(f"model: {self.source} has no {name} (for random weights, set load_format: dummy)")
            _check_file(self.file(name))


def _check_file(file: Path) -> None:
    try:
        with zipfile.ZipFile(file) if file.suffix == ".pth" else safe_open(file, "numpy"):
            pass
    except (OSError, SafetensorError, zipfile.BadZipFile) as error:
        raise BadSetup(f"model: cannot read {file}: {error}") from error


def overlaid(usual: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    """The usual values, except where a config states its own. Null is not stated."""
    return {name: value if stated.get(name) is None else stated[name] for name, value in usual.items()}


@functools.cache
def _small_files(repository: str, revision: str) -> Path:
    return Path(snapshot_download(repository, revision=revision, allow_patterns=list(SMALL_FILES)))
