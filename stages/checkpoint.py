"""Finds a checkpoint's files, in a folder or on the hub, without loading them."""

import contextlib
import fnmatch
import functools
import json
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from stages import hub
from stages.errors import BadSetup

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
HUB_FILE = re.compile(rf"({HUB_ID.pattern})/(\w[^/]*(?:/\w[^/]*)*)")
WEIGHT_SUFFIXES, PICKLE_SUFFIXES = (".safetensors", ".gguf"), (".ckpt", ".pt", ".pth", ".bin")
HALF_VARIANTS = ("bf16", "fp16")
ROOT = "."  # the part name of a checkpoint that is one model, with no subfolders
# Matches a whole string, which is kept, or else a comma before a closing bracket. Some released configs have those.
TRAILING_COMMA = re.compile(rb'("(?:[^"\\]|\\.)*")|,(?=\s*[]}])')
# ComfyUI's scaled formats, EntroPack's and others. Unless they are told the format, the libraries drop the scales.
SCALES = re.compile(r"(^|\.)(scaled_fp8|scale_weight|weight_scale|comfy_quant|quant_map|entropack_quant_state)$")
Shapes = dict[str, tuple[int, ...]]  # by tensor name


def refuse_scales(place: str | Path, keys: Iterable[str]) -> None:
    if scale := next(filter(SCALES.search, keys), None):
        raise BadSetup(f"model: {place} is quantised in a format that is not supported, with scales in {scale!r:.80}")


