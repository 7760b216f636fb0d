"""Keeps what the libraries say while a pipeline is loaded short and useful."""

import contextlib
import re
from collections.abc import Iterator

import diffusers

from stages.errors import BadSetup
from stages.models.generic.facts import PACKAGES

OPTIONAL_PACKAGE = re.compile(
    r"pip install (?:-U )?([\w.-]+)|(?:name|No module named) '(\w+)[\w.]*'|requires the (\w+) lib|torch and `(\w+)"
)


def missing_package(what: str, package: str, key: str = "model") -> BadSetup:
    return BadSetup(f"{key}: {what} needs a package that is not installed; run: pip install {package}")


@contextlib.contextmanager
def explained(what: str, key: str = "model") -> Iterator[None]:
    """Turns the libraries' errors into one line, with the command to run if a package is missing."""
    try:
        yield
    except BadSetup:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())
        if isinstance(error, ImportError | NameError) and (found := OPTIONAL_PACKAGE.search(cause)):
            package = next(filter(None, found.groups())).lower().rstrip(".")
            raise missing_package(what, PACKAGES.get(package, package), key) from error
        raise BadSetup(f"{key}: cannot load {what}: {type(error).__name__}: {cause[:400]}") from error


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Each stage builds each pipeline class, and each time diffusers would repeat its advice.

    A modular pipeline would also log a traceback for each error that it raises.
    """
    level = diffusers.logging.get_verbosity()
    diffusers.logging.set_verbosity(diffusers.logging.CRITICAL)
    try:
        yield
    finally:
        diffusers.logging.set_verbosity(level)
