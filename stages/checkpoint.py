"""Finds a checkpoint's files, in a folder or on the hub, without loading them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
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

    def path(self, name: str, *, weights: bool = False) -> Path:
        """A file or folder of the checkpoint. From the hub, only that part is fetched."""
        if self.revision is None:
            return Path(self.source, name)
        if name in self.files:
            return Path(hf_hub_download(self.source, name, revision=self.revision))
        if name == ROOT:  # some repositories hold the same weights again, under another name
            patterns = [*SMALL_FILES, "model*.safetensors"] if weights else list(SMALL_FILES)
        else:
            kinds = (*SMALL_FILES, "*.safetensors") if weights else SMALL_FILES
            patterns = [name, *(f"{name}/{kind}" for kind in kinds)]
        return Path(snapshot_download(self.source, revision=self.revision, allow_patterns=patterns), name)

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
            try:
                with safe_open(file, "numpy"):
                    pass
            except (OSError, SafetensorError) as error:
                raise BadSetup(f"model: cannot read {file}: {error}") from error
