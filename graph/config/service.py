"""The operator's settings for who may call the server, and for what it keeps."""

import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, Secret, SecretStr, field_validator

from graph.config.api_keys import KEYS_VARIABLE, ApiKey, parse_keys, secret_text


def data_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share").expanduser() / "stagegraph"


class ServiceSettings(BaseModel):
    """At the top level. A value is wrapped as a secret before it is checked, so that no error can quote it."""

    api_keys: tuple[ApiKey, ...] = Field(
        default=(),
        validate_default=True,
        description="A list of secrets, or secrets joined by commas. An entry may be a mapping with `key`, `name`, "
        "`models`, `requests_per_minute` and `max_in_flight`. The default is "
        "`STAGEGRAPH_API_KEYS`. With no keys, anyone who can reach the server may call it.",
    )
    database: SecretStr | None = Field(
        default=None,
        validate_default=True,
        description="A `postgresql://` URL or the path of an SQLite file, for stored jobs. The default is "
        "`STAGEGRAPH_DATABASE`, or else SQLite in the data folder.",
    )
    results_store: str | None = Field(
        default=None,
        min_length=1,
        description="A folder or an fsspec URL, for stored results. The default is a folder in the data folder.",
    )
    max_running_jobs: int = Field(
        default=16, ge=1, description="The stored jobs that one ingress runs at once. The rest wait in the database."
    )
    job_lease_s: float = Field(
        default=20, gt=0, le=3600, description="How long an ingress may be silent before its jobs are run again."
    )

    @field_validator("api_keys", mode="before")
    @classmethod
    def _parsed(cls, given: Secret[Any]) -> tuple[ApiKey, ...]:
        return parse_keys(given.get_secret_value())

    @field_validator("api_keys", mode="before")  # of these two, the later runs first
    @classmethod
    def _wrapped(cls, given: Any) -> Secret[Any]:
        return Secret(os.environ.get(KEYS_VARIABLE, "") if given in (None, "", (), []) else given)

    @field_validator("database", mode="before")
    @classmethod
    def _named(cls, given: Any) -> SecretStr | None:
        return SecretStr(url) if (url := secret_text(given or os.environ.get("STAGEGRAPH_DATABASE"))) else None
