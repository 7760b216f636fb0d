"""What a stage, a job and a model are. Imports no torch."""

import resource
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from stages.cache_config import CacheConfig
from stages.checkpoint import Checkpoint
from stages.messages import Command, ImageRequest, Usage
from stages.requests.rollouts import RolloutRequest
from stages.requests.speech import Passage, SpeechParams, Word
from stages.requests.video import VideoLimits, VideoRequest, VisionLimits
from stages.sizes import Sizes


@dataclass(kw_only=True, eq=False)
class Job:
    """One request's state inside one stage. A stage subclasses it to hold its tensors."""

    total: int = 1  # steps to run; a stage that ends early lowers it
    done: int = 0
    step_cost: float = 1.0  # relative to the stage's other jobs; lets short jobs pass long ones
    outputs: list[Any] = field(default_factory=list)  # deltas, or Futures of them; sent and cleared after each step
    usage: Usage = field(default_factory=Usage)
    skipped: list[list[int]] = field(default_factory=list)  # by guidance branch, the steps that a cache stood in for
    token_s: float = 0.0  # the engine's own time per token, if it has measured one
    relayed: Any = None  # what names and rebuilds the job on a stage's other ranks

    @property
    def remaining(self) -> float:
        return (self.total - self.done) * self.step_cost


J = TypeVar("J", bound=Job)


class Stage(ABC, Generic[J]):
    """One part of a model. The step loop calls every method from one thread."""

    max_batch = 1
    device_name = "cpu"
    rank_pids: Sequence[int] = ()
    rank_gpus: Sequence[str] = ()

    @abstractmethod
    def open(self, message: Any) -> J:
        """Checks a message and makes its job. Cheap: the job may wait long for its turn."""

    def has_room(self, job: J) -> bool:
        """Whether the job can start now. True for any opened job when no other has started."""
        return True

    def joins(self, batch: Sequence[J], job: J) -> bool:
        """Whether the job may share a step with those ahead of it. If not, it and all behind it wait."""
        return True

    def start(self, job: J) -> None:
        """Claims the job's device memory and does the work that precedes its steps."""

    @abstractmethod
    def step(self, jobs: Sequence[J]) -> None:
        """Advances `done` on each job, and appends to `outputs` whatever is ready to leave."""

    def release(self, job: J) -> None:
        """Called once for each job that began to start, however it ended."""

    def warm_up(self) -> None:
        """Compiles and captures all that a request could otherwise wait for."""

    def wake(self) -> bool:
        """Asked before each step. False while the stage must wait for its device."""
        return True

    def rest(self) -> None:
        """Called when the stage has nothing to run."""

    def handle_command(self, command: Command) -> Any:
        """Carries out an operator's command, between two steps."""
        raise NotImplementedError(f"{type(self).__name__} takes no commands")

    def close(self) -> None:
        """Ends any processes that the stage started."""

    def recover(self) -> None:
        """Called after a failure. Raises if the stage can no longer serve."""

    def peak_memory_mb(self) -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


@dataclass(frozen=True)
class StageOptions:
    """What the operator's configuration says to one stage."""

    checkpoint: Checkpoint
    gpu: bool = False
    enforce_eager: bool = False
    step_timeout_s: float = 1800  # after which a stage counts as stuck
    max_num_seqs: int = 32
    kv_cache_tokens: int = 49152  # a full batch at 1024x1024, with prompts of 256 tokens
    engine: str = "builtin"  # or "vllm"
    quantization: str | None = None
    deterministic: bool = True  # a seed gives the same result in any batch, and after a restart
    speculative_tokens: int = 0
    cache_backend: str = "none"
    cache_config: CacheConfig = field(default_factory=CacheConfig)
    enable_cpu_offload: bool = False
    enable_layerwise_offload: bool = False
    vae_use_tiling: bool = False
    cfg_parallel_size: int = 1
    ulysses_degree: int = 1
    loras: dict[str, str] = field(default_factory=dict)  # paths, by the names that requests may give
    store: str | None = None  # the folder of committed weight updates, if the server takes any

    @property
    def ranks(self) -> int:
        return self.cfg_parallel_size * self.ulysses_degree

    @property
    def cache(self) -> CacheConfig | None:
        """None if no step can be skipped."""
        on = self.cache_backend != "none" and self.cache_config.residual_diff_threshold > 0
        return self.cache_config if on else None


# The StageOptions fields that each kind of stage reads.
TOKEN_SETTINGS = ("max_num_seqs", "kv_cache_tokens", "engine", "quantization", "deterministic", "enable_cpu_offload")
DECODER_SETTINGS = ("enable_cpu_offload", "vae_use_tiling")
DENOISER_SETTINGS = (
    *("quantization", "deterministic", "cache_backend", "cache_config", "enable_layerwise_offload"),
    *("cfg_parallel_size", "ulysses_degree", *DECODER_SETTINGS),
)


@dataclass(frozen=True)
class Feeds:
    """The stage that a batching stage's work goes on to, and what a message will cost there."""

    stage: str
    cost: Callable[[Any], float]  # as that stage's `Job.remaining`


