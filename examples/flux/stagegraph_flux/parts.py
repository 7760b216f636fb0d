"""FLUX.1's stages, each imported only by the process that runs it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from torch.nn.functional import pixel_shuffle, pixel_unshuffle
from transformers import AutoTokenizer, CLIPTextModel, T5EncoderModel

from stages.arrays import to_array, to_tensor
from stages.contract import Job, StageOptions
from stages.errors import BadRequest
from stages.flow.decoder import PictureDecoder
from stages.flow.denoiser import Denoiser, FlowJob
from stages.runtime import TorchStage


@dataclass(kw_only=True, eq=False)
class EncodeJob(Job):
    prompt: str


class Encoder(TorchStage[EncodeJob]):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        folders = map(options.checkpoint.path, ("tokenizer", "tokenizer_2"))
        tokenizers = [AutoTokenizer.from_pretrained(folder, split_special_tokens=True) for folder in folders]
        clip, t5 = self.runtime.load(CLIPTextModel, "text_encoder"), self.runtime.load(T5EncoderModel, "text_encoder_2")
        self.pipeline = FluxPipeline(None, None, clip, tokenizers[0], t5, tokenizers[1], None)

    def open(self, message: str) -> EncodeJob:
        if (count := len(self.pipeline.tokenizer_2(message).input_ids)) > 512:  # diffusers would truncate it silently
            raise BadRequest("prompt", f"may have at most 512 tokens, got {count}")
        return EncodeJob(prompt=message)

    def step(self, jobs: Sequence[EncodeJob]) -> None:
        for job in jobs:
            job.outputs.append([to_array(each) for each in self.pipeline.encode_prompt(job.prompt)])
            job.done = 1


@dataclass(kw_only=True, eq=False)
class DenoiseJob(FlowJob):
    message: Any
    inputs: dict[str, Any] = field(default_factory=dict)


class Dit(Denoiser[DenoiseJob]):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.model = self.runtime.load(FluxTransformer2DModel, "transformer")
        self.scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(options.checkpoint.path("scheduler"))

    def open(self, message: Any) -> DenoiseJob:
        request = message[0]
        return DenoiseJob(message=message, total=request.steps, previews=request.previews, branches=1, lossless=True)

    def start(self, job: DenoiseJob) -> None:
        (request, texts), device, dtype = job.message, self.runtime.device, self.runtime.dtype
        columns, rows = (side // 16 for side in request.frame.canvas)
        job.latents = self.noise(request.seed, (1, self.model.config.in_channels // 4, 2 * rows, 2 * columns))
        limits = ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")
        shift = calculate_shift(rows * columns, *(self.scheduler.config[name] for name in limits))
        self.scheduler.set_timesteps(sigmas=np.linspace(1, 1 / job.total, job.total), mu=shift)
        job.sigmas = self.scheduler.sigmas
        for name, values in zip(("encoder_hidden_states", "pooled_projections", "txt_ids"), texts, strict=True):
            job.inputs[name] = to_tensor(values, device, dtype)
        job.inputs["img_ids"] = FluxPipeline._prepare_latent_image_ids(1, rows, columns, device, dtype)
        if self.model.config.guidance_embeds:
            job.inputs["guidance"] = self.runtime.tensor([request.guidance], torch.float32)

    def velocity(self, job: DenoiseJob) -> torch.Tensor:
        patches = pixel_unshuffle(job.latents, 2).to(self.runtime.dtype)
        timestep = (job.sigmas[job.done, None] * 1000).to(patches) / 1000  # rounded as diffusers rounds it
        rows = self.model(patches.flatten(2).mT, timestep=timestep, **job.inputs).sample
        return pixel_shuffle(rows.mT.reshape(patches.shape), 2).float()


class Vae(PictureDecoder):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.model = self.runtime.load(AutoencoderKL, "vae")

    def decode(self, latents: torch.Tensor) -> torch.Tensor:
        return self.model.decode(latents / self.model.config.scaling_factor + self.model.config.shift_factor).sample
