"""Encodes reference audio for voice cloning, as a speaker embedding and as codec frames."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MimiConfig
from transformers.audio_utils import mel_filter_bank
from transformers.models.mimi import modeling_mimi as mimi
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from stages.checkpoint import ROOT
from stages.execution.runtime import Runtime
from stages.execution.sdpa import one_off_attention
from stages.models.qwen3_tts.chunks import Codes
from stages.models.qwen3_tts.model_info import CODEC, REFERENCE_RATE, ModelInfo
from stages.requests.speech import Reference, Wave

CACHE_ENTRIES = 512  # encodings, each of 24 kB at most
MELS, FFT, MEL_HOP = 128, 1024, 256
SPEAKER_NET = {  # defaults that the released configs omit
    "mel_dim": MELS,
    "enc_dim": 1024,
    "enc_channels": [512, 512, 512, 512, 1536],
    "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1],
    "enc_attention_channels": 128,
    "enc_res2net_scale": 8,
    "enc_se_channels": 128,
}


def speaker_net(info: ModelInfo) -> nn.Module:
    return ECAPA_TimeDelayNet(SimpleNamespace(**SPEAKER_NET | info.config.get("speaker_encoder_config", {})))


class CodecEncoder(nn.Module):
    """Mimi's encoder, built from its parts, since transformers' releases name the whole model's weights differently."""

    def __init__(self, info: ModelInfo) -> None:
        super().__init__()
        # The authors' package attends over the whole recording, whatever window the config names.
        config = MimiConfig(**info.codec["encoder_config"] | {"sliding_window": 2**20}, attn_implementation="sdpa")
        self.groups, width = info.groups, config.hidden_size
        self.encoder, self.encoder_transformer = mimi.MimiEncoder(config), mimi.MimiTransformerModel(config)
        self.downsample = mimi.MimiConv1d(config, width, width, 4, stride=2, bias=False, pad_mode="replicate")
        self.quantizer = mimi.MimiSplitResidualVectorQuantizer(config)

    def forward(self, wave: Tensor) -> Tensor:
        with one_off_attention(wave):
            states = self.encoder_transformer(self.encoder(wave[None, None]).mT, use_cache=False)[0]
        return self.quantizer.encode(self.downsample(states.mT), self.groups)[:, 0].T


class ReferenceEncoder:
    def __init__(self, info: ModelInfo, runtime: Runtime) -> None:
        self.runtime = runtime
        self.speaker_net = runtime.load_module(lambda: speaker_net(info), ROOT, "speaker_encoder.")
        self.encoder = runtime.load_module(lambda: CodecEncoder(info), CODEC, "encoder.")
        bank = mel_filter_bank(FFT // 2 + 1, MELS, 0, REFERENCE_RATE / 2, REFERENCE_RATE, "slaney", "slaney")
        self.filters = runtime.tensor(bank, torch.float32)
        self.cache: OrderedDict[tuple[Callable[[Tensor], Any], bytes], Any] = OrderedDict()

    def embedding(self, reference: Reference) -> Tensor:
        if reference.embedding is not None:
            return self.runtime.tensor(reference.embedding, self.runtime.dtype)
        return self._cached(self._embed, reference.wave)

    def codes(self, reference: Reference) -> Codes:
        return self._cached(self._encode, reference.wave)

    def _cached(self, function: Callable[[Tensor], Any], wave: Wave | None) -> Any:
        assert wave is not None
        key = function, hashlib.sha256(wave.tobytes()).digest()
        if key not in self.cache:
            self.cache[key] = function(self.runtime.tensor(wave, torch.float32))
            if len(self.cache) > CACHE_ENTRIES:
                self.cache.popitem(last=False)
        self.cache.move_to_end(key)
        return self.cache[key]

    def _embed(self, wave: Tensor) -> Tensor:
        margin, window = (FFT - MEL_HOP) // 2, torch.hann_window(FFT, device=wave.device)
        padded = F.pad(wave[None], (margin, margin), mode="reflect")
        spectrum = torch.stft(padded, FFT, MEL_HOP, window=window, center=False, return_complex=True)
        mels = (spectrum.real.square() + spectrum.imag.square() + 1e-9).sqrt().mT @ self.filters
        return self.speaker_net(mels.clamp(min=1e-5).log().to(self.runtime.dtype))[0]

    def _encode(self, wave: Tensor) -> Codes:
        return self.encoder(wave.to(self.runtime.dtype)).cpu().numpy().astype(np.int16)
