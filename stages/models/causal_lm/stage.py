"""The language model stage: takes a conversation, and streams the reply."""

import functools
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING

import numpy as np
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

from stages.ar.chat import GPU_TOKENS_PER_DELTA, ChatJob, answer_length, seed_after
from stages.ar.llama import LlamaDecoder
from stages.ar.processors import LogitBias, LogprobRecorder, Penaliser
from stages.ar.sampling import LogitsProcessor
from stages.ar.stage import TokenStage
from stages.ar.transcript import Transcript
from stages.checkpoint import ROOT
from stages.contract import StageOptions
from stages.errors import BadRequest
from stages.messages import Sampling, Usage
from stages.models.causal_lm import chat_template
from stages.models.causal_lm.prompts import Prompts
from stages.text_messages import ChatMessage, Penalties, TextRequest

if TYPE_CHECKING:
    from stages.ar.grammars import Grammars

DEFAULT_MAX_TOKENS = 2048  # not the whole context: the built-in engine reserves its cache for a job's full length
Decode = Callable[[list[int]], str]


class ChatStage(TokenStage[ChatJob]):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        folder = options.checkpoint.path(ROOT)
        # mistral-common's tokenizer, which vLLM's presence would select, cannot read a rendered template.
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        text = config.get_text_config()
        self.context = min(getattr(text, "max_position_embeddings", self.capacity), self.capacity)
        self.vocabulary, self.call_format = text.vocab_size, chat_template(options.checkpoint).call_format
        self.prompts = Prompts(self.tokenizer, self.call_format, context=self.context, vocabulary=self.vocabulary)
        added = self.tokenizer.added_tokens_decoder
        self.special = {*self.tokenizer.all_special_ids, *(token for token in added if added[token].special)}
        self.call_tags = {token for token in added if added[token].content in self.call_format.tags}
        generation = options.checkpoint.read("generation_config.json", required=False)
        ends = (generation.get("eos_token_id"), getattr(text, "eos_token_id", None), self.tokenizer.eos_token_id)
        listed = [token for given in ends for token in (given if isinstance(given, list) else [given])]
        self.ends = {token for token in listed if token is not None}
        if options.engine == "vllm":
            self.use_vllm(ROOT, longest=self.context)
        else:
            model = self.runtime.load(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], ROOT)
            decoder = LlamaDecoder(model, self.runtime)
            decoder.pack_weights(self.runtime.device)
            self.use_builtin(decoder)

    def open(self, message: TextRequest) -> ChatJob:
        self.check_sampling(message.sampling)
        prompt, sent = self.prompts.tokens(message), message.sent_tokens
        total = answer_length(len(prompt), self.context, message.max_tokens, DEFAULT_MAX_TOKENS, message.reserved_share)
        decode = functools.partial(
            self._decode, hidden=self.special - self.call_tags if message.tools else self.special
        )
        processors, recorder = self._processors(message, prompt, decode), None
        if message.logprobs is not None:
            recorder = LogprobRecorder(message.logprobs, self._grammars.token_bytes, len(sent))
            processors.insert(0, recorder)
        return ChatJob(
            prompt=np.array([*prompt, *sent], np.int64),
            positions=np.arange(len(prompt) + total, dtype=np.int64)[None],
            total=total - len(sent),
            sampling=message.sampling,
            seed=seed_after(message.seed, len(sent)),
            processors=processors,
            recorder=recorder,
            transcript=Transcript(decode, message.stop, after=prompt[-8:] if message.prompt else ()),
            ignore_eos=message.ignore_eos,
            sent_tokens=sent,
            usage=Usage(text=len(prompt)),
        )

    def step(self, jobs: Sequence[ChatJob]) -> None:
        self.engine.decode(jobs, GPU_TOKENS_PER_DELTA if self.runtime.gpu else 1)
        for job in jobs:
            if job.done > job.read and not job.failure:
                job.outputs.append(job.delta(self.engine.generated(job), self.ends))

    def rehearse(self) -> None:
        super().rehearse()
        self.run_alone(TextRequest((ChatMessage("user", "a"),), 0, Sampling(1.0), max_tokens=2))

    @functools.cached_property
    def _grammars(self) -> "Grammars":
        """Built for the first request that needs it, since reading a large vocabulary takes about a second."""
        from stages.ar.grammars import Grammars

        return Grammars(self.tokenizer, self.vocabulary, self.ends, self.call_format)

    def _processors(self, message: TextRequest, prompt: list[int], decode: Decode) -> list[LogitsProcessor]:
        processors: list[LogitsProcessor] = []
        if message.penalties != Penalties():
            processors.append(Penaliser(message.penalties, prompt, message.sent_tokens))
        if message.logit_bias:
            if (token := max(message.logit_bias)) >= self.vocabulary:
                raise BadRequest("logit_bias", f"token ids must be under {self.vocabulary}, got {token}")
            processors.append(LogitBias(message.logit_bias))
        if message.tools or message.json_schema is not None:
            processors.append(self._grammars.mask(message, decode))
        return processors

    def _decode(self, tokens: list[int], hidden: Container[int]) -> str:
        shown = [token for token in tokens if token not in hidden]
        return str(self.tokenizer.decode(shown, clean_up_tokenization_spaces=False))
