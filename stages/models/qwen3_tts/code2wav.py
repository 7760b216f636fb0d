"""The code2wav stage: decodes a chunk of codec frames to samples. It keeps no state between chunks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from stages.contract import Job, StageOptions
from stages.execution.cuda_graphs import CudaGraphCache
from stages.models.qwen3_tts.chunk_decoder import ChunkDecoder
from stages.models.qwen3_tts.chunks import LONGEST_CHUNK, Chunk, conv_receptive_field, receptive_field
from stages.models.qwen3_tts.codec import CodecDecoder
from stages.models.qwen3_tts.model_info import CODEC, ModelInfo
from stages.models.qwen3_tts.staging import StagingBuffer
from stages.requests.speech import Samples
from stages.runtime import TorchStage

ROWS = (1, 2, 4, 8)
# A chunk's new frames, and its length with context. These and the longest possible chunk each get CUDA graphs.
SHAPES = ((4, 16), (LONGEST_CHUNK, 64), (LONGEST_CHUNK, 192))


@dataclass(kw_only=True, eq=False)
class ChunkJob(Job):
    chunk: Chunk
    shape: tuple[int, int]  # as in SHAPES, with padding


class Code2WavStage(TorchStage[ChunkJob]):
    """The codec's transformer is cheap, and runs on the whole chunk. The convolutions run only on its end."""

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.info = info = ModelInfo.read(options.checkpoint)
        self.codec: CodecDecoder = self.runtime.load_module(lambda: CodecDecoder(info.decoder), CODEC, "decoder.")
        self.decoder, self.vectors = ChunkDecoder(self.codec), self.codec.vectors()
        # Each codebook's offset in `vectors`.
        self.codebook_offsets = self.runtime.tensor(range(info.groups)) * info.decoder["codebook_size"]
        self.context_frames = conv_receptive_field(info.decoder)
        longest = -(-(receptive_field(info.decoder) + LONGEST_CHUNK) // 16) * 16  # as attention kernels align masks
        self.shapes = [*(shape for shape in SHAPES if shape[1] < longest), (LONGEST_CHUNK, longest)]
        self.padded, self.max_batch = self.runtime.gpu, ROWS[-1] if self.runtime.gpu else 1
        # Padding comes before a row's codes, and `frames` says how many are real.
        self.codes = StagingBuffer(self.runtime, torch.int64, ROWS[-1] * longest * info.groups)
        self.frames = StagingBuffer(self.runtime, torch.int64, ROWS[-1])
        self.waves = StagingBuffer(self.runtime, torch.float32, ROWS[-1] * LONGEST_CHUNK * info.hop)
        self._graphs = CudaGraphCache(self.runtime)

    def open(self, message: Chunk) -> ChunkJob:
        shape = message.new, len(message.codes)
        if self.padded:
            shape = next(each for each in self.shapes if each[0] >= shape[0] and each[1] >= shape[1])
        return ChunkJob(chunk=message, shape=shape, step_cost=shape[0])

    def step(self, jobs: Sequence[ChunkJob]) -> None:
        """Decodes the first job and those of its padded shape, so a short first chunk never waits for long ones."""
        (new, length), hop = jobs[0].shape, self.info.hop
        jobs = [job for job in jobs if job.shape == (new, length)]
        rows = min(rows for rows in ROWS if rows >= len(jobs))
        codes, frames = self.codes.array(rows, length, self.info.groups), self.frames.array(rows)
        codes[:], frames[:] = 0, 0
        for row, job in enumerate(jobs):
            codes[row, -len(job.chunk.codes) :], frames[row] = job.chunk.codes, len(job.chunk.codes)
        self._graphs.run(self._decode, rows, new, length)
        self.runtime.synchronize()
        for job, wave in zip(jobs, self.waves.array(rows, new * hop), strict=False):
            job.outputs.append(Samples(wave[-job.chunk.new * hop :].copy(), self.info.codec["output_sample_rate"]))
            job.done, job.audio_s = 1, job.chunk.new * self.info.frame_s

    def rehearse(self) -> None:
        for rows in ROWS[::-1] if self.runtime.optimized else ():
            for shape in self.shapes[::-1]:
                self._graphs.capture(self._decode, rows, *shape)
        self.runtime.synchronize()
        self.run_alone(Chunk(np.zeros((1, self.info.groups), np.int16), 1))

    def _decode(self, rows: int, new: int, length: int) -> None:
        codes, frames = self.codes.upload(rows, length, self.info.groups), self.frames.upload(rows)
        # Summed in float64, since the order of a GPU's sum depends on the number of rows.
        embedded = F.embedding(codes + self.codebook_offsets, self.vectors).sum(2, dtype=torch.float64)
        latents = self.decoder.latents(embedded.to(self.vectors.dtype), frames)
        latents = F.pad(latents, (0, 0, self.context_frames + new - length, 0))  # a negative padding crops
        self.waves.download(self.decoder.samples(latents, frames)[:, -new * self.info.hop :])
