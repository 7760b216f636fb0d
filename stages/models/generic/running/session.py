"""One request's work in the `dit` stage: a thread that pauses after each scheduler step and for a remote call."""

from collections.abc import Callable
from typing import Any

import torch

from stages.execution.runtime import Runtime
from stages.models.generic.messages import Answer, RemoteCall
from stages.models.generic.running.turns import Coroutine, RandomState


class Session:
    """The stage calls `advance`. All else runs on the session's own thread, while the stage waits."""

    def __init__(self, work: Callable[["Session"], None], seed: int, runtime: Runtime) -> None:
        self.steps = 0  # the most that any of the pipeline's schedulers has taken
        self.waiting_for: RemoteCall | None = None
        self.outputs: list[Any] = []  # for the stage to take
        self.skipped: list[list[int]] = []  # as in a `Job`
        self._runtime, self._random = runtime, RandomState.seeded(seed)
        self._answer: Answer | None = None
        stream = torch.cuda.current_stream() if runtime.gpu else None

        def run() -> None:
            if stream is not None:  # a colocated stage has a stream of its own, to which it copies weights and LoRAs
                torch.cuda.set_stream(stream)
            work(self)

        self.coroutine = Coroutine(run)

    def advance(self, answer: Answer | None) -> None:
        self._answer, self.waiting_for = answer, None
        with self._random.active(self._runtime.device):
            self.coroutine.resume()

    def count_step(self, steps: int) -> None:
        self.steps = max(self.steps, steps)
        self.coroutine.pause()

    def ask(self, call: RemoteCall) -> Answer:
        self.waiting_for = call
        self.coroutine.pause()
        answer, self._answer = self._answer, None
        assert answer is not None
        return answer
