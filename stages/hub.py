"""Fetches files from the Hugging Face Hub, and uses its local cache when the hub cannot be reached."""

import contextlib
import fnmatch
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, hf_hub_download, snapshot_download

from stages import startup
from stages.errors import BadSetup

SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")
VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("tokenizer.model",), ("spiece.model",))
TIMEOUT_S = 10  # for the hub's first answer; downloads have the client's own timeouts
log = logging.getLogger(__name__)


class HubError(BadSetup):
    """The hub did not give a file. `__cause__` is the client's own error."""


def resolve(repository: str, revision: str | None) -> str:
    """The commit of a branch, tag or commit, with its small files fetched. None is the default branch."""
    try:
        with explained(repository, "it", lead=f"{repository!r} is not a folder, and "):
            _ask(repository, revision)
            return Path(snapshot_download(repository, revision=revision, allow_patterns=list(SMALL_FILES))).name
    except HubError as error:
        snapshot = _cached_snapshot(repository, revision)
        # A gated repository gives anyone its licence, so a refusal leaves a snapshot behind that is of no use.
        if snapshot is None or (_is_refusal(error.__cause__) and not _has_weights(snapshot)):
            raise
        log.info("Using commit %s of %s from the cache (%r)", snapshot.name, repository, error.__cause__)
        return snapshot.name


def snapshot_folder(repository: str, commit: str) -> Path:
    return _cache_folder(repository) / "snapshots" / commit


def fetch_matching(repository: str, commit: str, patterns: Sequence[str]) -> None:
    """Fetches the files that match and are not in the cache. Does not ask the hub if it is known that there is none."""
    if (listed := cached_listing(repository, commit)) is not None:
        wanted = (name for name in listed if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns))
        if all((snapshot_folder(repository, commit) / name).is_file() for name in wanted):
            return
    with explained(repository, f"{', '.join(patterns)} of {repository}"):
        _ask(repository, commit)
        with _downloading(repository, ", ".join(patterns)):
            snapshot_download(repository, revision=commit, allow_patterns=list(patterns))


def fetch_file(repository: str, commit: str, name: str) -> Path:
    if (file := snapshot_folder(repository, commit) / name).is_file():
        return file
    with explained(repository, f"{name} of {repository}"):
        _ask(repository, commit)
        with _downloading(repository, name):
            return Path(hf_hub_download(repository, name, revision=commit))


def fetch_vocabulary(repository: str, commit: str, part: str) -> None:
    """Makes sure of one form of a part's vocabulary, if it has any. Given none, transformers makes an empty one."""
    listed, folder = set(cached_listing(repository, commit) or ()), snapshot_folder(repository, commit)
    forms = [[PurePosixPath(part, name).as_posix() for name in form] for form in VOCABULARIES]
    offered = [form for form in forms if listed.issuperset(form)]
    if offered and not any(all((folder / name).is_file() for name in form) for form in offered):
        for name in offered[0]:
            fetch_file(repository, commit, name)


def cached_listing(repository: str, commit: str) -> list[str] | None:
    """All of the commit's files, fetched or not. None if the cache has no such list, as older clients wrote none."""
    try:
        return [file.path for file in get_cached_repo_tree(repository, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def remote_shapes(repository: str, commit: str, name: str) -> dict[str, tuple[int, ...]]:
    """The tensors of a safetensors file, from a range request for its header."""
    with explained(repository, f"{name} of {repository}"):
        header = HfApi().parse_safetensors_file_metadata(repository, name, revision=commit)
    return {key: tuple(tensor.shape) for key, tensor in header.tensors.items()}


@contextlib.contextmanager
def explained(repository: str, what: str, *, lead: str = "") -> Iterator[None]:
    """Turns the client's errors into one line, with the hub's own message and what the operator can do."""
    try:
        yield
    except Exception as error:  # the client raises its own errors and its HTTP library's
        advice = ""
        if isinstance(error, errors.GatedRepoError):
            advice = f"{repository} is gated: accept its terms on the hub, and set HF_TOKEN to that account's token. "
        elif isinstance(error, errors.RevisionNotFoundError):
            advice = "Set revision to one of its branches, tags or commits. "
        elif _is_refusal(error):
            advice = "Check the name; for a private or gated model, set HF_TOKEN to a valid token. "
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise HubError(f"model: {lead}the hub did not give {what}. {advice}{cause}") from error


def _downloading(repository: str, what: str) -> contextlib.AbstractContextManager[None]:
    def fetched() -> str:
        size = 0
        for blob in _cache_folder(repository).glob("blobs/*"):
            with contextlib.suppress(OSError):  # a finished download is renamed
                size += blob.stat().st_size
        return f"{size / 1e9:.1f} GB of the model is in the cache"

    return startup.phase(f"downloading {what} of {repository}", fetched)


def _ask(repository: str, revision: str | None) -> None:
    """Comes before a download, which would retry for minutes with no network, and wait for ever on a silent one."""
    HfApi().repo_info(repository, revision=revision, timeout=TIMEOUT_S)


def _is_refusal(error: BaseException | None) -> bool:
    if not isinstance(error, errors.HfHubHTTPError):
        return False
    return isinstance(error, errors.RepositoryNotFoundError) or error.response.status_code in (401, 403)


def _cache_folder(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{repository.replace('/', '--')}"


def _has_weights(snapshot: Path) -> bool:
    return any(snapshot.rglob("*.safetensors"))


def _cached_snapshot(repository: str, revision: str | None) -> Path | None:
    """That of the revision. With none named, the newest one that has weights, if the default branch's has none."""
    refs = _cache_folder(repository) / "refs"
    commits = {str(file.relative_to(refs)): file.read_text().strip() for file in refs.rglob("*") if file.is_file()}
    name = revision or constants.DEFAULT_REVISION
    named = snapshot_folder(repository, commits.pop(name, name))
    if revision is None and not _has_weights(named):
        # The branch may have moved on since the weights were fetched. What another branch or tag names is left out.
        others = (_cache_folder(repository) / "snapshots").glob("*")
        if usable := [each for each in others if each.name not in commits.values() and _has_weights(each)]:
            return max(usable, key=lambda each: each.stat().st_mtime)
    return named if named.is_dir() else None
