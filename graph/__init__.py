"""Serves a model's stages as a Ray Serve graph: `serve run graph:app`. Names no model and imports no torch."""

from ray.serve import Application

from graph.api import storage
from graph.config import load_config
from graph.deploy import build
from stages.errors import BadSetup


class StartRefused(SystemExit, Exception):
    """Ends `serve run` with one line and status 1, and is an ordinary error to Serve's controller."""


def app(args: dict[str, str]) -> Application:
    """`args` may hold `config` and any top-level key of a config file, such as `model`."""
    try:
        storage.check(config := load_config(args))
        return build(config)
    except BadSetup as error:
        raise StartRefused("stagegraph: " + " ".join(str(error).split())) from None
