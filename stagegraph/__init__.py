"""What programs import to use stagegraph."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stagegraph.pipeline import Pipeline, RequestError

__all__ = ["Pipeline", "RequestError"]


def __getattr__(name: str) -> Any:
    """On first use, so that the client and the command's help do not import the server."""
    if name in __all__:
        return pkgutil.resolve_name(f"stagegraph.pipeline:{name}")
    raise AttributeError(f"module 'stagegraph' has no attribute {name!r}")
