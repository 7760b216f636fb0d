"""One request's call of a pipeline in the `dit` stage. It pauses after each scheduler step and for a remote call."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import operator
import pickle
import re
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import diffusers
import torch
from diffusers.models.autoencoders.vae import DecoderOutput

from stages.errors import BadRequest
from stages.execution.runtime import Runtime
from stages.models.generic import facts
from stages.models.generic.info import TEXT_ENCODER, VAE
from stages.models.generic.loading import prompts, signatures
from stages.models.generic.loading.pipelines import Pipelines, is_scheduler
from stages.models.generic.loading.weightless import CALLER
from stages.models.generic.messages import Answer, Delivery, Ending, PipelineCall, Prompts, RemoteCall
from stages.models.generic.running import media
from stages.models.generic.running.deferred import DeferredImages, DeferredTensor, deferring
from stages.models.generic.running.payload import dtype_name, pack, unpack
from stages.models.generic.running.turns import Coroutine, RandomState

CHECKS_INPUTS = re.compile(r"diffusers[/\\](\w*pipelines|schedulers|\w+_processor\.py)")


class Session:
    """The stage calls `advance`. All else runs on the call's own thread, while the stage waits."""

    def __init__(self, request: PipelineCall, pipelines: Pipelines, runtime: Runtime) -> None:
        self.request, self.pipelines, self.runtime = request, pipelines, runtime
        self.casts: dict[str, torch.dtype] = {}
        self.steps = 0  # the most that any of its schedulers has taken
        self.waiting_for: RemoteCall | None = None
        self.coroutine = Coroutine(self._run)
        self._answer: Answer | None = None
        self._random = RandomState.seeded(request.seed)
        self._notices: list[str] = []
        texts = {name: text for name, text in request.arguments.items() if "prompt" in name and isinstance(text, str)}
        has_notice = request.delivery.frames is None  # a video's reply could not say that its prompt was cut
        self._prompts = Prompts(texts, may_truncate=has_notice and "max_sequence_length" in request.arguments)

    def advance(self, answer: Answer | None) -> None:
        self._answer, self.waiting_for = answer, None
        with self._random.active(self.runtime.device):
            self.coroutine.resume()

    def call(self, target: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a method of a model whose weights are in another stage."""
        name, _, method = target.partition(".")
        call = self._remote_call(self.pipelines.stages[name], target, args, kwargs, {})
        if name in facts.PIXEL_DECODER_NAMES and method == "decode" and _gives_sample(self.pipelines.components[name]):
            decoded = DeferredTensor.of(call, lambda: self._send(call, ())[0][0])
            return DecoderOutput(decoded) if kwargs.get("return_dict", True) else (decoded,)
        return self._send(call, generators_in(args, kwargs))[0]

    def count_step(self, steps: int) -> None:
        self.steps = max(self.steps, steps)
        self.coroutine.pause()

    def _run(self) -> Ending | tuple[Any, Delivery]:
        CALLER.set(self)
        request, pipeline = self.request, self.pipelines.copy(self.request.class_name)
        try:
            with prompts.watching(self._prompts) as self._notices, refusing_bad_input(lambda: not self.steps):
                parameters = self.pipelines.parameters(request.class_name)
                usual = parameters["max_sequence_length"].default if "max_sequence_length" in parameters else None
                if limit := request.arguments.get("max_sequence_length", usual):
                    prompts.check_length(self.pipelines.tokenizers, limit)
                self._prepare(pipeline)
                own = (
                    {"generator": torch.Generator("cpu").manual_seed(request.seed)} if "generator" in parameters else {}
                )
                output = pipeline(**request.arguments, **media.image_arguments(request), **own)
            return self._finish(pipeline, output.values if self.pipelines.layout.is_modular else vars(output))
        finally:
            vars(pipeline).clear()  # it is in a reference cycle, which would keep its tensors until a collection

    def _prepare(self, pipeline: Any) -> None:
        """Changes only this request's copy of the pipeline."""
        request, own = self.request, vars(pipeline)
        if request.scheduler or request.flow_shift:
            kind = getattr(diffusers, request.scheduler) if request.scheduler else type(pipeline.scheduler)
            shift = {str(signatures.shift_key(pipeline.scheduler)): request.flow_shift} if request.flow_shift else {}
            own["scheduler"] = kind.from_config(pipeline.scheduler.config, **shift)
        if request.guider_scale is not None and request.guider_scale != pipeline.guider.config.guidance_scale:
            own["guider"] = pipeline.guider.new(guidance_scale=request.guider_scale, enabled=True)
        for name, value in own.items():
            if is_scheduler(value):
                make_pausing(value)
            elif isinstance(value, diffusers.image_processor.VaeImageProcessor):
                processor = own[name] = copy.copy(value)
                for method in filter(functools.partial(hasattr, value), ("postprocess", "postprocess_video")):
                    setattr(processor, method, deferring(f"{name}.{method}", getattr(value, method)))
        if hasattr(pipeline, "encode_prompt") and TEXT_ENCODER in self.pipelines.stages.values():
            own["encode_prompt"] = functools.partial(self._encode_prompt, pipeline, pipeline.encode_prompt)

    def _encode_prompt(self, pipeline: Any, local: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Sent whole, this takes one round trip, and returns the embeddings and not every layer's hidden states."""
        with contextlib.suppress(pickle.PicklingError, RunsHere):
            call = self._remote_call(TEXT_ENCODER, "encode_prompt", args, kwargs, _plain_attributes(pipeline))
            result, attributes = self._send(call, generators_in(args, kwargs))
            for path, value in attributes.items():
                owner, _, name = path.rpartition(".")
                vars(getattr(pipeline, owner) if owner else pipeline)[name] = value
            return result
        return local(*args, **kwargs)

    def _remote_call(self, stage: str, target: str, args: Any, kwargs: Any, attributes: dict[str, Any]) -> RemoteCall:
        payload = pack((args, kwargs, attributes, torch.get_rng_state()), self.runtime)
        casts = {name: dtype_name(dtype, self.runtime) for name, dtype in self.casts.items()}
        return RemoteCall(stage, self.request.class_name, target, payload, self._prompts, casts)

    def _send(self, call: RemoteCall, generators: Any) -> tuple[Any, dict[str, Any]]:
        """Waits for the result, and moves the generators on as far as the other stage has used them."""
        self.waiting_for = call
        self.coroutine.pause()
        answer, self._answer = self._answer, None
        assert answer is not None
        if answer.payload is None:
            raise RunsHere
        result, attributes, used, random_state = unpack(answer.payload, self.runtime)
        for generator, remote in zip(generators, used, strict=False):
            generator.set_state(remote.get_state())
        torch.set_rng_state(random_state.cpu())
        self._notices += answer.notices
        return result, attributes

    def _finish(self, pipeline: Any, output: Mapping[str, Any]) -> Ending | tuple[Any, Delivery]:
        delivery = self.request.delivery
        names = ("images", "image") if delivery.frames is None else ("frames", "videos", "video")
        batch = next(output[name] for name in names if output.get(name) is not None)
        verdict = next((output[name] for name in facts.SAFETY_VERDICTS if output.get(name) is not None), None)
        notices = {notice.partition(" of ")[0]: notice for notice in self._notices}  # one for each field
        flagged = None if verdict is None else any(verdict)
        changes: dict[str, Any] = {"notices": tuple(notices.values()), "flagged": flagged}
        if delivery.frames and (sound := output.get("audio")) is not None:
            samples = torch.as_tensor(sound[0]).float().cpu()
            changes |= {"sound": torch.atleast_2d(samples).numpy(), "sample_rate": _sample_rate(pipeline, output)}
        delivery = dataclasses.replace(delivery, **changes)
        if isinstance(batch, DeferredImages) and "data" not in vars(batch) and batch.decoded.is_pending:
            assert batch.decoded.call.stage == VAE
            payload = pack((batch.decoded.operations, *batch.options), self.runtime)
            return Ending(batch.decoded.call, batch.target, payload, delivery)
        return list(batch), delivery


class RunsHere(Exception):
    """The other stage cannot run a method of the pipeline whole."""


def make_pausing(scheduler: Any) -> None:
    """The class stays, since pipelines compare it. A pipeline's deep copy of the scheduler pauses too."""
    kind = type(scheduler)

    @functools.wraps(kind.step)  # pipelines pass the generator only if the signature has it
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = kind.step(self, *args, **kwargs)
        self.steps_taken += 1
        if isinstance(session := CALLER.get(None), Session):
            session.count_step(self.steps_taken // getattr(self, "order", 1))
        return result

    scheduler.step, scheduler.steps_taken = types.MethodType(step, scheduler), 0


def _plain_attributes(pipeline: Any) -> dict[str, Any]:
    """Among them are those that `__call__` sets for its other methods to read, such as the CFG scale."""
    return {name: value for name, value in vars(pipeline).items() if signatures.is_plain(value)}


def generators_in(args: Any, kwargs: Mapping[str, Any]) -> list[torch.Generator]:
    return [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]


@contextlib.contextmanager
def refusing_bad_input(applies: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """A `ValueError` that a pipeline or its scheduler raises on purpose is its check of the request's arguments."""
    try:
        yield
    except BadRequest:
        raise
    except ValueError as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        if applies() and CHECKS_INPUTS.search(place.filename) and (place.line or "").startswith("raise"):
            raise BadRequest(None, f"the pipeline refused the request: {error}") from None
        raise


def _gives_sample(vae: Any) -> bool:
    signature = inspect.signature(vae.decode)
    return "return_dict" in signature.parameters and "DecoderOutput" in str(signature.return_annotation)


def _sample_rate(pipeline: Any, output: Mapping[str, Any]) -> int:
    if rate := output.get("sampling_rate"):
        return int(rate)
    for path in facts.SAMPLE_RATES:
        with contextlib.suppress(AttributeError):
            return int(operator.attrgetter(path)(pipeline))
    raise LookupError(f"{type(pipeline).__name__} does not state the sample rate of its sound")
