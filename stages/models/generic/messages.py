"""The messages between the stages of a pipeline. Imports no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.messages import Encoding, Pixels, Weights
from stages.requests.rollouts import Sde
from stages.sizes import Frame


@dataclass(frozen=True, eq=False)
class Payload:
    """Python values with their tensors set apart as arrays, so that the ingress can pass them on without torch."""

    structure: bytes
    arrays: Sequence[NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Delivery:
    """The file that a request wants, and all that goes into it beside the pixels."""

    frame: Frame
    encoding: Encoding = field(default_factory=Encoding)
    frames: int | None = None  # None for an image
    fps: float = 0.0
    sound: NDArray[np.float32] | None = None  # (channels, samples)
    sample_rate: int = 0
    notices: tuple[str, ...] = ()
    flagged: bool | None = None  # the safety checker's verdict, if there is one
    preview: int | None = None  # which preview this is; None for the final image


@dataclass(frozen=True)
class RolloutOptions:
    sde: Sde | None
    generator_device: str


@dataclass(frozen=True, eq=False)
class PipelineCall:
    """Asks `dit` for one call of a pipeline."""

    class_name: str
    arguments: Mapping[str, Any]  # plain values, by the pipeline's own names
    steps: int
    seed: int
    delivery: Delivery
    images: Sequence[Pixels] = ()
    image_name: str = "image"  # the parameter that takes them
    as_list: bool = False  # the pipeline takes several images, and so wants even one in a list
    mask: Pixels | None = None  # white where the image is to change
    fit_images: bool = False  # the images are to be laid on the canvas exactly where the result is cut from it
    scheduler: str | None = None
    flow_shift: float | None = None
    guider_scale: float | None = None
    controlnets: tuple[str, ...] = ()
    control_images: Sequence[Pixels] = ()  # one for each of those
    control_name: str | None = None  # the parameter that takes them
    weights: Weights = field(default_factory=Weights)
    lossless: bool = False  # no step cache
    previews: int = 0
    rollout: RolloutOptions | None = None


@dataclass(frozen=True, eq=False)
class RowTensors:
    """What a rollout's row gives beside its image and its trajectory, by the names in the reply."""

    tensors: Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Prompts:
    texts: Mapping[str, str]  # by field
    may_truncate: bool  # to a `max_sequence_length` that the request has set


@dataclass(frozen=True, eq=False)
class RemoteCall:
    """A call that a running pipeline makes to another stage. It is an output of `dit`, which waits for the `Answer`."""

    stage: str
    class_name: str
    target: str  # a method of the pipeline, as in `encode_prompt`, or of a component, as in `vae.decode`
    payload: Payload  # the arguments, the pipeline's per-call attributes, and the state of torch's global generator
    prompts: Prompts
    casts: Mapping[str, str]  # the dtype to which the pipeline has cast a component, by its name
    controlnets: tuple[str, ...]  # which the class needs in order to be built
    weights: Weights


@dataclass(frozen=True, eq=False)
class Answer:
    payload: Payload | None  # None if the method needs another stage's component, so that the caller must run it
    notices: Sequence[str] = ()


@dataclass(frozen=True, eq=False)
class Ending:
    """An output of `dit` if all that remains is to decode, postprocess and encode the file. It goes to `vae`."""

    decode: RemoteCall
    postprocess: str  # such as `image_processor.postprocess`
    payload: Payload  # the pointwise operations that come before it, and its arguments after the first
    delivery: Delivery
