"""Warms a stage up by calling the whole pipeline in it, so that its models see the arguments of a real request.

For that time, the other stages' models run here too, with weights of zeros.
"""

import contextlib
import functools
import logging
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image
from torch import nn
from torch.utils._pytree import tree_map_only

from stages.errors import BadSetup
from stages.execution.runtime import Runtime
from stages.models.generic import facts
from stages.models.generic.info import DIT, TEXT_ENCODER, VAE, Mode, image_argument, image_name, with_schedules
from stages.models.generic.loading import defaults, modes
from stages.models.generic.loading.errors import quiet
from stages.models.generic.loading.pipelines import Pipelines, skip_prompt_rewriter
from stages.models.generic.loading.weightless import CALLER, config_flags

PROMPT = "a lighthouse at dusk"
LONG_PROMPT = ", ".join([PROMPT] * 10)
# A prompt and a CFG scale. With CFG a pipeline may run a batch of two, and mask the padding of the shorter prompt.
CALLS = ((PROMPT, 0.0), (PROMPT, 4.0), (LONG_PROMPT, 4.0))
STEPS = 2
LATENT_FRAMES = 3  # enough for the frames to be a dynamic axis, and for a causal VAE to use its cache
log = logging.getLogger(__name__)


class Finished(BaseException):
    """Ends a call that has nothing more for this stage. No pipeline's `except` clause catches it."""


class Rehearsal:
    def __init__(self, pipelines: Pipelines, runtime: Runtime, stage: str) -> None:
        self.pipelines, self.runtime, self.stage = pipelines, runtime, stage
        self.casts: dict[str, torch.dtype] = {}  # as a `Caller` has; no model is cast here
        self.size = defaults.usual_size(pipelines)  # the compiler tunes its kernels for it

    def run(self) -> None:
        """Calls the pipeline in each mode that it serves."""
        caller = CALLER.set(self)
        try:
            with torch.no_grad(), torch.random.fork_rng([]), self._zero_weights(), contextlib.ExitStack() as stack:
                for name in self.pipelines.stages:
                    stack.enter_context(self._overrides(name))
                for mode, class_name in modes.served_classes(self.pipelines).items():
                    for prompt, guidance in CALLS[:1] if self.stage == VAE else CALLS:
                        self._call_pipeline(class_name, mode, prompt, guidance)
        finally:
            CALLER.reset(caller)

    def call(self, target: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a method of a model whose weights are in another stage."""
        name, _, path = target.partition(".")
        home = self.pipelines.stages[name]
        if (self.stage, home) == (TEXT_ENCODER, DIT) or (home == VAE and path == "decode"):
            raise Finished
        method = operator.attrgetter(path.replace("__call__", "forward"))(self.pipelines.components[name])
        with config_flags(self.pipelines.main, kwargs):
            return method.__wrapped__(*args, **kwargs)

    def denoise(self, model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    def _call_pipeline(self, class_name: str, mode: Mode, prompt: str, guidance: float) -> None:
        """Calls it with a few frames, or with its default if it takes no fewer. A failure is only logged."""
        try:
            parameters = self.pipelines.parameters(class_name)
        except BadSetup:  # a sibling that the ingress does not offer either
            return
        inputs: dict[str, Any] = {"prompt": prompt, "num_inference_steps": STEPS, "guidance_scale": guidance}
        inputs |= {**self.size._asdict(), "generator": torch.Generator().manual_seed(0), "output_type": "pil"}
        # Some pipelines would choose a size of their own.
        inputs |= {"max_area": math.prod(self.size), "_auto_resize": False, "use_resolution_binning": False}
        if mode != "text":
            inputs |= image_argument(image_name(parameters), [Image.new("RGB", self.size, "grey")]) | {"strength": 1.0}
        if mode == "mask":
            inputs["mask_image"] = Image.new("RGB", self.size, "white")
        few = dict.fromkeys(facts.FRAME_COUNT_NAMES, defaults.frame_grid(self.pipelines.main) * (LATENT_FRAMES - 1) + 1)
        for frames in (few, {}) if few.keys() & parameters.keys() else ({},):
            pipeline = self.pipelines.copy(class_name)
            skip_prompt_rewriter(pipeline)  # it would refuse the zeros that `generate` gives here
            arguments = {name: value for name, value in (inputs | frames).items() if name in parameters}
            try:
                with contextlib.suppress(Finished), quiet():
                    pipeline(**with_schedules(arguments, {name: each.default for name, each in parameters.items()}))
                return
            except Exception as error:  # a request's own arguments may still work
                failure = f"{type(error).__name__}: {error}"
        log.warning("%s failed its warm-up in %s, and may be slower: %.200s", class_name, self.stage, failure)

    @contextlib.contextmanager
    def _zero_weights(self) -> Iterator[None]:
        """The tensors on the meta device become views of one buffer, which has the size of the largest."""
        models = [self.pipelines.components[name] for name in self.pipelines.stages]
        tables: list[Any] = [
            table for model in models for each in model.modules() for table in (each._parameters, each._buffers)
        ]
        absent = [(table, name, each) for table in tables for name, each in table.items() if _is_meta(each)]
        size = max((each.nbytes for _, _, each in absent), default=0)
        zeros = torch.zeros(size, dtype=torch.uint8, device=self.runtime.device)
        try:
            for table, name, each in absent:
                table[name] = zeros[: each.nbytes].view(each.dtype).view(each.shape)
            yield
        finally:
            for table, name, each in absent:
                table[name] = each

    @contextlib.contextmanager
    def _overrides(self, name: str) -> Iterator[None]:
        """No cast may reach the real weights, and `generate`, which could go on for minutes, only appends zeros."""
        model = self.pipelines.components[name]
        if (encode := getattr(model, "encode", None)) and self.pipelines.stages[name] != self.stage:
            encode = encode.__wrapped__

        def encode_uncast(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = tree_map_only(torch.Tensor, self._in_own_precision, (args, kwargs))
            return encode(*args, **kwargs)  # type: ignore[misc]

        def generate(input_ids: torch.Tensor, max_new_tokens: int = 1, **kwargs: Any) -> torch.Tensor:
            return nn.functional.pad(input_ids, (0, max_new_tokens))

        methods: dict[str, Any] = dict.fromkeys(("to", "float", "half"), lambda *args, **kwargs: model)
        methods |= {"encode": functools.wraps(encode)(encode_uncast)} if encode else {}
        methods |= {"generate": generate} if hasattr(model, "generate") else {}
        before = {key: vars(model)[key] for key in methods if key in vars(model)}
        vars(model).update(methods)
        try:
            yield
        finally:
            for key in methods:
                del vars(model)[key]
            vars(model).update(before)

    def _in_own_precision(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.runtime.dtype) if tensor.is_floating_point() else tensor


def _is_meta(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.is_meta
