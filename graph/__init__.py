"""Serves a model's stages as a Ray Serve graph: `serve run graph:app`. Names no model and imports no torch."""

from typing import TYPE_CHECKING

from stages.errors import BadSetup

if TYPE_CHECKING:
    from ray.serve import Application


class StartRefused(SystemExit, Exception):
    """Ends `serve run` with one line and status 1, and is an ordinary error to Serve's controller."""


def app(args: dict[str, str]) -> "Application":
    """`args` may hold `config` and any top-level key of a config file, such as `model`."""
    try:
        from graph import local_ray  # here, since each replica imports this package and would wait seconds for these
        from graph.api import storage
        from graph.config import load_config
        from graph.deploy import build

        storage.check(config := load_config(args))
        local_ray.join_for_serve_run()
        application = build(config)
        local_ray.start_for_serve_run()
        return application
    except BadSetup as error:
        raise StartRefused("stagegraph: " + " ".join(str(error).split())) from None
