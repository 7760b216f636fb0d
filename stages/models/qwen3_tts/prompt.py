"""Builds the talker's prompt: a track of text tokens and a track of codec tokens, whose embeddings are summed.

text   instructions  role  pad ... pad  bos  words... eos  pad      pad ...        pad ...
codes                      tags  voice  pad  pad ...  pad  bos  recording...   new frames...

That is the authors' `non_streaming_mode`. Without it, the codes' bos lies under the first word.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from transformers import Qwen2Tokenizer

from stages.ar.prompt_tokens import PromptTokenizer
from stages.models.qwen3_tts.model_info import ModelInfo
from stages.requests.speech import Passage, Reference, SpeechParams


@dataclass(frozen=True)
class Prompt:
    text: list[int]  # may end before the prompt does, or after
    codes: list[int]  # the codec track, up to the reference audio's frames
    codes_start: int
    speaker_position: int  # where a cloned voice's embedding takes the place of a code
    reference_frames: int  # the reference audio's length, if the talker is to continue it
    text_tokens: int  # the tokens that came from the request, for usage

    def __len__(self) -> int:
        return self.codes_start + len(self.codes) + self.reference_frames


class PromptBuilder:
    def __init__(self, info: ModelInfo, folder: Path) -> None:
        self.info, self.pad = info, info.config["tts_pad_token_id"]
        self._encode = PromptTokenizer(Qwen2Tokenizer.from_pretrained(folder)).encode

    def build(self, passage: Passage) -> Prompt:
        params, config, talker = passage.params, self.info.config, self.info.talker
        im_start, code_pad = config["im_start_token_id"], talker["codec_pad_id"]
        reference = params.reference or Reference()
        words, reference_frames = self._encode(passage.text.strip()), 0
        reference_text = "" if params.options["x_vector_only_mode"] else (reference.text or "").strip()
        if reference_text and reference.wave is not None:
            words, reference_frames = self._encode(reference_text) + words, -(-len(reference.wave) // self.info.hop)

        opening, instructions = [im_start, *self._encode("assistant\n")], []
        if params.instructions:
            instructions = self._encode(f"user\n{params.instructions}")
            opening = [im_start, *instructions, config["im_end_token_id"], *self._encode("\n"), *opening]
        speaker = params.voice or next(iter(self.info.speakers), None)
        tags = self._tags(params, speaker)
        voice = [self.info.speakers[speaker]] if speaker else [code_pad] if self.info.clones else []
        text = [*[self.pad] * len(tags + voice), config["tts_bos_token_id"], *words, config["tts_eos_token_id"]]
        code_padding = len(words) + 2 if params.options["non_streaming_mode"] else 1
        return Prompt(
            text=opening + text,
            codes=[*tags, *voice, *[code_pad] * code_padding, talker["codec_bos_id"]],
            codes_start=len(opening),
            speaker_position=len(opening) + len(tags),
            reference_frames=reference_frames,
            text_tokens=len(instructions) + len(words),
        )

    def text_track(self, prompt: Prompt, frames: int) -> NDArray[np.int64]:
        """Returns the text track, padded or truncated to cover the prompt and `frames` new frames."""
        length = len(prompt) + frames
        return np.array((prompt.text + [self.pad] * length)[:length], np.int64)

    def _tags(self, params: SpeechParams, speaker: str | None) -> list[int]:
        talker, language = self.info.talker, None if params.language == "auto" else params.language
        if speaker in self.info.dialects and language in (None, "chinese"):
            language = self.info.dialects[speaker]
        named = [self.info.languages[language]] if language else []
        mode = talker["codec_think_id" if language else "codec_nothink_id"]
        return [mode, talker["codec_think_bos_id"], *named, talker["codec_think_eos_id"]]
