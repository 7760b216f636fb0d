"""The two failures that are somebody's to fix, as opposed to faults of the server."""


class BadRequest(ValueError):
    """The client must change a field of its request."""

    def __init__(self, field: str | None, cause: str) -> None:
        super().__init__(field, cause)
        self.field, self.cause = field, cause

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.field else self.cause


class BadSetup(ValueError):
    """The operator must change the configuration or the checkpoint. The message is one line."""
