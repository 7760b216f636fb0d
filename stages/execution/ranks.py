"""Runs one stage on several GPUs in lockstep: rank 0 takes the requests, and broadcasts its calls to the rest."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from stages.contract import Job, Stage, StageOptions, StageSpec
from stages.core.step_loop import load_stage
from stages.errors import BadRequest, StageLost
from stages.messages import Command

LOADING = timedelta(hours=2)  # the longest that one rank waits for another, which may be downloading weights
IDLE = timedelta(days=3650)


def _join(options: StageOptions, rank: int, address: tuple[str, int], listener: int | None) -> tuple[Any, list[Any]]:
    """Joins the process group. Returns the gloo group for broadcasting calls, and each rank's process id and GPU."""
    store = dist.TCPStore(*address, options.ranks, rank == 0, LOADING, master_listen_fd=listener)
    backend = "nccl" if options.gpu and torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=options.ranks, timeout=LOADING)
    commands, ranks = dist.new_group(backend="gloo", timeout=IDLE), [0] * options.ranks
    dist.all_gather_object(ranks, (os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES", "")), commands)
    return commands, ranks


def follow(spec: StageSpec, options: StageOptions, rank: int, address: tuple[str, int]) -> None:
    """The main loop of every rank but 0. It runs until anything fails, here or on rank 0."""
    commands, _ = _join(options, rank, address, None)
    stage, jobs = load_stage(spec, options), dict[int, Job]()
    while True:
        command: list[Any] = [None]
        dist.broadcast_object_list(command, 0, commands)
        match command[0]:
            case "start", key, message:
                stage.wake()
                jobs[key] = stage.open(message)
                stage.start(jobs[key])
            case "step", inputs:
                for key, (queue, ended) in inputs.items():
                    jobs[key].input_queue, jobs[key].input_ended = queue, ended
                stage.step([jobs[key] for key in inputs])
            case "handle_command", order:
                stage.handle_command(order)
            case "release", key:
                stage.release(jobs.pop(key))


class Leader(Stage[Job]):
    """Rank 0. After any failure the ranks may be out of step, so the whole replica ends."""

    def __init__(self, spec: StageSpec, options: StageOptions, address: tuple[str, int], listener: int) -> None:
        self.name, self.broken = spec.name, False
        self.commands, ranks = _join(options, 0, address, listener)
        self.rank_pids, self.rank_gpus = [pid for pid, _ in ranks], [gpu for _, gpu in ranks if options.gpu]
        self.stage = load_stage(spec, options)
        self.max_batch, self.device_name = self.stage.max_batch, self.stage.device_name
        self.keys = itertools.count()

    def open(self, message: Any) -> Job:
        job: Job = self.stage.open(message)
        job.relayed = next(self.keys), message
        return job

    def has_room(self, job: Job) -> bool:
        return self.stage.has_room(job)

    def joins(self, batch: Sequence[Job], job: Job) -> bool:
        return self.stage.joins(batch, job)

    def wake(self) -> bool:
        return self.stage.wake()

    def handle_command(self, command: Command) -> Any:
        with self._together("handle_command", command):
            return self.stage.handle_command(command)

    def start(self, job: Job) -> None:
        with self._together("start", *job.relayed):
            self.stage.start(job)

    def step(self, jobs: Sequence[Job]) -> None:
        with self._together("step", {job.relayed[0]: (job.input_queue, job.input_ended) for job in jobs}):
            self.stage.step(jobs)
            # Every rank refuses a bad request at the same point. After any other failure, they may be out of step.
            for failure in (job.failure for job in jobs if job.failure and not isinstance(job.failure, BadRequest)):
                raise failure

    def release(self, job: Job) -> None:
        if not self.broken:
            with self._together("release", job.relayed[0]):
                self.stage.release(job)

    def recover(self) -> None:
        if self.broken:
            raise StageLost(self.name)

    def peak_memory_mb(self) -> float:
        return self.stage.peak_memory_mb()

    @contextlib.contextmanager
    def _together(self, *command: Any) -> Iterator[None]:
        try:
            dist.broadcast_object_list([command], 0, self.commands)
            yield
        except Exception as error:
            self.broken = True
            raise StageLost(self.name) from error
