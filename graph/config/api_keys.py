"""The `api_keys` setting: a list whose entries are secrets, or mappings with a `key`, a `name` and limits."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, SecretStr

NAME = re.compile(r"[A-Za-z][\w.@-]{0,63}", re.ASCII)
NO_KEY = "none"  # how `stagegraph assign` names the owner of what was stored with no keys
LIMITS = ("requests_per_minute", "max_in_flight")
ENTRY_KEYS = ("key", "name", "models", *LIMITS)
MAPPING = re.compile(rf"""\{{\s*["']?({"|".join(ENTRY_KEYS)})["']?\s*:""")  # the start of one, in JSON or YAML
MAX_LIMIT = 10**9
GENERATED = re.compile(rb"sk-stagegraph-[0-9a-f]{64}")
SHA256_DIGITS = 64  # a generated secret's digest is its SHA-256; a chosen one's PBKDF2 has 32 digits
KEYS_VARIABLE = "STAGEGRAPH_API_KEYS"


class ApiKey(BaseModel):
    """It holds no secret, so it may be logged, stored or sent to another process. None is no limit."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    digest: str
    name: str | None = None
    models: tuple[str, ...] | None = None  # the served models and flows that it may use, or their aliases
    requests_per_minute: int | None = None
    max_in_flight: int | None = None
    # Of the secret. A chosen one could be guessed from it quickly, so it is in no dump and no pickle.
    sha256: str | None = Field(None, exclude=True, repr=False)

    def __getstate__(self) -> dict[Any, Any]:
        """Ray stores the pickles of the config and of the shared state, in Redis if the cluster has one."""
        return super().__getstate__() | {"__dict__": self.__dict__ | {"sha256": None}}

    @property
    def quick_hash(self) -> str | None:
        """The secret's SHA-256. Of a chosen secret, only the process that parsed it has that."""
        return self.digest if len(self.digest) == SHA256_DIGITS else self.sha256

    @property
    def label(self) -> str:
        """What logs, limits and usage call it. No name begins with an underscore."""
        return self.name or label_of(self.digest)


def generate_secret() -> str:
    return f"sk-stagegraph-{secrets.token_hex(32)}"


def quick_hash_of(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def digests_by_quick_hash(keys: Iterable[ApiKey]) -> dict[str, str]:
    return {key.quick_hash: key.digest for key in keys if key.quick_hash}


def keys_in_environment() -> tuple[ApiKey, ...]:
    """A malformed variable gives none. If the config uses it, the config's check has reported that."""
    try:
        return parse_keys(os.environ.get(KEYS_VARIABLE, ""))
    except ValueError:
        return ()


def digest_of(secret: bytes) -> str:
    """Stands for the secret in all that is kept. It takes some milliseconds, so that guessing from it is slow."""
    if GENERATED.fullmatch(secret):  # 256 random bits cannot be guessed at any speed
        return quick_hash_of(secret)
    return hashlib.pbkdf2_hmac("sha256", secret, b"stagegraph owner", 10_000, 16).hex()


def label_of(digest: str) -> str:
    return f"_{digest[:12]}"


def parse_keys(given: Any) -> tuple[ApiKey, ...]:
    """Text is a JSON list or mapping, or secrets joined by commas. No error quotes a secret."""
    if isinstance(given, str | int):
        given = _from_text(str(given))
    if not isinstance(given, list | tuple):
        raise ValueError("must be a list of secrets, or of mappings with a name and a key")
    keys = [key for number, entry in enumerate(given, 1) if (key := _parse_entry(entry, f"entry {number}"))]
    if given and not keys:
        raise ValueError("names no key")
    keys, names = list(dict.fromkeys(keys)), set[str]()
    for key in keys:
        if key.name in names:
            raise ValueError(f"two keys are named {key.name!r}")
        names.add(key.name or "")
    if len({key.digest for key in keys}) < len(keys):
        raise ValueError("two entries have the same secret, and different names or limits")
    return tuple(keys)


def parse_key(entry: Mapping[str, Any], subject: str = "the key") -> ApiKey:
    """One mapping of `api_keys`. Raises a `ValueError` that names the `subject`, and quotes no value."""
    if entry.keys() - set(ENTRY_KEYS) or not (secret := secret_text(entry.get("key"))):
        raise ValueError(f"{subject} must have a key, and may have only {', '.join(ENTRY_KEYS)}")
    name, models = entry.get("name"), entry.get("models")
    if name is not None and not (isinstance(name, str) and NAME.fullmatch(name) and name != NO_KEY):
        raise ValueError(
            f"the name of {subject} must begin with a letter, have at most 64 letters, digits and signs of _.@-, "
            f"and not be {NO_KEY!r}"
        )
    if isinstance(models, str):
        models = [each.strip() for each in models.split(",")]
    if models is not None and not (isinstance(models, list | tuple) and all(isinstance(m, str) and m for m in models)):
        raise ValueError(f"models of {subject} must be a list of the names of served models")
    limits = {limit: entry.get(limit) for limit in LIMITS}
    for limit, value in limits.items():
        if value is not None and not (type(value) is int and 1 <= value <= MAX_LIMIT):
            raise ValueError(f"{limit} of {subject} must be a whole number from 1 to {MAX_LIMIT:,}")
    digest, sha256 = digest_of(secret.encode()), quick_hash_of(secret.encode())
    return ApiKey(digest=digest, sha256=sha256, name=name, models=None if models is None else tuple(models), **limits)


def _from_text(text: str) -> Any:
    if not MAPPING.search(text) and not re.match(r'\s*\[\s*[{"]', text):
        return text.split(",") if text else []
    return [read] if isinstance(read := _from_json(text, "the text"), Mapping) else read


def _from_json(text: str, subject: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise ValueError(f"{subject} looks like a list or a mapping, and is not valid JSON") from None


def _parse_entry(entry: Any, subject: str) -> ApiKey | None:
    if isinstance(entry, ApiKey):
        return entry
    if isinstance(entry, str) and MAPPING.search(entry):  # from `--api-key`
        entry = _from_json(entry, subject)
        if not isinstance(entry, Mapping):
            raise ValueError(f"{subject} must be one secret or one mapping")
    if isinstance(entry, Mapping):
        return parse_key(entry, subject)
    return parse_key({"key": entry}) if secret_text(entry) else None


def secret_text(given: Any) -> str:
    return given.get_secret_value() if isinstance(given, SecretStr) else "" if given is None else str(given).strip()
