"""The operator's settings for who may call the server, and for what it keeps."""

from pydantic import BaseModel


class ServiceKeys(BaseModel):
    """At the top level."""
