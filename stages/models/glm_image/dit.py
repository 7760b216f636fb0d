"""The DiT stage: denoises latents, conditioned on prior tokens, quoted text and any input images."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, GlmImageTransformer2DModel
from torch import Tensor
from transformers import ByT5Tokenizer, T5EncoderModel

from stages.ar.prompt_tokens import PromptTokenizer
from stages.contract import StageOptions
from stages.flow.attention import choose_backend
from stages.flow.denoiser import Denoiser, FlowJob
from stages.flow.mesh import KeysValues, Mesh
from stages.messages import ImageRequest, Pixels, Sampling
from stages.models.glm_image.flow import DenoiseRequest, branches, denoising_cost
from stages.models.glm_image.grids import Ids
from stages.models.glm_image.transformer import Condition, DitLane, Transformer
from stages.models.glm_image.vae import Autoencoder
from stages.sizes import Frame, Size


@dataclass(kw_only=True, eq=False)
class DenoiseJob(FlowJob):
    message: DenoiseRequest
    lanes: Sequence[DitLane] = ()  # branch 0 is the conditional one
    times: Tensor = field(init=False)


class DenoiseStage(Denoiser[DenoiseJob]):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.tokenizer = ByT5Tokenizer.from_pretrained(options.checkpoint.path("tokenizer"))
        self.prompts = PromptTokenizer(self.tokenizer)
        self.scheduler_config = options.checkpoint.read("scheduler/scheduler_config.json")
        self.glyph_encoder = self.runtime.load(T5EncoderModel, "text_encoder")
        self.vae = Autoencoder(self.runtime, keep="encoder")
        self.dit = Transformer(self.runtime.load(GlmImageTransformer2DModel, "transformer"), self.runtime)
        self.mesh.attention_backend = choose_backend(options, self.dit.model.config.attention_head_dim)
        self.no_glyphs = self.encode_glyphs([""])
        self.unconditional = self.dit.condition(self.no_glyphs, None)

    def open(self, message: DenoiseRequest) -> DenoiseJob:
        request = message.request
        return DenoiseJob(
            message=message,
            total=request.steps,
            step_cost=denoising_cost(request) / request.steps,
            previews=request.previews,
            branches=branches(request),
            lossless=request.lossless,
        )

    def start(self, job: DenoiseJob) -> None:
        message, request = job.message, job.message.request
        width, height = request.frame.canvas
        scale = self.vae.scale
        job.latents = self.noise(request.seed, (1, self.dit.model.config.in_channels, height // scale, width // scale))
        timesteps, job.sigmas = self.schedule(request.steps, len(message.prior))
        job.times = self.dit.time_embeddings(
            timesteps - 1, (height, width), request.options.get("crops_coords_top_left", (0, 0))
        )
        job.lanes = [
            self.dit.lane(branch, self.unconditional if branch else self.condition(message), job.latents, self.mesh)
            for branch in self.mesh.branches(job.branches)
        ]

    def condition(self, message: DenoiseRequest) -> Condition:
        glyphs = self.encode_glyphs(message.glyphs) if message.glyphs else self.no_glyphs
        context = self.encode_sources(message.request.sources, message.source_priors)
        return self.dit.condition(glyphs, self.runtime.tensor(message.prior), context)

    def velocity(self, job: DenoiseJob) -> Tensor:
        dit, time, count = self.dit, job.times[job.done], len(job.message.prior)
        states = dit.embed_inputs(job.latents, job.lanes)
        states = self.through_blocks(job, states, functools.partial(dit.run, time=time), len(dit.blocks))
        patches = job.latents.new_zeros(job.branches, count, job.latents.numel() // count)
        dit.project_out(states, job.lanes, time, patches)
        velocities = dit.unpatch(self.mesh.sum_over_all(patches), job.latents)
        if len(velocities) == 1:
            return velocities
        conditional, unconditional = velocities.split(1)
        return unconditional + job.message.request.guidance * (conditional - unconditional)

    def schedule(self, steps: int, patches: int) -> tuple[Tensor, Tensor]:
        """Returns the timesteps, which are not shifted, and the sigmas, which are."""
        scheduler = FlowMatchEulerDiscreteScheduler.from_config(self.scheduler_config)
        config = scheduler.config
        timesteps = np.linspace(config.num_train_timesteps, 1.0, steps + 1)[:-1].astype(np.int64).astype(np.float32)
        mu = config.base_shift + config.max_shift * (patches / config.base_image_seq_len) ** 0.5
        scheduler.set_timesteps(timesteps=timesteps, sigmas=timesteps / config.num_train_timesteps, mu=mu)
        return scheduler.timesteps, scheduler.sigmas

    def encode_glyphs(self, texts: Sequence[str]) -> Tensor:
        """Encodes the quoted texts and concatenates the results. Only equal lengths are batched, to avoid padding."""
        lead = [self.tokenizer.pad_token_id] * (len(texts) % 2 == 0)  # diffusers pads so, and attends to the padding
        ids = [[*lead, *self.prompts.encode(text), self.tokenizer.eos_token_id] for text in texts]
        states: dict[int, Tensor] = {}
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        for _, group in itertools.groupby(order, key=lambda index: len(ids[index])):
            indices = list(group)
            encoded = self.glyph_encoder(self.runtime.tensor([ids[index] for index in indices])).last_hidden_state
            states.update(zip(indices, encoded, strict=True))
        return torch.cat([states[index] for index in range(len(ids))])

    def encode_sources(self, sources: Sequence[Pixels], priors: Sequence[Ids]) -> list[KeysValues]:
        """Returns each block's keys and values for the input images. Each runs alone, with no noise or text."""
        context: list[KeysValues] = []
        for source, prior in zip(sources, priors, strict=True):
            latents = self.vae.encode(source)
            condition = self.dit.condition(self.no_glyphs[:0], self.runtime.tensor(prior))
            lanes = [self.dit.lane(0, condition, latents, Mesh())]
            time = self.dit.time_embeddings(torch.zeros(1), source.shape[:2])[0]
            kv_out: list[KeysValues] = []
            self.dit.run(self.dit.embed_inputs(latents, lanes), lanes, range(len(self.dit.blocks)), time, kv_out)
            for block, (keys, values) in enumerate(context):
                kv_out[block] = torch.cat([keys, kv_out[block][0]]), torch.cat([values, kv_out[block][1]])
            context = kv_out
        return context

    def release(self, job: DenoiseJob) -> None:
        job.lanes, job.cache = (), None
        if job.message.request.sources:
            self.recover()  # frees the input images' gigabytes of KV for the other stages on this GPU

    def rehearse(self) -> None:
        # Where attention runs on cuDNN, it builds a plan for each shape. So on a GPU this is the default size.
        side = 1024 if self.runtime.gpu else 64
        frame, prior = Frame(Size(side, side), Size(side, side)), np.zeros((side // 16) ** 2, np.int64)
        request = ImageRequest("", frame, 1, 1.5, 0, Sampling(0))
        self.run_alone(DenoiseRequest(request, prior, (), ()))
        edit = ImageRequest("", frame, 1, 1.0, 0, Sampling(0), (np.zeros((64, 64, 3), np.uint8),))
        self.run_alone(DenoiseRequest(edit, prior, (prior[:16],), ("warm",)))
