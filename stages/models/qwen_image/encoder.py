"""The text encoder stage: embeds prompts, with any input images. It generates no tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoTokenizer, Qwen2_5_VLForConditionalGeneration, Qwen2VLImageProcessorPil

from stages.ar.prompt_tokens import PromptTokenizer, Template
from stages.arrays import to_array, to_tensor
from stages.contract import Job, StageOptions
from stages.errors import BadRequest
from stages.execution.sdpa import one_off_attention
from stages.messages import Usage
from stages.models.qwen_image.flow import Embedding, EncodeRequest
from stages.models.qwen_image.limits import MAX_TOKENS, check_length
from stages.models.qwen_image.model_info import ModelInfo
from stages.requests.rollouts import Prompt
from stages.runtime import TorchStage

# The model was trained with exactly these system prompts.
GENERATE = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of the "
    "objects and background:"
)
EDIT = (
    "Describe the key features of the input image (color, shape, size, texture, objects, background), then explain "
    "how the user's text instruction should alter or modify the image. Generate a new image that meets the user's "
    "requirements while maintaining consistency with the original input where appropriate."
)
BEFORE = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}"
AFTER = Template("<|im_end|>\n<|im_start|>assistant\n")
PLACEHOLDER = "<|image_pad|>"
PICTURE = f"<|vision_start|>{PLACEHOLDER}<|vision_end|>"


@dataclass(kw_only=True, eq=False)
class PromptJob(Job):
    message: EncodeRequest
    prompts: list[NDArray[Any]]  # ids, or embeddings
    vision_inputs: dict[str, Tensor]  # the image processor's output
    embeddings: list[Embedding] = field(default_factory=list)


class EncoderStage(TorchStage[PromptJob]):
    """Encodes one prompt a step, so there is no padding, and no result depends on a batch."""

    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.info = info = ModelInfo.read(options.checkpoint)
        folder = options.checkpoint.path(info.tokenizer)
        self.tokenizer = PromptTokenizer(AutoTokenizer.from_pretrained(folder))
        whole = self.runtime.load(Qwen2_5_VLForConditionalGeneration, "text_encoder")
        self.model, whole.lm_head = whole.model, None
        if info.edits:
            self.processor = Qwen2VLImageProcessorPil.from_pretrained(folder)
        else:
            self.model.visual = None

    def open(self, message: EncodeRequest) -> PromptJob:
        vision_inputs, counts = {}, []
        if message.pictures:
            vision_inputs = self.processor(
                list(message.pictures), input_data_format="channels_last", return_tensors="pt"
            )
            counts = (vision_inputs["image_grid_thw"].prod(1) // self.processor.merge_size**2).tolist()
        prompts = [self._ids(name, prompt, counts) for name, prompt in message.prompts]
        if message.length is None and not self.info.edits:
            for (name, _), ids in zip(message.prompts, prompts, strict=True):
                check_length(name, len(ids) - self.info.preamble)
        return PromptJob(message=message, prompts=prompts, vision_inputs=dict(vision_inputs), total=len(prompts))

    def step(self, jobs: Sequence[PromptJob]) -> None:
        for job in jobs:
            prompt, length = job.prompts[job.done], job.message.length
            if prompt.ndim == 1:
                whole, states = len(prompt) - self.info.preamble, self._encode(job, prompt)
                image_tokens = int((prompt == self.model.config.image_token_id).sum()) if job.vision_inputs else 0
                job.usage = Usage(job.usage.text + len(states) - image_tokens, job.usage.image + image_tokens)
            else:
                whole, states = len(prompt), to_tensor(prompt[:length], torch.device("cpu"), self.runtime.dtype)
            job.embeddings.append(Embedding(to_array(states), whole if whole > len(states) else None))
            job.done += 1
            if job.done == job.total:
                job.outputs.append(job.embeddings)

    def rehearse(self) -> None:
        self.run_alone(EncodeRequest([("prompt", "a")], [np.zeros((64, 64, 3), np.uint8)] * self.info.edits, None))

    def _ids(self, name: str, prompt: Prompt, counts: Sequence[int]) -> NDArray[Any]:
        """Returns the prompt's ids with the template applied, and with one placeholder for each image token."""
        if isinstance(prompt, str):
            lead = "Picture {}: " if self.info.variant == "plus" else ""
            pictures = "".join(lead.format(index + 1) + PICTURE for index in range(len(counts)))
            before = Template(BEFORE.format(EDIT if self.info.edits else GENERATE, pictures))
            prompt = np.array(self.tokenizer.encode(before, prompt.encode(errors="replace").decode(), AFTER))
        if prompt.ndim == 2 or not counts:
            return prompt
        marked, repeats = prompt == self.model.config.image_token_id, np.ones(len(prompt), int)
        if marked.sum() == len(counts):
            repeats[marked] = counts
        elif marked.sum() != sum(counts):
            raise BadRequest(name, f"needs {len(counts)} or {sum(counts)} {PLACEHOLDER} tokens, got {marked.sum()}")
        if repeats.sum() > MAX_TOKENS:
            raise BadRequest(name, f"with its pictures it may have at most {MAX_TOKENS} tokens, got {repeats.sum()}")
        return prompt.repeat(repeats)

    def _encode(self, job: PromptJob, prompt: NDArray[Any]) -> Tensor:
        length = job.message.length
        ids = self.runtime.tensor(prompt[: length and self.info.preamble + length], torch.int64)[None]
        inputs = {name: values.to(ids.device) for name, values in job.vision_inputs.items()}
        # diffusers omits the token types, and so gives image tokens 1-D positions.
        if job.vision_inputs and job.message.grid_positions:
            inputs["mm_token_type_ids"] = (ids == self.model.config.image_token_id).int()
        with one_off_attention(ids):
            states: Tensor = self.model(input_ids=ids, use_cache=False, **inputs).last_hidden_state
        return states[0, self.info.preamble :]
