"""The language stage: a conversation in, the answer out as it is written."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jinja2 import TemplateError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

from stages.ar.engine import TokenJob
from stages.ar.stage import TokenStage
from stages.causal_lm.decoder import LlamaDecoder
from stages.causal_lm.transcript import Transcript
from stages.checkpoint import ROOT
from stages.contract import StageOptions
from stages.errors import BadRequest
from stages.messages import Sampling, Usage
from stages.text_messages import FinishReason, TextDelta, TextRequest, Turn

DEFAULT_MAX_TOKENS = 2048  # not the whole context: the built-in engine reserves its cache for a job's full length
CHARACTERS_PER_TOKEN = 32  # far above any real text; longer prompts are refused before they hold up the step loop
GPU_BURST = 4  # tokens a delta; a CPU is slow enough to send each one


@dataclass(kw_only=True, eq=False)
class ChatJob(TokenJob):
    transcript: Transcript
    read: int = 0  # tokens that the transcript has been given


class ChatStage(TokenStage[ChatJob]):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        folder = options.checkpoint.path(ROOT)
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text = config.get_text_config()
        self.context = min(getattr(text, "max_position_embeddings", self.capacity), self.capacity)
        generation = options.checkpoint.read("generation_config.json", required=False)
        ends = (generation.get("eos_token_id"), getattr(text, "eos_token_id", None), self.tokenizer.eos_token_id)
        self.ends = {token for given in ends for token in (given if isinstance(given, list) else [given])} - {None}
        if options.engine == "vllm":
            self.use_vllm(ROOT, longest=self.context)
        else:
            model = self.runtime.load(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], ROOT)
            self.use_builtin(LlamaDecoder(model, self.runtime))

    def open(self, message: TextRequest) -> ChatJob:
        self.check_sampling(message.sampling)
        prompt = self._tokenise(message.turns)
        room = self.context - len(prompt)
        if room < 1:
            raise BadRequest("messages", f"take {len(prompt)} tokens, and with the answer must fit in {self.context}")
        total = min(room, DEFAULT_MAX_TOKENS) if message.max_tokens is None else message.max_tokens
        if total > room:
            raise BadRequest(
                "max_tokens", f"may be at most {room}, as messages take {len(prompt)} of {self.context}; got {total}"
            )
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return ChatJob(
            prompt=np.array(prompt, np.int64),
            positions=np.arange(len(prompt) + total, dtype=np.int64)[None],
            total=total,
            sampling=message.sampling,
            seed=message.seed,
            transcript=Transcript(decode, message.stop),
        )

    def step(self, jobs: Sequence[ChatJob]) -> None:
        self.engine.decode(jobs, GPU_BURST if self.runtime.gpu else 1)
        for job in jobs:
            if job.done > job.read:
                job.outputs.append(self._read(job))

    def rehearse(self) -> None:
        super().rehearse()
        self.run_alone(TextRequest((Turn("user", "a"),), 0, Sampling(1.0), max_tokens=2))

    def _tokenise(self, turns: Sequence[Turn]) -> list[int]:
        conversation = [dataclasses.asdict(turn) for turn in turns]
        try:
            text = self.tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            raise BadRequest("messages", f"the model's chat template refused them: {error}") from None
        if len(text) > CHARACTERS_PER_TOKEN * self.context:
            raise BadRequest("messages", f"have {len(text)} characters, far too many for {self.context} tokens")
        if not (prompt := self.tokenizer.encode(text, add_special_tokens=False, verbose=False)):
            raise BadRequest("messages", "come out of the model's chat template empty")
        return list(prompt)

    def _read(self, job: ChatJob) -> TextDelta:
        """Takes the job's new tokens one by one, since a burst may run past the answer's end."""
        tokens: list[int] = []
        ended = False
        for token in self.engine.generated(job)[job.read :].tolist():
            tokens.append(token)
            if not (ended := token in self.ends):
                job.transcript.add(token)
            if ended or job.transcript.stopped:
                job.total = job.done = job.read + len(tokens)
                break
        job.read, job.usage = job.done, Usage(text=len(job.prompt), output=job.done)
        text = job.transcript.take(final=job.done == job.total)
        reason: FinishReason = "stop" if ended or job.transcript.stopped else "length"
        return TextDelta(text, tuple(tokens), reason if job.done == job.total else None)
