"""The code2wav stage: decodes a window of latent frames, and streams its samples in chunks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stages.contract import Job, StageOptions
from stages.models.piper.graph import Graph
from stages.models.piper.messages import Window, with_context
from stages.models.piper.session import OnnxStage, Session
from stages.requests.speech import Samples

FIRST_CHUNK, CHUNK = 32, 128  # in frames; a chunk's context is decoded too, so long chunks are more efficient


class Vocoder:
    def __init__(self, graph: Graph) -> None:
        self.decoder = Session(graph, graph.decoder)
        self.context, self.hop = graph.receptive_field(graph.decoder)


@dataclass(kw_only=True, eq=False)
class DecodeJob(Job):
    """Its steps are counted in frames."""

    window: Window


class Code2WavStage(OnnxStage[DecodeJob]):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.models = {file: Vocoder(graph) for file, graph in self.graphs()}

    def open(self, message: Window) -> DecodeJob:
        return DecodeJob(window=message, total=len(message.frames))

    def step(self, jobs: Sequence[DecodeJob]) -> None:
        for job in jobs:
            window, voice = job.window, self.voices[job.window.voice]
            model = self.models[voice.file]
            frames = window.frames[job.done :][: FIRST_CHUNK if window.first and not job.done else CHUNK]
            around, inside = with_context(frames, model.context, window.latents.shape[1])
            (wave,) = model.decoder(voice.speaker, latents=window.latents[:, around])
            wave = wave.ravel()[inside.start * model.hop : inside.stop * model.hop]
            job.done += len(frames)
            job.outputs.append(Samples(np.pad(wave, (0, window.silence * (job.done == job.total))), voice.rate))
            job.audio_s = job.done * model.hop / voice.rate
