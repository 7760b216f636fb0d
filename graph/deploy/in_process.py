"""Links to stages that run in this process, each on a thread of its own."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator, Sequence

from graph.deploy.plan import Plan
from graph.runtime.driver import ReplicaState
from stages.core.step_loop import StepLoop, load_stage
from stages.errors import BadSetup


class LocalStageHandle(StepLoop):
    async def replicas(self) -> list[ReplicaState]:
        if self.stopped.done():
            return []
        return [ReplicaState(os.getpid(), socket.gethostname(), self.stage.device_name, *self.load(), self.backlog())]


@contextlib.contextmanager
def local_handles(plans: Sequence[Plan]) -> Iterator[dict[str, LocalStageHandle]]:
    """One copy of each stage, whatever its number of replicas."""
    for each in plans:
        if each.options.ranks > 1:
            raise BadSetup(f"stages.{each.spec.name}: several ranks need a server; use stagegraph serve")
    links = {}
    with contextlib.ExitStack() as stack:
        for each in plans:  # one at a time, since loading a model changes torch's defaults for a moment
            link = LocalStageHandle(functools.partial(load_stage, each.spec, each.options), each.options.step_timeout_s)
            link.ready.result()
            links[each.name] = stack.enter_context(contextlib.closing(link))
        yield links
