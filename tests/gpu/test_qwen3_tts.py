"""Qwen3-TTS's two stages at their released size, with random weights. Skipped where there is no GPU."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from stages.contract import StageOptions
from stages.core.step_loop import load_stage
from stages.families import open_model
from stages.models.qwen3_tts.chunk_decoder import ChunkDecoder
from stages.models.qwen3_tts.chunks import Chunk
from stages.requests.speech import Passage, SpeechParams
from tests.support.models.glm_stages import run_together

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def model():
    return open_model("Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice", dummy=True)


def test_chunks_are_as_close_to_float32_as_the_plain_codec_in_bfloat16(model):
    stage = load_stage(model.stages[1], StageOptions(model.checkpoint, gpu=True, enforce_eager=True))
    for name, weight in stage.codec.decoder.named_parameters():
        if name.endswith(("conv2.conv.weight", "6.conv.weight")):  # so that few samples clip
            weight *= 0.15
    stage.decoder = ChunkDecoder(stage.codec)
    exact_codec, rng = copy.deepcopy(stage.codec).float(), np.random.default_rng(0)
    for frames, new in ((1, 1), (7, 4), (15, 8), (47, 16), (150, 13), (596, 16)):
        chunk = Chunk(rng.integers(0, 2048, (frames, 16), np.int16), new)
        ours = torch.from_numpy(stage.run_alone(chunk)[0].wave).cuda()
        sums = F.embedding(torch.from_numpy(chunk.codes).cuda() + stage.codebook_offsets, stage.vectors).float().sum(1)
        exact, plain = (
            codec.samples(codec.latents(sums[None].to(dtype)))[0, -len(ours) :]
            for codec, dtype in ((exact_codec, torch.float32), (stage.codec, torch.bfloat16))
        )
        assert (ours - exact).norm() < min(1.2 * (plain - exact).norm(), 0.02 * exact.norm()), frames


def test_a_seed_gives_the_same_codes_alone_and_in_any_batch(model):
    stage = load_stage(model.stages[0], StageOptions(model.checkpoint, gpu=True, max_num_seqs=64, kv_cache_tokens=8192))
    options = model.tasks["speech"].defaults
    passages = [
        Passage("Ah. " * (1 + seed % 20), (), SpeechParams(voice="vivian", seed=seed, max_tokens=7, options=options))
        for seed in range(64)
    ]
    together = [job.outputs[2].codes for job in run_together(stage, passages, random.Random(0))]
    assert len({codes.tobytes() for codes in together}) == len(passages)
    for codes, passage in zip(together[::8], passages[::8], strict=True):
        assert np.array_equal(codes, stage.run_alone(passage)[2].codes)
