"""The operator's settings for which web pages may call the server."""

import json
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, field_validator

ANY_ORIGIN = "*"
DEFAULT_PORTS = {"http": 80, "https": 443}


class Origin(NamedTuple):
    scheme: str
    host: str  # in lower case, and with no brackets around an IPv6 address
    port: int | None

    def __str__(self) -> str:
        """As a browser writes it."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        port = "" if self.port == DEFAULT_PORTS.get(self.scheme) else f":{self.port}"
        return f"{self.scheme}://{host}{port}"


def parse_origin(text: str) -> Origin | None:
    """None for anything but `scheme://host` with an optional port."""
    try:
        url = urlsplit(text)
        port = url.port or DEFAULT_PORTS.get(url.scheme)
    except ValueError:
        return None
    if not (url.scheme and url.hostname) or "@" in url.netloc or url.path.strip("/") or url.query or url.fragment:
        return None
    return Origin(url.scheme, url.hostname, port)


class NetworkSettings(BaseModel):
    """At the top level."""

    allowed_origins: tuple[str, ...] = Field(
        default=(),
        description="The origins whose web pages may call the server (CORS), such as `https://app.example`. `*` "
        "allows every page.",
    )

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _split(cls, given: Any) -> Any:
        """An argument is a list joined by commas, or a JSON list as vLLM takes it."""
        if not isinstance(given, str):
            return given or ()
        return json.loads(given) if given.startswith('["') or given == "[]" else list(filter(None, given.split(",")))

    @field_validator("allowed_origins")
    @classmethod
    def _normalise(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(_normalised(text.strip()) for text in given)


def _normalised(text: str) -> str:
    if text == ANY_ORIGIN:
        return text
    if (origin := parse_origin(text)) is None or "*" in text:
        raise ValueError(
            f"each must be * or a scheme and host with no path, such as http://localhost:3000; not {text!r}"
        )
    return str(origin._replace(host=origin.host.encode("idna").decode()))
