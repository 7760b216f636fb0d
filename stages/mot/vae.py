"""A VAE stage that decodes images, and also encodes inputs and decodes videos in chunks."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from stages.contract import Job
from stages.flow.decoder import PictureDecoder
from stages.messages import DecodeRequest
from stages.mot.messages import Frames, Posterior


@dataclass(kw_only=True, eq=False)
class ChunkedJob(Job):
    chunks: Iterator[Any]  # advanced once a step; its last item is the output


class VaeBase(PictureDecoder):
    @abstractmethod
    def open_chunked(self, message: Any) -> ChunkedJob:
        """Makes the job for any message other than a `DecodeRequest`."""

    def open(self, message: Any) -> Any:
        return super().open(message) if isinstance(message, DecodeRequest) else self.open_chunked(message)

    def step(self, jobs: Sequence[Any]) -> None:
        (job,) = jobs
        if not isinstance(job, ChunkedJob):
            return super().step(jobs)
        result = next(job.chunks)
        self.runtime.synchronize()
        job.done += 1
        if job.done == job.total:
            job.outputs.append(result)

    def release(self, job: Job) -> None:
        if isinstance(job, ChunkedJob):
            job.chunks = iter(())
            self.recover()  # frees gigabytes of workspace for the other stages on this GPU

    def normalize_frames(self, frames: Frames) -> Tensor:
        """Returns the frames as (3, frames, height, width), in [-1, 1]."""
        return (self.runtime.tensor(frames).permute(3, 0, 1, 2) / 255 * 2 - 1).to(self.runtime.dtype).contiguous()


def posterior(mean: Tensor, deviation: Tensor) -> Posterior:
    return Posterior(mean.float().cpu().numpy(), deviation.float().cpu().numpy())