@dataclass(frozen=True)
class StageSpec:
    name: str
    target: str  # "module:Class", imported only in the process that runs the stage
    weight: float  # rough share of the model's memory; the heaviest stages are kept apart
    settings: tuple[str, ...] = ()  # the StageOptions fields that only this kind of stage reads
    blocks: int = 0  # of a denoiser
    feeds: Feeds | None = None
    cpu_only: bool = False
    checkpoint: Checkpoint | None = None  # if it is not the model's own
    trainable: bool = False  # it takes weight updates and LoRAs, and all of its model's stages can sleep
    realtime: bool = False  # a listener waits for each of its many small messages; it sends no Progress
    defaults: dict[str, Any] = field(default_factory=dict, hash=False)  # its own, for fields of StageOptions


class Stages(Protocol):
    """A flow's way to its stages, whether they are Serve deployments or in this process."""

    def stream(self, stage: str, message: Any) -> AsyncIterator[Any]:
        """The stage's outputs for this message, as they are made."""

    async def call(self, stage: str, message: Any) -> Any:
        """The stage's last output for this message."""


@dataclass(frozen=True)
class ImageTask:
    """How a model makes pictures: its flow, limits and defaults."""

    flow: Callable[[ImageRequest, Stages], AsyncIterator[Any]]  # makes one picture
    check: Callable[[ImageRequest], None]  # raises BadRequest for what this model cannot do
    sizes: Sizes
    defaults: dict[str, Any]  # by request field
    options: frozenset[str] = frozenset()  # the names it takes in `extra_params`
    edit_notice: str | None = None
    edit_defaults: dict[str, Any] = field(default_factory=dict)  # over `defaults`, when there are sources
    takes: frozenset[str] = frozenset()  # of negative_prompt, lora, and flow_shift, which joins the options
    guidance_fields: tuple[str, ...] = ("guidance_scale", "true_cfg_scale")  # the first one given counts
    # For a model that has CFG only with a negative prompt: the one to use if a request states a scale over 1 and
    # gives none. Such a model takes the scale under either name.
    blank_negative_prompt: str | None = None
    unused: Callable[[ImageRequest], Sequence[str]] | None = None  # the fields and options with no effect on a request


@dataclass(frozen=True)
class RolloutTask:
    """How an image model gives a trainer the tensors behind its pictures."""

    flow: Callable[[RolloutRequest, Stages], AsyncIterator[Any]]  # yields one `Rollout`
    check: Callable[[RolloutRequest], None]  # raises BadRequest for tensors or sizes that do not fit this model


@dataclass(frozen=True)
class TextTask:
    """How a model answers a conversation in words."""

    flow: Callable[[Any, Stages], AsyncIterator[Any]]  # writes one answer, as deltas
    defaults: dict[str, Any]  # by request field
    sight: VisionLimits | None = None  # None if it takes no pictures or videos
    check: Callable[[Any], None] | None = None  # raises BadRequest for what this model cannot do
    options: frozenset[str] = frozenset()  # the names it takes in `extra_params`


@dataclass(frozen=True)
class VideoTask:
    """How a model makes videos."""

    flow: Callable[[VideoRequest, Stages], AsyncIterator[Any]]  # makes one, and yields it as a `Video`
    check: Callable[[VideoRequest], None]  # raises BadRequest for what this model cannot do
    limits: VideoLimits
    defaults: dict[str, Any]  # by request field
    options: frozenset[str] = frozenset()  # the names it takes in `extra_params`


@dataclass(frozen=True)
class SpeechTask:
    """How a model speaks. Its stages are named talker and code2wav, and the second answers with `Samples`."""

    talk: Callable[[Passage, Stages], AsyncIterator[Any]]  # the messages for code2wav, then `Truncated` if it was
    check: Callable[[SpeechParams, Sequence[Word]], None]  # raises BadRequest; it may be given no words
    voices: dict[str, str | None]  # each with the language that it speaks, or None for any; the first is the default
    stock_voices: dict[str, str] = field(default_factory=dict)  # for OpenAI's names; the others get the default
    defaults: dict[str, Any] = field(default_factory=dict)  # of each option that `extra_params` may set
    controls_speed: bool = False  # if not, the flow stretches the audio
    passage_characters: int = 0  # up to which sentences are joined, where nothing needs them apart
    reference_rate: int | None = None  # None if it cannot clone a voice
    variant: str | None = None  # what a request's `task_type` must be, if it gives one


@dataclass(frozen=True)
class AlignTask:
    """How a model finds the times of known words. Its stage is named aligner, and takes an `AlignRequest`."""

    rate: int
    check: Callable[[Sequence[Word], str | None], None]  # raises BadRequest for words or a language that it lacks


@dataclass(frozen=True)
class Model:
    """A checkpoint, described well enough to deploy it and to check requests without loading it."""

    checkpoint: Checkpoint
    stages: tuple[StageSpec, ...]
    images: ImageTask | None = None
    text: TextTask | None = None
    speech: SpeechTask | None = None
    align: AlignTask | None = None
    about: str | None = None
    video: VideoTask | None = None
    rollouts: RolloutTask | None = None
