"""Runs all of a plan's stages in this process, with no Ray."""

import contextlib
from collections.abc import Iterator, Sequence

from graph.deploy.plan import Plan
from graph.runtime.local_stages import LocalStageHandle, start_stages
from stages.errors import BadSetup


@contextlib.contextmanager
def local_handles(plans: Sequence[Plan]) -> Iterator[dict[str, LocalStageHandle]]:
    """By address. There is one copy of each stage, whatever its number of replicas."""
    for each in plans:
        if each.options.ranks > 1:
            raise BadSetup(f"stages.{each.spec.name}: several ranks need a server; use stagegraph serve")
    handles: dict[str, LocalStageHandle] = {}
    with contextlib.ExitStack() as stack:
        for handle in start_stages([each.hosted for each in plans]):
            handle.ready.result()
            handles[handle.address] = stack.enter_context(contextlib.closing(handle))
        yield handles
