"""The encoder stage: takes a window's samples, and gives the hidden states of its 1,500 frames.

A window is 1,500 rows for every matmul, which fills a GPU. So each window of a batch runs alone, through one CUDA
graph, and its states do not depend on the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import WhisperConfig
from transformers.audio_utils import mel_filter_bank
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from stages.arrays import start_download, to_array
from stages.checkpoint import ROOT
from stages.contract import Job, StageOptions
from stages.errors import BadRequest
from stages.execution.cuda_graphs import CudaGraphCache
from stages.models.whisper.model_info import FRAMES
from stages.models.whisper.network import fuse_projections
from stages.requests.speech import Wave
from stages.requests.transcription import SAMPLE_RATE, WINDOW_S
from stages.runtime import TorchStage

SAMPLES = SAMPLE_RATE * WINDOW_S
FFT_SIZE, HOP = 400, 160
LOUDEST = 1e12  # far more would overflow the spectrogram
GPU_BATCH = 4  # windows between two syncs with the GPU


@dataclass(kw_only=True, eq=False)
class EncodeJob(Job):
    wave: Wave


class EncoderStage(TorchStage[EncodeJob]):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        runtime, config = self.runtime, WhisperConfig.from_pretrained(options.checkpoint.path(ROOT))
        self.max_batch = GPU_BATCH if runtime.gpu else 1
        self.model = runtime.load_module(lambda: WhisperEncoder(config), ROOT, "model.encoder.")
        for layer in self.model.layers:
            layer.self_attn.qkv_proj = fuse_projections(layer.self_attn, "qkv")
        bins = config.num_mel_bins
        filters = mel_filter_bank(FFT_SIZE // 2 + 1, bins, 0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney")
        self.filters = runtime.tensor(filters.T, torch.float32)
        self.window = torch.hann_window(FFT_SIZE, device=runtime.device)
        # The CUDA graph's input and output.
        self.features = torch.zeros(1, bins, SAMPLES // HOP, dtype=runtime.dtype, device=runtime.device)
        self.states = self.features.new_zeros(FRAMES, config.d_model)
        self._graphs = CudaGraphCache(runtime)

    def open(self, message: Wave) -> EncodeJob:
        if message.ndim != 1 or len(message) > SAMPLES:
            raise ValueError(f"a window is one channel of at most {SAMPLES} samples, got {message.shape}")
        if not np.abs(message).max(initial=0) < LOUDEST:
            raise BadRequest("file", "holds samples that are not numbers, or are far beyond full scale")
        return EncodeJob(wave=message)

    def step(self, jobs: Sequence[EncodeJob]) -> None:
        """All uploads come first, since each waits for the GPU."""
        waves, downloads = [self.runtime.tensor(job.wave, torch.float32) for job in jobs], []
        for wave in waves:
            self.features[0] = self.log_mel(wave)
            self._graphs.run(self._encode)
            downloads.append(start_download(self.states))
        for job, download in zip(jobs, downloads, strict=True):
            job.outputs.append(to_array(download()))
            job.done = 1

    def rehearse(self) -> None:
        """A CPU has nothing to warm up that would save the time of a window."""
        if self.runtime.gpu:
            self._graphs.capture(self._encode)
            self.run_alone(np.zeros(SAMPLE_RATE, np.float32))

    def log_mel(self, wave: Tensor) -> Tensor:
        """Returns (mel bins, 3,000) in float32, for the wave with silence after it."""
        padded = F.pad(wave, (0, SAMPLES - len(wave)))
        spectrum = torch.stft(padded, FFT_SIZE, HOP, window=self.window, return_complex=True)[:, :-1]
        levels = (self.filters @ spectrum.abs().square()).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4

    def _encode(self) -> None:
        model = self.model
        x = F.gelu(model.conv2(F.gelu(model.conv1(self.features))))[0].T.contiguous()
        x += model.embed_positions.weight
        for layer in model.layers:
            x += _self_attention(layer.self_attn, layer.self_attn_layer_norm(x))
            x += layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        self.states.copy_(model.layer_norm(x))


def _self_attention(attention: Any, x: Tensor) -> Any:
    qkv = attention.qkv_proj(x).view(1, len(x), 3, attention.num_heads, -1).permute(2, 0, 3, 1, 4)
    return attention.out_proj(F.scaled_dot_product_attention(*qkv.unbind())[0].transpose(0, 1).flatten(1))
