"""The `text_encoder` and `vae` stages, which run the calls that a pipeline in `dit` makes to their models."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from stages.contract import Job, StageOptions
from stages.flow.vae_fusion import fuse_decoder
from stages.models.generic import facts
from stages.models.generic.compiling.blocks import CompiledBlocks
from stages.models.generic.compiling.encoders import graph_layers
from stages.models.generic.compiling.rehearsal import Rehearsal
from stages.models.generic.info import TEXT_ENCODER, VAE
from stages.models.generic.loading import prompts, source
from stages.models.generic.loading.blocks import residual_blocks
from stages.models.generic.loading.pipelines import Pipelines
from stages.models.generic.loading.weightless import NoWeights, config_flags
from stages.models.generic.messages import Answer, Ending, RemoteCall
from stages.models.generic.running.deferred import apply_operations
from stages.models.generic.running.media import encode_file, rounding_on_device
from stages.models.generic.running.payload import named_dtype, pack, unpack
from stages.models.generic.running.pipeline_run import generators_in, refusing_bad_input
from stages.models.generic.running.turns import RandomState
from stages.models.generic.running.updater import PipelineUpdater
from stages.runtime import TorchStage

LARGE_OUTPUT = 3 * 1280 * 1280  # values; after decoding more, the workspace is freed for other stages on the GPU


@dataclass(kw_only=True, eq=False)
class CallJob(Job):
    message: RemoteCall | Ending


class ComponentStage(TorchStage[CallJob]):
    name: ClassVar[str]

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.pipelines = Pipelines(self.runtime, self.name)
        self.updater: PipelineUpdater = PipelineUpdater(self.pipelines, self.runtime, self.name)
        self.encoders = ThreadPoolExecutor(2)  # encodes a file while the next is decoded

    def rehearse(self) -> None:
        if self.runtime.optimized:
            Rehearsal(self.pipelines, self.runtime, self.name).run()

    def open(self, message: RemoteCall | Ending) -> CallJob:
        return CallJob(message=message)

    @torch.no_grad()
    def step(self, jobs: Sequence[CallJob]) -> None:
        for job in jobs:
            job.outputs.append(self._end(job.message) if isinstance(job.message, Ending) else self._answer(job.message))
            job.done = 1

    def _answer(self, call: RemoteCall) -> Answer:
        try:
            with prompts.watching(call.prompts) as notices, refusing_bad_input():
                return Answer(pack(self._run(call), self.runtime), notices)
        except NoWeights:
            return Answer(None)

    def _end(self, ending: Ending) -> Future[Any]:
        operations, args, kwargs = unpack(ending.payload, self.runtime)
        decoded = apply_operations(self._run(ending.decode)[0][0], operations)
        pipeline = self.pipelines.template(ending.decode.class_name, ending.decode.controlnets)
        processor, _, method = ending.postprocess.partition(".")
        postprocess = getattr(rounding_on_device(getattr(pipeline, processor)), method)
        file = self.encoders.submit(encode_file, postprocess(decoded, *args, **kwargs), ending.delivery)
        if decoded.numel() > LARGE_OUTPUT:
            del decoded
            self.recover()
        return file

    def _run(self, call: RemoteCall) -> tuple[Any, dict[str, Any], list[torch.Generator], torch.Tensor]:
        """Returns the result, and the attributes and random states that the caller must take over."""
        args, kwargs, attributes, random_state = unpack(call.payload, self.runtime)
        pipeline, random = self.pipelines.copy(call.class_name, call.controlnets), RandomState(random_state)
        self.use_weights(call.weights)
        vars(pipeline).update(attributes)
        before = dict(vars(pipeline))
        # Colocated stages take turns at torch's global generator, so a call that does not need it leaves it alone.
        generator = (
            random.active(self.runtime.device) if _may_sample(pipeline, call.target) else contextlib.nullcontext()
        )
        with self._cast(call), config_flags(pipeline, kwargs), generator:
            result = operator.attrgetter(call.target)(pipeline)(*args, **kwargs)
        if call.target.endswith(".decode") and not _first_tensor(result).isfinite().all():
            raise FloatingPointError("the model gave values that are not finite")
        changed = {name: value for name, value in vars(pipeline).items() if before.get(name) is not value}
        if "." not in call.target:  # a method of the pipeline may also set up a tokenizer for its caller to read
            for name, component in self.pipelines.components.items():
                if isinstance(component, PreTrainedTokenizerBase):
                    changed[f"{name}.padding_side"] = component.padding_side
        return result, changed, generators_in(args, kwargs), random.cpu

    @contextlib.contextmanager
    def _cast(self, call: RemoteCall) -> Iterator[None]:
        """Casts models as the calling pipeline has, and then gives them back the very tensors that they had."""
        saved = []
        try:
            for name, dtype_name in call.casts.items():
                model, dtype = self.pipelines.components[name], named_dtype(dtype_name, self.runtime)
                if self.pipelines.stages[name] == self.name and dtype != self.runtime.dtype:
                    for tensor in itertools.chain(model.parameters(), model.buffers()):
                        saved.append((tensor, tensor.data))
                        tensor.data = tensor.data.to(dtype) if tensor.is_floating_point() else tensor.data
            yield
        finally:
            for tensor, data in saved:
                tensor.data = data


class EncoderStage(ComponentStage):
    name = TEXT_ENCODER

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        if self.runtime.gpu and self.runtime.optimized:
            own = (self.pipelines.components[name] for name, home in self.pipelines.stages.items() if home == self.name)
            encoders = [each for each in own if isinstance(each, PreTrainedModel)]
            graph_layers(encoders, self.runtime, self.updater.lora_version)


class VaeStage(ComponentStage):
    name = VAE

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        vae = self.pipelines.components.get("vae")
        if self.runtime.optimized and (decoder := getattr(vae, "decoder", None)) is not None:
            if type(vae).__name__ in facts.FUSED_VAES:
                fuse_decoder(decoder, self.runtime)
            else:
                CompiledBlocks(residual_blocks(decoder), self.runtime)


def _may_sample(pipeline: Any, target: str) -> bool:
    name, _, method = target.partition(".")
    if not method:
        return source.may_sample(pipeline.__class__, name)
    model = getattr(pipeline, name)
    if isinstance(model, PreTrainedModel):
        return not method.endswith("__call__")
    return method != "decode" or type(model).__name__ not in facts.FUSED_VAES


def _first_tensor(result: Any) -> torch.Tensor:
    return result if isinstance(result, torch.Tensor) else _first_tensor(result[0])
