"""Finds voices' files, on disk or on the hub. Each voice is a .onnx with a .onnx.json beside it."""

import re
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from stages import hub
from stages.checkpoint import Checkpoint, refuse_revision
from stages.errors import BadSetup

REPOSITORY = "rhasspy/piper-voices"
DEFAULT = "en_US-ljspeech-medium,en_US-john-medium"
VOICE_NAME = re.compile(
    r"(?P<locale>(?P<language>[a-z]{2,3})_[A-Z]{2})-(?P<name>\w+)-(?P<quality>x_low|low|medium|high)"
)
HUB_TIMEOUT_S = 5


def find(name: str, revision: str | None = None) -> Checkpoint | None:
    """Resolves a voice name, a comma-separated list of names, a folder or a file. Returns None if it is not Piper's."""
    if checkpoint := _on_disk(Path(name).expanduser()):
        refuse_revision(name, revision)
    else:
        checkpoint = _on_hub(DEFAULT if name == REPOSITORY else name, revision)
    if checkpoint:
        from stages.models.piper.graph import Graph  # onnx is slow to import, and other families pass through here

        for file in model_files(checkpoint):
            Graph(checkpoint.path(file))
    return checkpoint


def model_files(checkpoint: Checkpoint) -> list[str]:
    return [file for file in checkpoint.files if file.endswith(".onnx")]


def _with_configs(models: list[str]) -> tuple[str, ...]:
    return tuple(file for model in models for file in (model, f"{model}.json"))


def _on_disk(path: Path) -> Checkpoint | None:
    if path.is_dir():
        names = sorted(config.stem for config in path.glob("*.onnx.json"))
        names.sort(key=lambda name: not DEFAULT.startswith(name.removesuffix(".onnx")))
        return Checkpoint(str(path.resolve()), files=_with_configs(names)) if names else None
    return Checkpoint(str(path.parent.resolve()), files=_with_configs([path.name])) if path.suffix == ".onnx" else None


def _on_hub(names: str, revision: str | None) -> Checkpoint | None:
    found = {name: VOICE_NAME.fullmatch(name) for name in map(str.strip, names.split(","))}
    if not any(found.values()):
        return None
    models = []
    for name, parts in found.items():
        if not parts:
            raise BadSetup(f"model: {name!r} is not the name of a Piper voice, such as en_US-john-medium")
        models.append("{language}/{locale}/{name}/{quality}/".format_map(parts.groupdict()) + f"{name}.onnx")
    files = _with_configs(models)
    cached = (try_to_load_from_cache(REPOSITORY, file, revision=revision) for file in files)
    paths = [path for path in cached if isinstance(path, str)]
    if len(paths) < len(files):
        paths = [_fetch(file, revision) for file in files]
    return Checkpoint(REPOSITORY, Path(paths[0]).parents[files[0].count("/")].name, files=files)


def _fetch(file: str, revision: str | None) -> str:
    with hub.explained(REPOSITORY, f"{Path(file).name} from {REPOSITORY}"):
        # The metadata request fails fast with no network, whereas a download would retry for minutes.
        get_hf_file_metadata(hf_hub_url(REPOSITORY, file, revision=revision), timeout=HUB_TIMEOUT_S)
        return hf_hub_download(REPOSITORY, file, revision=revision)
