"""One call of a pipeline's own `__call__`, whose encoders and VAE are in other stages."""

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
from typing import Any, NamedTuple

import diffusers
import torch
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import nn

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
from stages.models.generic.running.session import Session
from stages.models.generic.running.step_cache import RequestCache

CHECKS_INPUTS = re.compile(r"diffusers[/\\](\w*pipelines|schedulers|\w+_processor\.py)")


class Decoded(NamedTuple):
    """A pipeline's `images` or `frames`, where it has decoded them itself."""

    batch: list[Any]
    delivery: Delivery


class PipelineRun:
    """A subclass may change what the pipeline gets from its scheduler, its denoiser and the other stages."""

    def __init__(self, request: PipelineCall, pipelines: Pipelines, runtime: Runtime, session: Session) -> None:
        self.request, self.pipelines, self.runtime, self.session = request, pipelines, runtime, session
        self.pipeline = pipelines.copy(request.class_name, request.controlnets)
        device = request.rollout.generator_device if request.rollout else "cpu"
        self.generator = torch.Generator(device).manual_seed(request.seed)
        self.casts: dict[str, torch.dtype] = {}
        self._cache = RequestCache(session.skipped) if runtime.options.cache and not request.lossless else None
        self._notices: list[str] = []
        texts = {name: text for name, text in request.arguments.items() if "prompt" in name and isinstance(text, str)}
        has_notice = request.delivery.frames is None  # a video's reply could not say that its prompt was cut
        self._prompts = Prompts(texts, may_truncate=has_notice and "max_sequence_length" in request.arguments)

    @property
    def total_steps(self) -> int:
        """An edit runs only some of the request's steps."""
        timesteps = getattr(self.pipeline, "_num_timesteps", 0) // getattr(self.pipeline.scheduler, "order", 1)
        return int(timesteps or self.request.steps)

    def run(self) -> None:
        """Leaves an `Ending` or a `Decoded` in the session's outputs."""
        request, pipeline, caller = self.request, self.pipeline, CALLER.set(self)
        try:
            with prompts.watching(self._prompts) as self._notices, refusing_bad_input(lambda: not self.session.steps):
                parameters = self.pipelines.parameters(request.class_name, request.controlnets)
                usual = parameters["max_sequence_length"].default if "max_sequence_length" in parameters else None
                if limit := request.arguments.get("max_sequence_length", usual):
                    prompts.check_length(self.pipelines.tokenizers, limit)
                self._prepare()
                own = {"generator": self.generator} if "generator" in parameters else {}
                output = pipeline(**request.arguments, **media.image_arguments(request), **own)
            self.session.outputs.append(
                self._finish(output.values if self.pipelines.layout.is_modular else vars(output))
            )
        finally:
            CALLER.reset(caller)
            vars(pipeline).clear()  # it is in a reference cycle, which would keep its tensors until a collection

    def call(self, target: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a method of a model whose weights are in another stage."""
        name, _, method = target.partition(".")
        call = self._remote_call(self.pipelines.stages[name], target, args, kwargs, {})
        if name in facts.PIXEL_DECODER_NAMES and method == "decode" and _gives_sample(self.pipelines.components[name]):
            decoded = DeferredTensor.of(call, lambda: self._send(call, ())[0][0])
            return DecoderOutput(decoded) if kwargs.get("return_dict", True) else (decoded,)
        return self._send(call, generators_in(args, kwargs))[0]

    def ask(self, call: RemoteCall) -> Answer:
        return self.session.ask(call)

    def denoise(self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a denoiser or a ControlNet."""
        if self._cache is None:
            return forward(*args, **kwargs)
        with self._cache.forward_pass(model, (args, kwargs), self.session.steps, self.total_steps):
            return forward(*args, **kwargs)

    def step(self, scheduler: Any, args: Any, kwargs: Any) -> Any:
        return type(scheduler).step(scheduler, *args, **kwargs)

    def after_step(self, steps: int) -> None:
        if self._cache:
            self._cache.end_step()
        self.session.count_step(steps)

    def encode_prompt(self, local: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Sent whole, this takes one round trip, and returns the embeddings and not every layer's hidden states."""
        with contextlib.suppress(pickle.PicklingError, RunsHere):
            call = self._remote_call(TEXT_ENCODER, "encode_prompt", args, kwargs, _plain_attributes(self.pipeline))
            result, attributes = self._send(call, generators_in(args, kwargs))
            for path, value in attributes.items():
                owner, _, name = path.rpartition(".")
                vars(getattr(self.pipeline, owner) if owner else self.pipeline)[name] = value
            return result
        return local(*args, **kwargs)

    def _prepare(self) -> None:
        """Changes only this request's copy of the pipeline."""
        request, pipeline, own = self.request, self.pipeline, vars(self.pipeline)
        if request.scheduler or request.flow_shift:
            kind = getattr(diffusers, request.scheduler) if request.scheduler else type(pipeline.scheduler)
            shift = {str(signatures.shift_key(pipeline.scheduler)): request.flow_shift} if request.flow_shift else {}
            own["scheduler"] = kind.from_config(pipeline.scheduler.config, **shift)
        if request.guider_scale is not None and request.guider_scale != pipeline.guider.config.guidance_scale:
            own["guider"] = pipeline.guider.new(guidance_scale=request.guider_scale, enabled=True)
        for name, value in own.items():
            if is_scheduler(value):
                intercept_steps(value)
            elif isinstance(value, diffusers.image_processor.VaeImageProcessor):
                processor = own[name] = copy.copy(value)
                for method in filter(functools.partial(hasattr, value), ("postprocess", "postprocess_video")):
                    setattr(processor, method, deferring(f"{name}.{method}", getattr(value, method)))
        if hasattr(pipeline, "encode_prompt") and TEXT_ENCODER in self.pipelines.stages.values():
            own["encode_prompt"] = functools.partial(self.encode_prompt, pipeline.encode_prompt)

    def _remote_call(self, stage: str, target: str, args: Any, kwargs: Any, attributes: dict[str, Any]) -> RemoteCall:
        request, payload = self.request, pack((args, kwargs, attributes, torch.get_rng_state()), self.runtime)
        casts = {name: dtype_name(dtype, self.runtime) for name, dtype in self.casts.items()}
        return RemoteCall(
            stage, request.class_name, target, payload, self._prompts, casts, request.controlnets, request.weights
        )

    def _send(self, call: RemoteCall, generators: Any) -> tuple[Any, dict[str, Any]]:
        """Waits for the result, and moves the generators on as far as the other stage has used them."""
        answer = self.ask(call)
        if answer.payload is None:
            raise RunsHere
        result, attributes, used, random_state = unpack(answer.payload, self.runtime)
        for generator, remote in zip(generators, used, strict=False):
            generator.set_state(remote.get_state())
        torch.set_rng_state(random_state.cpu())
        self._notices += answer.notices
        return result, attributes

    def _finish(self, output: Mapping[str, Any]) -> Ending | Decoded:
        delivery = self.request.delivery
        names = ("images", "image") if delivery.frames is None else ("frames", "videos", "video")
        batch = next(output[name] for name in names if output.get(name) is not None)
        verdict = next((output[name] for name in facts.SAFETY_VERDICTS if output.get(name) is not None), None)
        notices = {notice.partition(" of ")[0]: notice for notice in self._notices}  # one for each field
        flagged = None if verdict is None else any(verdict)
        changes: dict[str, Any] = {"notices": tuple(notices.values()), "flagged": flagged}
        if delivery.frames and (sound := output.get("audio")) is not None:
            samples = torch.atleast_2d(torch.as_tensor(sound[0]).float().cpu())
            changes |= {"sound": samples.numpy(), "sample_rate": _sample_rate(self.pipeline, output)}
        delivery = dataclasses.replace(delivery, **changes)
        if isinstance(batch, DeferredImages) and "data" not in vars(batch) and batch.decoded.is_pending:
            assert batch.decoded.call.stage == VAE
            payload = pack((batch.decoded.operations, *batch.options), self.runtime)
            return Ending(batch.decoded.call, batch.target, payload, delivery)
        return Decoded(list(batch), delivery)


class RunsHere(Exception):
    """The other stage cannot run a method of the pipeline whole."""


def intercept_steps(scheduler: Any) -> None:
    """Sends its steps through the current run. The class stays, since pipelines compare it; a deep copy keeps this."""

    @functools.wraps(type(scheduler).step)  # pipelines pass the generator only if the signature has it
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        run: Any = CALLER.get()
        result = run.step(self, args, kwargs)
        self.steps_taken += 1
        run.after_step(self.steps_taken // getattr(self, "order", 1))
        return result

    scheduler.step, scheduler.steps_taken = types.MethodType(step, scheduler), 0


def intercept_forward(model: nn.Module) -> None:
    """Sends its forward passes through the current run."""
    stock = model.forward

    @functools.wraps(stock)  # pipelines pass only the arguments that the signature has
    def forward(*args: Any, **kwargs: Any) -> Any:
        run: Any = CALLER.get()
        return run.denoise(model, stock, args, kwargs)

    model.forward = forward


def step_inputs(scheduler: Any, args: Any, kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The latents and the model's output, of a call to `step`."""
    given = inspect.signature(type(scheduler).step).bind(scheduler, *args, **kwargs).arguments
    return given["sample"], given["model_output"]


def with_latents(result: Any, latents: torch.Tensor) -> Any:
    """What a scheduler's step returned, with these latents in place of each of its values."""
    return (latents,) * len(result) if isinstance(result, tuple) else type(result)(**dict.fromkeys(result, latents))


def _plain_attributes(pipeline: Any) -> dict[str, Any]:
    """Among them are those that `__call__` sets for its other methods to read, such as the CFG scale."""
    return {name: value for name, value in vars(pipeline).items() if signatures.is_plain(value)}


def generators_in(args: Any, kwargs: Mapping[str, Any]) -> list[torch.Generator]:
    return [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]


@contextlib.contextmanager
def refusing_bad_input(applies: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """An error that a pipeline or its scheduler raises on purpose is its check of the request's arguments."""
    try:
        yield
    except BadRequest:
        raise
    except (ValueError, RuntimeError) as error:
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
