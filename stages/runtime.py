"""The base class of every stage that runs on torch."""

from concurrent.futures import Future
from typing import Any

import torch

from stages.contract import J, Stage, StageOptions
from stages.execution.runtime import Runtime


class TorchStage(Stage[J]):
    def __init__(self, options: StageOptions) -> None:
        self.runtime = Runtime(options)
        self.device_name = self.runtime.device.type

    def rehearse(self) -> None:
        """Runs each code path that a request can take."""

    def warm_up(self) -> None:
        self.runtime.weights.move_to_device()
        self.rehearse()
        self.runtime.may_compile = False  # so that no request waits for the compiler
        self.recover()
        self.rest()

    def wake(self) -> bool:
        return self.runtime.weights.acquire()

    def rest(self) -> None:
        self.runtime.weights.offload()

    def run_alone(self, message: Any) -> list[Any]:
        """One message's outputs, with no step loop."""
        job = self.open(message)
        self.runtime.weights.move_to_device()
        try:
            self.start(job)
            while job.done < job.total:
                self.step([job])
        finally:
            self.release(job)
        return [output.result() if isinstance(output, Future) else output for output in job.outputs]

    def recover(self) -> None:
        if self.runtime.gpu:
            torch.cuda.synchronize()  # raises if the CUDA context is lost
            torch.cuda.empty_cache()

    def peak_memory_mb(self) -> float:
        return torch.cuda.max_memory_reserved() / 2**20 if self.runtime.gpu else super().peak_memory_mb()
