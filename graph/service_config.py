"""The operator's settings for who may call the server, and for what it keeps."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, SecretStr, field_validator


def data_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share").expanduser() / "stagegraph"


class ServiceKeys(BaseModel):
    """At the top level. A value is wrapped as a secret before it is checked, so that no error can quote it."""

    api_keys: tuple[SecretStr, ...] = Field(default=(), validate_default=True)  # with none, anyone may call
    database: SecretStr | None = Field(default=None, validate_default=True)  # None is SQLite in the user's data folder
    results_store: str | None = Field(default=None, min_length=1)  # a folder or an fsspec URL
    max_running_jobs: int = Field(default=16, ge=1)  # on one ingress
    job_lease_s: float = Field(default=20, gt=0, le=3600)  # of an ingress's silence, before its jobs are taken over

    @field_validator("api_keys", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        given = os.environ.get("STAGEGRAPH_API_KEYS", "") if given in (None, "", (), []) else given
        if isinstance(given, str | int):
            given = str(given).split(",") if given != "" else []
        if not isinstance(given, list | tuple):
            return SecretStr(str(given))
        keys = [key for each in given if (key := _text(each))]
        if given and not keys:
            raise ValueError("names no key")
        return tuple(map(SecretStr, keys))

    @field_validator("database", mode="before")
    @classmethod
    def _named(cls, given: Any) -> SecretStr | None:
        return SecretStr(url) if (url := _text(given or os.environ.get("STAGEGRAPH_DATABASE"))) else None


def _text(given: Any) -> str:
    return given.get_secret_value() if isinstance(given, SecretStr) else "" if given is None else str(given).strip()
