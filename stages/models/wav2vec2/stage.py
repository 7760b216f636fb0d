"""The aligner stage: a passage's audio and words in, each word's start and end out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Wav2Vec2ForCTC

from stages.checkpoint import ROOT
from stages.contract import Job, StageOptions
from stages.models.wav2vec2 import sample_rate
from stages.models.wav2vec2.alphabet import SPACE, Alphabet
from stages.models.wav2vec2.viterbi import token_spans
from stages.requests.speech import AlignRequest, Wave, Word
from stages.runtime import TorchStage

WINDOW, CONTEXT = 1000, 50  # in frames of 20 ms; a long clip runs in windows, which bounds memory
TAIL_MS = 60  # CTC marks a word's last letter about this long before its sound ends


class Network(Wav2Vec2ForCTC):
    _keys_to_ignore_on_load_missing = ("masked_spec_embed",)  # only training uses it, and checkpoints leave it out


@dataclass(kw_only=True, eq=False)
class AlignJob(Job):
    """Its steps are counted in frames."""

    request: AlignRequest
    scores: list[NDArray[np.float32]] = field(default_factory=list)  # by window, (frames, vocabulary)


class AlignerStage(TorchStage[AlignJob]):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.model = self.runtime.load(Network, ROOT)
        self.alphabet, self.rate = Alphabet.of(options.checkpoint), sample_rate(options.checkpoint)
        self.normalise = options.checkpoint.read("preprocessor_config.json", required=False).get("do_normalize", True)
        self.hop = self.model.config.inputs_to_logits_ratio

    def open(self, message: AlignRequest) -> AlignJob:
        return AlignJob(request=message, total=max(len(message.wave) // self.hop, 1))

    def step(self, jobs: Sequence[AlignJob]) -> None:
        for job in jobs:
            start, stop = max(job.done - CONTEXT, 0), min(job.done + WINDOW, job.total)
            scores = self._log_probs(job.request.wave[start * self.hop : (stop + CONTEXT) * self.hop])
            job.scores.append(scores[job.done - start : stop - start])
            job.done = stop
            if job.done == job.total:
                job.outputs.append(self._times(np.concatenate(job.scores), job.request))

    def rehearse(self) -> None:
        """A CPU has nothing to warm up, and the mapped weights stay on disk until a request asks for word times."""
        if self.runtime.gpu:
            self.run_alone(AlignRequest(np.zeros(self.rate, np.float32), (Word("a", "a"),)))

    @torch.inference_mode()
    def _log_probs(self, wave: Wave) -> NDArray[np.float32]:
        wave = np.pad(wave, (0, 2 * self.hop))  # a frame is wider than its hop, and even no audio needs one
        if self.normalise:
            wave = (wave - wave.mean()) / np.sqrt(wave.var() + 1e-7)
        logits = self.model(self.runtime.tensor(wave[None], self.runtime.dtype)).logits[0]
        return logits.float().log_softmax(-1).cpu().numpy()

    def _times(self, scores: NDArray[np.float32], request: AlignRequest) -> NDArray[np.int32]:
        tokens: list[int] = []
        firsts, lasts = [], []
        for word in request.words:
            firsts.append(len(tokens))
            tokens += self.alphabet.spell(word)
            lasts.append(len(tokens) - 1)
            tokens.append(self.alphabet.ids[SPACE])
        spans_ms = token_spans(scores, tokens, self.model.config.pad_token_id) * self.hop * 1000 / self.rate
        starts, ends = spans_ms[firsts, 0], spans_ms[lasts, 1] + TAIL_MS
        ends[:-1] = np.minimum(ends[:-1], starts[1:])
        return np.stack([starts, ends], 1).clip(0, 1000 * len(request.wave) // self.rate).astype(np.int32)
