"""The language model stage: takes a conversation, and streams the reply."""

import functools
from collections.abc import Sequence

import numpy as np
from jinja2 import TemplateError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer

from stages.ar.chat import CHARACTERS_PER_TOKEN, GPU_TOKENS_PER_DELTA, ChatJob, answer_length, seed_after
from stages.ar.llama import LlamaDecoder
from stages.ar.prompt_tokens import PromptTokenizer
from stages.ar.stage import TokenStage
from stages.ar.transcript import Transcript
from stages.checkpoint import ROOT
from stages.contract import StageOptions
from stages.errors import BadRequest
from stages.messages import Sampling, Usage
from stages.text_messages import ChatMessage, TextRequest

DEFAULT_MAX_TOKENS = 2048  # not the whole context: the built-in engine reserves its cache for a job's full length


class ChatStage(TokenStage[ChatJob]):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        folder = options.checkpoint.path(ROOT)
        # mistral-common's tokenizer, which vLLM's presence would select, cannot read a rendered template.
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
        self.prompts = PromptTokenizer(self.tokenizer, str(self.tokenizer.chat_template))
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
        prompt, sent = self._tokenise(message.messages), message.sent_tokens
        total = answer_length(len(prompt), self.context, message.max_tokens, DEFAULT_MAX_TOKENS)
        decode = functools.partial(self.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return ChatJob(
            prompt=np.array([*prompt, *sent], np.int64),
            positions=np.arange(len(prompt) + total, dtype=np.int64)[None],
            total=total - len(sent),
            sampling=message.sampling,
            seed=seed_after(message.seed, len(sent)),
            transcript=Transcript(decode, message.stop),
            ignore_eos=message.ignore_eos,
            sent_tokens=sent,
            usage=Usage(text=len(prompt)),
        )

    def step(self, jobs: Sequence[ChatJob]) -> None:
        self.engine.decode(jobs, GPU_TOKENS_PER_DELTA if self.runtime.gpu else 1)
        for job in jobs:
            if job.done > job.read:
                job.outputs.append(job.delta(self.engine.generated(job), self.ends))

    def rehearse(self) -> None:
        super().rehearse()
        self.run_alone(TextRequest((ChatMessage("user", "a"),), 0, Sampling(1.0), max_tokens=2))

    def _tokenise(self, messages: Sequence[ChatMessage]) -> list[int]:
        def render(contents: Sequence[str]) -> str:
            conversation = [{"role": each.role, "content": text} for each, text in zip(messages, contents, strict=True)]
            return str(self.tokenizer.apply_chat_template(conversation, add_generation_prompt=True, tokenize=False))

        if (
            count := sum(len(each.role) + len(each.content) for each in messages)
        ) > CHARACTERS_PER_TOKEN * self.context:
            raise BadRequest("messages", f"have {count} characters, far too many for {self.context} tokens")
        try:
            prompt = self.prompts.encode_rendered(render, [each.content for each in messages])
        except TemplateError as error:
            raise BadRequest("messages", f"the model's chat template refused them: {error}") from None
        if not prompt:
            raise BadRequest("messages", "come out of the model's chat template empty")
        return prompt
