"""The talker stage: takes a passage, and streams chunks of codec frames as they are generated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stages.ar.stage import TokenStage
from stages.checkpoint import ROOT
from stages.contract import StageOptions
from stages.errors import BadRequest
from stages.messages import Usage
from stages.models.qwen3_tts.chunks import Chunker, receptive_field
from stages.models.qwen3_tts.cloning import ReferenceEncoder
from stages.models.qwen3_tts.engine import FIRST_CODE, NO_CODE, SPEAKER, FrameEngine, FrameJob
from stages.models.qwen3_tts.model_info import REFERENCE_RATE, ModelInfo
from stages.models.qwen3_tts.network import Talker
from stages.models.qwen3_tts.options import defaults, frame_limit, samplers
from stages.models.qwen3_tts.prompt import Prompt, PromptBuilder
from stages.requests.speech import Passage, Reference, SpeechParams, Truncated


@dataclass(kw_only=True, eq=False)
class TalkJob(FrameJob):
    layout: Prompt
    reference: Reference | None
    chunker: Chunker


class TalkerStage(TokenStage[TalkJob]):
    engine: FrameEngine

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.info = info = ModelInfo.read(options.checkpoint)
        self.prompt_builder = PromptBuilder(info, options.checkpoint.path(ROOT))
        self.talker: Talker = self.runtime.load_module(lambda: Talker(info.talker), ROOT, "talker.")
        self.cloner = ReferenceEncoder(info, self.runtime) if info.clones else None
        end = info.talker["codec_eos_token_id"]
        self.engine = FrameEngine(self.talker, self.runtime, end=end, max_batch=self.max_batch, capacity=self.capacity)

    def open(self, message: Passage) -> TalkJob:
        params, layout = message.params, self.prompt_builder.build(message)
        if (room := self.capacity - len(layout)) < 1:
            raise BadRequest("input", f"a passage takes {len(layout)} tokens, and must fit in {self.capacity}")
        if (params.max_tokens or 0) > room:
            raise BadRequest("max_new_tokens", f"may be at most {room}, the room that kv_cache_tokens leaves a passage")
        total = min(frame_limit(message), room)
        sampling, rest_sampling = samplers(params.options)
        return TalkJob(
            prompt=self.prompt_builder.text_track(layout, 0),
            positions=np.arange(len(layout) + total, dtype=np.int64)[None],
            total=total,
            sampling=sampling,
            rest_sampling=rest_sampling,
            penalty=params.options["repetition_penalty"],
            seed=message.attempt * 2**128 + message.index * 2**64 + params.seed % 2**64,
            layout=layout,
            reference=params.reference,
            chunker=Chunker(params.options["initial_codec_chunk_frames"], receptive_field(self.info.decoder)),
        )

    def start(self, job: TalkJob) -> None:
        layout, engine = job.layout, self.engine
        codes = np.full((len(layout), self.info.groups), NO_CODE)
        codes[layout.codes_start :][: len(layout.codes), 0] = np.add(layout.codes, FIRST_CODE)
        if self.cloner and job.reference:
            engine.code_table[SPEAKER] = self.cloner.embedding(job.reference)  # read only by the prefill below
            codes[layout.speaker_position, 0] = SPEAKER
            if layout.reference_frames:
                recording = self.cloner.codes(job.reference)
                job.chunker.continue_from(recording)
                codes[-layout.reference_frames :] = recording + engine.code_offsets
        engine.prefill_tracks(job, self.prompt_builder.text_track(layout, job.total), codes)

    def step(self, jobs: Sequence[TalkJob]) -> None:
        for job, frame in zip(jobs, self.engine.next_frames(jobs), strict=True):
            if ended := bool(frame[0] == self.engine.end):
                job.total = job.done
            else:
                job.chunker.frames.append(frame)
            job.usage = Usage(text=job.layout.text_tokens, output=job.done - ended)
            sent = job.chunker.sent
            job.outputs += job.chunker.take(final=job.done == job.total)
            job.audio_s += (job.chunker.sent - sent) * self.info.frame_s
            if job.done == job.total and not ended:
                job.outputs.append(Truncated())

    def rehearse(self) -> None:
        super().rehearse()
        reference = Reference(np.zeros(REFERENCE_RATE // 2, np.float32), "a") if self.cloner else None
        self.run_alone(
            Passage("a", (), SpeechParams(reference=reference, max_tokens=2, options=defaults(self.info, {})))
        )
