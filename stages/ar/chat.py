"""What any stage that generates chat replies needs: its job, its length limits and its seeds."""

import dataclasses
from collections.abc import Container
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stages.ar.engine import TokenJob
from stages.ar.transcript import Transcript
from stages.errors import BadRequest
from stages.text_messages import FinishReason, TextDelta

CHARACTERS_PER_TOKEN = 32  # far above any real text; longer prompts are refused before they hold up the step loop
GPU_TOKENS_PER_DELTA = 4  # tokens a delta; a CPU is slow enough to send each one


@dataclass(kw_only=True, eq=False)
class ChatJob(TokenJob):
    transcript: Transcript
    ignore_eos: bool = False
    sent_tokens: tuple[int, ...] = ()  # the answer's first tokens, which are prefilled with the prompt
    read: int = 0  # tokens that the transcript has been given

    def delta(self, generated: NDArray[np.int64], ends: Container[int | None]) -> TextDelta:
        """Takes the new tokens one by one, since a burst may run past the answer's end."""
        tokens: list[int] = []
        ended, resumed = False, () if self.read else self.sent_tokens
        for token in resumed:
            if token not in ends:
                self.transcript.add(token)
        for token in generated[self.read :].tolist():
            tokens.append(token)
            ended = token in ends and not self.ignore_eos
            if token not in ends:
                self.transcript.add(token)
            if ended or self.transcript.stopped:
                self.total = self.done = self.read + len(tokens)
                break
        self.read, self.usage = self.done, dataclasses.replace(self.usage, output=len(self.sent_tokens) + self.done)
        text = self.transcript.take(final=self.done == self.total)
        reason: FinishReason = "stop" if ended or self.transcript.stopped else "length"
        return TextDelta(text, (*resumed, *tokens), reason if self.done == self.total else None)


def answer_length(prompt: int, context: int, asked: int | None, default: int) -> int:
    """How many tokens may follow a prompt of this many."""
    room = context - prompt
    if room < 1:
        raise BadRequest("messages", f"take {prompt} tokens, and with the answer must fit in {context}")
    if asked is not None and asked > room:
        raise BadRequest("max_tokens", f"may be at most {room}, as messages take {prompt} of {context}; got {asked}")
    return min(room, default) if asked is None else asked


def seed_after(seed: int, sent: int) -> int:
    """With the request's own seed, an answer that is continued would reuse the noise of its first tokens."""
    return int(np.random.default_rng([seed % 2**64, sent]).integers(2**63)) if sent else seed
