"""The code2wav stage: decodes a chunk of codec frames to samples. It keeps no state between chunks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from stages.contract import Job, StageOptions
from stages.execution.cuda_graphs import CudaGraphCache
from stages.models.qwen3_tts.chunks import LONGEST_CHUNK, Chunk, conv_receptive_field, receptive_field
from stages.models.qwen3_tts.codec import CodecDecoder
from stages.models.qwen3_tts.model_info import CODEC, ModelInfo
from stages.requests.speech import Samples
from stages.runtime import TorchStage

ROWS = (1, 2, 4, 8)
LENGTHS = (4, 16, 128)  # in frames; these and the longest possible chunk each get CUDA graphs


@dataclass(kw_only=True, eq=False)
class ChunkJob(Job):
    chunk: Chunk
    length: int  # with padding


class Code2WavStage(TorchStage[ChunkJob]):
    """The codec's transformer is cheap, and runs on the whole chunk. The convolutions run only on its end."""

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.info = info = ModelInfo.read(options.checkpoint)
        self.codec: CodecDecoder = self.runtime.load_module(lambda: CodecDecoder(info.decoder), CODEC, "decoder.")
        self.vectors = self.codec.vectors()
        # Each codebook's offset in `vectors`.
        self.codebook_offsets = self.runtime.tensor(range(info.groups)) * info.decoder["codebook_size"]
        self.context_frames, longest = conv_receptive_field(info.decoder), receptive_field(info.decoder) + LONGEST_CHUNK
        self.lengths = sorted({min(length, longest) for length in (*LENGTHS, longest)})
        self.padded, self.max_batch = self.runtime.gpu, ROWS[-1] if self.runtime.gpu else 1
        self._streams = [torch.cuda.Stream() for _ in range(ROWS[-1])] if self.runtime.gpu else []
        # Static buffers for the CUDA graphs. Padding comes after a row's frames, so the causal codec ignores it.
        self.codes = self.codebook_offsets.new_zeros(ROWS[-1], longest, info.groups)
        # for each row, the frame at which the convolutions begin
        self.first_frames = self.codebook_offsets.new_zeros(ROWS[-1])
        self.waves = torch.zeros(ROWS[-1], self._span(longest) * info.hop, device=self.runtime.device)
        self._graphs = CudaGraphCache(self.runtime)

    def open(self, message: Chunk) -> ChunkJob:
        frames = len(message.codes)
        length = min(length for length in self.lengths if length >= frames) if self.padded else frames
        return ChunkJob(chunk=message, length=length, step_cost=self._span(length))

    def step(self, jobs: Sequence[ChunkJob]) -> None:
        """Decodes the first job and those of its padded length, so a short first chunk never waits for long ones."""
        length, hop = jobs[0].length, self.info.hop
        jobs = [job for job in jobs if job.length == length]
        rows = min(rows for rows in ROWS if rows >= len(jobs))
        codes, first_frames = np.zeros((rows, length, self.info.groups), np.int64), np.zeros(rows, np.int64)
        for row, job in enumerate(jobs):
            codes[row, : len(job.chunk.codes)] = job.chunk.codes
            first_frames[row] = max(0, len(job.chunk.codes) - job.chunk.new - self.context_frames)
        self.codes[:rows, :length].copy_(torch.from_numpy(codes))
        self.first_frames[:rows].copy_(torch.from_numpy(first_frames))
        self._graphs.run(self._decode, rows, length)
        for row, job in enumerate(jobs):
            end = len(job.chunk.codes) - int(first_frames[row])
            wave = self.waves[row, (end - job.chunk.new) * hop : end * hop].cpu().numpy().copy()
            job.outputs.append(Samples(wave, self.info.codec["output_sample_rate"]))
            job.done, job.audio_s = 1, job.chunk.new * self.info.frame_s

    def rehearse(self) -> None:
        for rows in ROWS[::-1] if self.runtime.gpu else ():  # in eager mode, this still builds cuDNN's plans
            for length in self.lengths[::-1]:
                self._graphs.capture(self._decode, rows, length)
        self.run_alone(Chunk(np.zeros((1, self.info.groups), np.int16), 1))

    def _span(self, length: int) -> int:
        """How many frames go through the convolutions."""
        return min(length, self.context_frames + LONGEST_CHUNK)

    def _decode(self, rows: int, length: int) -> None:
        """Each row is decoded as a batch of one, since cuDNN and cuBLAS round differently at each batch size.

        On a GPU the rows run side by side, each on its own stream.
        """
        if not self._streams:
            for row in range(rows):
                self._decode_row(row, length)
            return
        main = torch.cuda.current_stream()
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):  # for the transposed convolutions
            for row, stream in enumerate(self._streams[:rows]):
                stream.wait_stream(main)
                with torch.cuda.stream(stream):
                    self._decode_row(row, length)
        for stream in self._streams[:rows]:
            main.wait_stream(stream)

    def _decode_row(self, row: int, length: int) -> None:
        latents = self.codec.latents(
            F.embedding(self.codes[row, None, :length] + self.codebook_offsets, self.vectors).sum(2)
        )
        places = self.first_frames[row] + torch.arange(self._span(length), device=latents.device)
        wave = self.codec.samples(latents[:, places.clamp(max=length - 1)])[0]
        self.waves[row, : len(wave)].copy_(wave)
