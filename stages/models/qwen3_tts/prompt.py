"""Lays out what the talker reads: a track of text and a track of codes, which it adds up position by position.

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
    codes: list[int]  # up to the recording
    codes_at: int
    voice_at: int  # where a cloned voice's embedding takes the place of a code
    recorded: int  # frames of the recording, if the talker is to continue it
    text_tokens: int  # that the request gave

    def __len__(self) -> int:
        return self.codes_at + len(self.codes) + self.recorded


class PromptBuilder:
    def __init__(self, info: ModelInfo, folder: Path) -> None:
        self.info, self.pad = info, info.config["tts_pad_token_id"]
        self._encode = PromptTokenizer(Qwen2Tokenizer.from_pretrained(folder)).encode

    def build(self, passage: Passage) -> Prompt:
        params, config, talker = passage.params, self.info.config, self.info.talker
        turn, code_pad = config["im_start_token_id"], talker["codec_pad_id"]
        reference = params.reference or Reference()
        words, recorded = self._encode(passage.text.strip()), 0
        said = "" if params.options["x_vector_only_mode"] else (reference.text or "").strip()
        if said and reference.wave is not None:
            words, recorded = self._encode(said) + words, -(-len(reference.wave) // self.info.hop)

        opening, instructions = [turn, *self._encode("assistant\n")], []
        if params.instructions:
            instructions = self._encode(f"user\n{params.instructions}")
            opening = [turn, *instructions, config["im_end_token_id"], *self._encode("\n"), *opening]
        speaker = params.voice or next(iter(self.info.speakers), None)
        tags = self._tags(params, speaker)
        voice = [self.info.speakers[speaker]] if speaker else [code_pad] if self.info.clones else []
        text = [*[self.pad] * len(tags + voice), config["tts_bos_token_id"], *words, config["tts_eos_token_id"]]
        waiting = len(words) + 2 if params.options["non_streaming_mode"] else 1
        return Prompt(
            text=opening + text,
            codes=[*tags, *voice, *[code_pad] * waiting, talker["codec_bos_id"]],
            codes_at=len(opening),
            voice_at=len(opening) + len(tags),
            recorded=recorded,
            text_tokens=len(instructions) + len(words),
        )

    def text_track(self, prompt: Prompt, frames: int) -> NDArray[np.int64]:
        """For the prompt and this many new frames."""
        length = len(prompt) + frames
        return np.array((prompt.text + [self.pad] * length)[:length], np.int64)

    def _tags(self, params: SpeechParams, speaker: str | None) -> list[int]:
        talker, language = self.info.talker, None if params.language == "auto" else params.language
        if speaker in self.info.dialects and language in (None, "chinese"):
            language = self.info.dialects[speaker]
        named = [self.info.languages[language]] if language else []
        mode = talker["codec_think_id" if language else "codec_nothink_id"]
        return [mode, talker["codec_think_bos_id"], *named, talker["codec_think_eos_id"]]
