"""Logits processors for penalties, biases and log-probabilities. Each belongs to one job, and runs on either engine."""

import collections
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from stages.arrays import start_download, start_upload
from stages.outputs import TokenLogprob
from stages.text_messages import Penalties

LEAST_LOGPROB = -9999.0  # OpenAI's value for an impossible token; JSON has no infinity


class Penaliser:
    """Repetition counts the prompt too, as in transformers. Presence and frequency count only the answer."""

    def __init__(self, penalties: Penalties, prompt: Sequence[int], answered: Sequence[int]) -> None:
        self._penalties, self._prompt = penalties, prompt
        self._counts = collections.Counter(answered)
        # Each token's divisor and subtrahend. They are made at the first token, so a waiting job holds no memory.
        self._factors = self._costs = torch.empty(0)

    def __call__(self, logits: Tensor) -> Tensor:
        penalties = self._penalties
        if not len(self._factors):
            seen = start_upload(torch.tensor([*self._prompt, *self._counts]), logits.device)
            self._factors = torch.ones_like(logits).index_fill_(0, seen, penalties.repetition)
            self._costs = torch.zeros_like(logits)
            for token in self._counts:
                self._set_cost(token)
        if penalties.repetition != 1:
            logits = torch.where(logits < 0, logits * self._factors, logits / self._factors)
        return logits - self._costs if penalties.frequency or penalties.presence else logits

    def accept(self, token: int) -> None:
        self._counts[token] += 1
        self._factors[token].fill_(self._penalties.repetition)
        self._set_cost(token)

    def _set_cost(self, token: int) -> None:
        if self._penalties.frequency or self._penalties.presence:
            self._costs[token].fill_(self._penalties.frequency * self._counts[token] + self._penalties.presence)


class LogitBias:
    def __init__(self, biases: Mapping[int, float]) -> None:
        self._tokens, self._biases = (
            torch.tensor(list(biases)),
            torch.tensor(list(biases.values()), dtype=torch.float32),
        )

    def __call__(self, logits: Tensor) -> Tensor:
        self._tokens, self._biases = (start_upload(each, logits.device) for each in (self._tokens, self._biases))
        return logits.index_add(0, self._tokens, self._biases)

    def accept(self, token: int) -> None:
        pass


class LogprobRecorder:
    """Goes first, so that it records the model's own distribution, before penalties, grammars and temperature."""

    def __init__(self, alternatives: int, spell: Callable[[int], bytes], position: int = 0) -> None:
        self._alternatives, self._spell, self._position = alternatives, spell, position
        self._logprobs = torch.empty(0)
        self._records = collections.deque[tuple[int, list[Callable[[], Tensor]]]]()

    def __call__(self, logits: Tensor) -> Tensor:
        self._logprobs = logits.log_softmax(-1).clamp(min=LEAST_LOGPROB)
        return logits

    def accept(self, token: int) -> None:
        best = self._logprobs.topk(min(self._alternatives, len(self._logprobs)))
        self._records.append((token, [start_download(each) for each in (self._logprobs[token], *best)]))

    def take(self, count: int) -> list[TokenLogprob]:
        """The records of the next `count` tokens."""
        return [self._next() for _ in range(count)]

    def _next(self) -> TokenLogprob:
        token, downloads = self._records.popleft()
        own, values, ids = (finish() for finish in downloads)
        top = tuple(zip(map(self._spell, ids.tolist()), values.tolist(), strict=True))
        self._position += 1
        return TokenLogprob(self._position - 1, self._spell(token), float(own), top)
