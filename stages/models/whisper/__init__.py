"""Whisper: a window of audio --> encoder --hidden states--> decoder --text, segments and words--> client."""

import dataclasses
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np

from stages.checkpoint import ROOT, Checkpoint
from stages.contract import Model, Stages, StageSpec
from stages.models.whisper.messages import EncodedWindow
from stages.models.whisper.model_info import FRAMES, ModelInfo
from stages.requests.transcription import SAMPLE_RATE, Recognizer, WindowDelta, WindowRequest
from stages.tasks.transcription import TranscriptionTask

NAME = "Whisper"
OUTLINES = {"openai/whisper-large-v3-turbo": Path(__file__).parent / "outline"}
KV_CACHE_BYTES = 4 * 2**30  # in bfloat16; the default batch is as large as this allows, up to 64


def recognises(checkpoint: Checkpoint) -> bool:
    return "WhisperForConditionalGeneration" in (
        checkpoint.read("config.json", required=False).get("architectures") or ()
    )


def describe(checkpoint: Checkpoint) -> Model:
    checkpoint.check_weights(ROOT)
    info = ModelInfo.read(checkpoint)
    recognizer = Recognizer(transcribe_window, info.check, info.languages, info.translates, has_word_times=True)
    return Model(checkpoint, _stages(info), transcription=TranscriptionTask(recognizer))


def _stages(info: ModelInfo) -> tuple[StageSpec, StageSpec]:
    """Their weights are their gigabytes on a GPU, which placement compares with the stages of other models."""
    width, layers = info.config["d_model"], info.config["decoder_layers"]
    window_bytes = 4 * layers * (FRAMES + info.context) * width  # of keys and values
    batch = min(64, max(1, KV_CACHE_BYTES // window_bytes))
    encoder_bytes = 24 * width**2 * info.config["encoder_layers"]
    decoder_bytes = 32 * width**2 * layers + 2 * width * info.config["vocab_size"] + batch * window_bytes
    return (
        StageSpec("encoder", "stages.models.whisper.encoder:EncoderStage", encoder_bytes / 1e9, realtime=True),
        StageSpec(
            "decoder",
            "stages.models.whisper.decoder:DecoderStage",
            decoder_bytes / 1e9,
            ("max_num_seqs",),
            realtime=True,
            defaults={"max_num_seqs": batch},
            capped=("max_num_seqs",),  # a chat model's batch size would reserve tens of gigabytes here
        ),
    )


def transcribe_window(request: WindowRequest, stages: Stages) -> AsyncIterator[WindowDelta]:
    return stages.delegate(_encode_and_decode, request)


async def _encode_and_decode(request: WindowRequest, stages: Stages) -> AsyncIterator[WindowDelta]:
    states = await stages.call("encoder", request.wave, by_reference=True)
    duration_s, request = len(request.wave) / SAMPLE_RATE, dataclasses.replace(request, wave=np.zeros(0, np.float32))
    if (request.prompt or request.keywords) and request.language is None:  # they would sway the detection
        probe = WindowRequest(request.wave, segment_times=True, max_tokens=1)
        detected = await stages.call("decoder", EncodedWindow(probe, states, duration_s))
        request = dataclasses.replace(request, language=detected.language)
    async for delta in stages.stream("decoder", EncodedWindow(request, states, duration_s)):
        yield delta
