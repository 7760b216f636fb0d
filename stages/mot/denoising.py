"""One request's denoising loop: its schedule, CFG and step caches."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stages.cache_config import CacheConfig
from stages.contract import Job
from stages.flow.denoiser import preview_steps
from stages.messages import Latents
from stages.mot.block_runner import Resumable, Span
from stages.mot.context import Context, ContextEncoder, Segment
from stages.mot.messages import Denoise
from stages.mot.options import Guidance


@dataclass(frozen=True, eq=False)
class Branch:
    """One CFG branch: the context that it attends to, and the segment that is denoised."""

    context: Context
    target: Segment


@dataclass(frozen=True)
class DenoiseInputs:
    """What a family builds from a `Denoise` message."""

    branches: Sequence[Branch]  # conditional, without the text, and without the images; two may be the same
    latents: Tensor  # (frames, rows, columns, channels): noise, except for a given first frame


def apply_cfg(velocities: Sequence[Tensor], guidance: Guidance) -> Tensor:
    """Applies CFG against each other branch in turn, then renormalises to at most the conditional velocity's norm."""
    full = velocity = velocities[0]
    kind, last = guidance.cfg_renorm_type, len(velocities) - 2
    for index, (other, scale) in enumerate(zip(velocities[1:], guidance.scales, strict=False)):
        velocity = other + scale * (velocity - other)
        if kind != "none" and index == (0 if kind == "text_channel" else last):
            before, now = (each.norm(dim=None if kind == "global" else -1, keepdim=True) for each in (full, velocity))
            velocity = velocity * (before / (now + 1e-8)).clamp(guidance.cfg_renorm_min, 1)
    return velocity


class Denoising:
    def __init__(
        self, message: Denoise, inputs: DenoiseInputs, context_encoder: ContextEncoder, cache: CacheConfig | None
    ) -> None:
        self.message, self.inputs, self.context_encoder = message, inputs, context_encoder
        self.cache, self.caches = None if message.lossless else cache, dict[int, Any]()
        even, shift = torch.linspace(1, 0, message.steps + 1), message.guidance.timestep_shift
        self.times = shift * even / (1 + (shift - 1) * even)
        low, high = message.guidance.cfg_interval
        self.guided = ((self.times > low) & (self.times <= high))[:-1].tolist()
        self.branches = inputs.branches[: 1 + len(message.guidance.scales) * any(self.guided)]
        self.distinct = list(dict.fromkeys(self.branches))
        self.skipped: list[list[int]] = [[] for _ in self.distinct]

    def run(self, job: Job) -> Resumable[None]:
        message, network, shape = self.message, self.context_encoder.network, self.inputs.latents.shape
        latents = self.inputs.latents.flatten(0, 2).to(network.runtime.device, copy=True)
        position_embeddings, times = (
            self.context_encoder.vision.position_embeddings(message.grid),
            network.time_embeddings(self.times),
        )
        markers = network.embed(self.distinct[0].target.ids)
        contexts = yield from self.context_encoder.prefill([branch.context for branch in self.distinct])
        spans = [
            self.context_encoder.span(branch.target, context, len(latents), index)
            for index, (branch, context) in enumerate(zip(self.distinct, contexts, strict=True))
        ]
        clean_tokens = 0 if message.first_frame is None else shape[1] * shape[2]
        for step, dt in enumerate((self.times[:-1] - self.times[1:]).tolist()):
            yield
            x = network.embed_latents(latents)
            x[:clean_tokens] += times[-1]
            x[clean_tokens:] += times[step]
            velocity = (yield from self.velocity(step, torch.cat([markers, x + position_embeddings]), spans))[
                clean_tokens:
            ]
            latents[clean_tokens:] -= dt * velocity
            job.done = step + 1
            if job.done in (shown := preview_steps(message.previews, message.steps)):
                estimate = torch.cat([latents[:clean_tokens], latents[clean_tokens:] - self.times[job.done] * velocity])
                job.outputs.append(Latents(estimate.view(shape).cpu().numpy(), shown.index(job.done)))
        job.outputs.append(Latents(latents.view(shape).cpu().numpy()))
        job.skipped = self.skipped

    def velocity(self, step: int, state: Tensor, spans: Sequence[Span]) -> Resumable[Tensor]:
        branches, spans = (self.branches, spans) if self.guided[step] else (self.branches[:1], spans[:1])
        states = yield from self._through_blocks(step, [state] * len(spans), spans)
        distinct = [
            self.context_encoder.network.project_out(state[span.texts :])
            for state, span in zip(states, spans, strict=True)
        ]
        return apply_cfg([distinct[self.distinct.index(branch)] for branch in branches], self.message.guidance)

    def _through_blocks(self, step: int, states: list[Tensor], spans: Sequence[Span]) -> Resumable[list[Tensor]]:
        runner = self.context_encoder.runner
        if self.cache is None:
            return (yield from runner.denoise(states, spans, runner.blocks))
        step_cache = importlib.import_module("stages.flow.step_cache")  # importing cache-dit takes seconds
        for span in spans:
            if span.branch not in self.caches:
                self.caches[span.branch] = step_cache.BranchCache(self.cache, self.message.steps, span.mesh, step)
        caches = [self.caches[span.branch] for span in spans]
        calls, result = step_cache.cached_step(self.cache, caches, spans, states, len(runner.blocks)), None
        while True:
            try:
                call = calls.send(result)
            except StopIteration as end:
                states, skips = end.value
                for skipped, skip in zip(self.skipped, skips, strict=False):
                    skipped += [step] * skip
                return states
            result = yield from runner.denoise(*call)
