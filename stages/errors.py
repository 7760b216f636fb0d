"""The failures that have a reply or a message of their own."""


class BadRequest(ValueError):
    """The client must change a field of its request."""

    def __init__(self, field: str | None, cause: str) -> None:
        super().__init__(field, cause)
        self.field, self.cause = field, cause

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.field else self.cause


class BadSetup(ValueError):
    """The operator must change the configuration or the checkpoint. The message is one line."""


class Conflict(RuntimeError):
    """The request is sound, but not in the server's present state."""


class Unavailable(RuntimeError):
    """The same request may work later."""


class StageLost(RuntimeError):
    """The replica that held the request died. The argument is its stage's name."""
