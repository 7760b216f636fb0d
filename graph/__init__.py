"""Serves a model's stages as a Ray Serve graph: `serve run graph:app`. Names no model and imports no torch."""

from typing import TYPE_CHECKING

from stages.errors import BadSetup

if TYPE_CHECKING:
    from ray.serve import Application


class StartRefused(SystemExit, Exception):
    """Ends `serve run` with one line and status 1, and is an ordinary error to Serve's controller."""


def app(args: dict[str, str]) -> "Application":
    """`args` may hold `config` and any top-level key of a config file, such as `model`."""
    from graph.api import storage  # here, since each replica imports this package and would wait seconds for these
    from graph.config import load_config
    from graph.deploy import build

    try:
        storage.check(config := load_config(args))
        return build(config)
    except BadSetup as error:
        raise StartRefused("stagegraph: " + " ".join(str(error).split())) from None