@dataclass(frozen=True)
class Checkpoint:
    source: str  # an absolute folder, or a hub id
    revision: str | None = None  # the hub commit, so that all stages load the same one; None for a folder
    dummy: bool = False  # random weights at the sizes that the configs give
    files: tuple[str, ...] = ()  # if given, only these files of the source are the checkpoint
    headers_only: bool = False  # no weights are fetched; `shapes` reads their headers from the hub
    variant: str | None = None  # such as fp16; a part that is not stored in it is loaded from its usual files
    # The parts that come from a folder or a file of their own, by name. None leaves a part out.
    parts: tuple[tuple[str, "Checkpoint | None"], ...] = ()

    @classmethod
    def find(cls, model: str, *, dummy: bool = False, revision: str | None = None) -> "Checkpoint":
        folder = Path(model).expanduser()
        if folder.is_dir():
            refuse_revision(model, revision)
            return cls(str(folder.resolve()), dummy=dummy)
        if not HUB_ID.fullmatch(model):
            raise BadSetup(f"model: {model!r} is neither a folder nor a hub id")
        return cls(model, hub.resolve(model, revision), dummy)

    @classmethod
    def find_file(cls, name: str, *, dummy: bool = False, revision: str | None = None) -> "Checkpoint | None":
        """One file of weights, as a path or as `owner/repository/file`. None if the name is not that of a file."""
        file = Path(name).expanduser()
        if file.is_dir() or not (file.is_file() or file.suffix in (*WEIGHT_SUFFIXES, *PICKLE_SUFFIXES)):
            return None
        if file.suffix not in WEIGHT_SUFFIXES:
            raise BadSetup(f"model: {name!r} is not a .safetensors or .gguf file, and a pickle is never read")
        if file.is_file():
            refuse_revision(name, revision)
            return cls(str(file.parent.resolve()), dummy=dummy, files=(file.name,))
        if not (found := HUB_FILE.fullmatch(name)):
            raise BadSetup(f"model: {name!r} is neither a file on this machine nor owner/repository/file on the hub")
        return cls(found[1], hub.resolve(found[1], revision), dummy, files=(found[2],))

    @classmethod
    def cached(cls, model: str) -> "Checkpoint | None":
        """The copy of a one-part hub model that this machine has, found without asking the hub for a newer one."""
        weights = try_to_load_from_cache(model, "model.safetensors")
        return cls(model, Path(weights).parent.name) if isinstance(weights, str) else None

    @property
    def label(self) -> str:
        """Its source, and where each part comes from that is not the source's own."""
        others = [
            f"{name}={'/'.join([part.source, *part.files]) if part else 'none'}" for name, part in sorted(self.parts)
        ]
        return f"{self.source} with {', '.join(others)}" if others else self.source

    def locate(self, part: str) -> tuple["Checkpoint", str]:
        """The checkpoint that has this part's weights, and the part's name there."""
        if (other := dict(self.parts).get(part)) is None:
            return self, part
        other = replace(other, dummy=self.dummy, headers_only=self.headers_only, variant=self.variant)
        return other, part if not other.files and other.path(part).is_dir() else ROOT

    def path(self, name: str, *, weights: bool = False) -> Path:
        """A file or folder of the checkpoint. From the hub, only that part's weights are fetched."""
        if self.revision is None:
            return Path(self.source, name)
        if name in self.files:
            return self.file(name)
        folder = hub.snapshot_folder(self.source, self.revision)
        _fetch_small_files(self.source, self.revision, folder)
        if (folder / name).is_dir():
            hub.fetch_vocabulary(self.source, self.revision, name)
        if weights and not self.headers_only:
            try:
                hub.fetch_matching(self.source, self.revision, self._files_to_fetch(name))
            except hub.HubError:
                # The cache will do if it lacks only files that are not loaded, such as another precision's.
                needed = self.weight_files(name)
                if not needed or not all((folder / file).is_file() for file in needed):
                    raise
        return folder / name

    def file(self, name: str) -> Path:
        """One file of weights. From the hub, nothing else is fetched with it."""
        if self.revision is None:
            return Path(self.source, name)
        if self.headers_only:
            return hub.snapshot_folder(self.source, self.revision) / name
        return hub.fetch_file(self.source, self.revision, name)

    def weight_files(self, part: str) -> list[str]:
        """The safetensors files that a part is loaded from, whether or not they have been fetched."""
        return self._files_of(part, self.variant_of(part))

    def variant_of(self, part: str) -> str | None:
        """The variant that a part is loaded from. Unless one is asked for, that is none if it has the usual files."""
        choices = (self.variant, None, *HALF_VARIANTS)
        return next((variant for variant in choices if self._files_of(part, variant)), None)

    def shapes(self, name: str) -> Shapes:
        """The tensors of one safetensors file, from its header."""
        if not (file := self.file(name)).is_file() and self.revision is not None:
            return hub.remote_shapes(self.source, self.revision, name)
        try:
            with safe_open(file, "numpy") as stored:
                return {key: tuple(stored.get_slice(key).get_shape()) for key in stored.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise BadSetup(f"model: cannot read {file}: {error}") from error

    def read(self, name: str, *, required: bool = True) -> dict[str, Any]:
        """A JSON file of the checkpoint; empty if it is absent and not required."""
        file = self.path(name)
        if self.revision is not None and not file.is_file() and PurePosixPath(name).as_posix() in self._listing():
            # The model has this file and the cache does not. Going on without it would change results.
            file = hub.fetch_file(self.source, self.revision, PurePosixPath(name).as_posix())
        try:
            content = json.loads(TRAILING_COMMA.sub(rb"\1", file.read_bytes()))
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
        Checkpoint(str(self.path(part, weights=not self.dummy)), dummy=self.dummy).check_weights(ROOT)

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

    def check_indexes(self, part: str) -> None:
        """The libraries would read a shard with any other suffix as a pickle."""
        for index in self.path(part).glob("*safetensors*index*.json"):
            shards = self.read(f"{part}/{index.name}").get("weight_map", {}).values()
            if not all(re.fullmatch(r"[^/\\]+\.safetensors", str(shard)) for shard in shards):
                raise BadSetup(
                    f"model: {part}/{index.name} of {self.source} may name only .safetensors files beside it"
                )

    def check_files(self, *names: str) -> None:
        """As `check_weights`, for single files."""
        for name in () if self.dummy or self.revision is not None else names:
            if not self.file(name).is_file():
                raise BadSetup(f"model: {self.source} has no {name} (for random weights, set load_format: dummy)")
            _check_file(self.file(name))

    def _files_to_fetch(self, part: str) -> list[str]:
        """A part may also be there in variants, such as fp16, of which only one is loaded."""
        pattern = self._weights_pattern(part)
        has_variants = any(PurePosixPath(name).name.count(".") > 1 for name in fnmatch.filter(self._listing(), pattern))
        return (has_variants and self.weight_files(part)) or [pattern]

    def _files_of(self, part: str, variant: str | None) -> list[str]:
        """A variant's files are named as in model.fp16.safetensors, and model.safetensors.index.fp16.json."""
        root, mark = self.path(ROOT), re.escape(f".{variant}") if variant else ""
        names = {*self._listing(), *(file.relative_to(root).as_posix() for file in (root / part).glob("*"))}
        own = sorted(PurePosixPath(name).name for name in names if PurePosixPath(name).parent == PurePosixPath(part))
        if indexes := [name for name in own if re.fullmatch(rf"[^.]+\.safetensors\.index{mark}\.json", name)]:
            files = {file for name in indexes for file in self.read(f"{part}/{name}").get("weight_map", {}).values()}
        else:
            files = {name for name in own if re.fullmatch(rf"[^.]+{mark}\.safetensors", name)}
        return fnmatch.filter(
            sorted(PurePosixPath(part, file).as_posix() for file in files), self._weights_pattern(part)
        )

    def _weights_pattern(self, part: str) -> str:
        """At the root, some repositories hold the same weights again under another name."""
        if part != ROOT:
            return f"{part}/*.safetensors"
        is_diffusers = "_class_name" in self.read("config.json", required=False)
        return "diffusion_pytorch_model[.-]*safetensors" if is_diffusers else "model*.safetensors"

    def _listing(self) -> list[str]:
        """The hub's files for this commit, as far as the cache knows them."""
        return hub.cached_listing(self.source, self.revision) or [] if self.revision else []


def refuse_revision(model: str, revision: str | None) -> None:
    if revision is not None:
        raise BadSetup(f"revision: only a hub id has revisions, and {model!r} is on this machine")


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
def _fetch_small_files(repository: str, commit: str, folder: Path) -> None:
    """A cache that lacks some will do: `read` reports any that is needed."""
    with contextlib.suppress(hub.HubError) if any(folder.rglob("*.json")) else contextlib.nullcontext():
        hub.fetch_matching(repository, commit, hub.SMALL_FILES)
