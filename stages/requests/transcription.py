"""The messages between the transcription task and any speech recogniser, which reads one window at a time."""

from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from stages.outputs import TokenLogprob
from stages.requests.speech import Wave

SAMPLE_RATE = 16_000
WINDOW_S = 30


@dataclass(frozen=True, eq=False)
class WindowRequest:
    """At most `WINDOW_S` of a recording. All times in its outputs are seconds from its first sample."""

    wave: Wave  # at `SAMPLE_RATE`
    language: str | None = None  # a key of the recogniser's `languages`; None detects it
    translate: bool = False  # into English
    prompt: str = ""  # text that precedes the window, whose spelling and style the model follows; it reads the end
    keywords: str = ""  # go before what is read of the prompt, and are never cut
    temperature: float = 0.0  # 0 is greedy
    seed: int = 0
    segment_times: bool = False
    word_times: bool = False
    logprobs: bool = False  # of each token; their mean is always given
    stream: bool = True  # if False, all comes in one delta, which costs less
    max_tokens: int | None = None  # None allows all that the model's context holds
    ignore_eos: bool = False  # samples exactly `max_tokens`, for benchmarks


@dataclass(frozen=True)
class TimedWord:
    text: str  # with its punctuation and any leading space, so that the words join to the window's text
    start_s: float
    end_s: float
    probability: float


@dataclass(frozen=True)
class Segment:
    text: str  # with any leading space
    start_s: float
    end_s: float
    tokens: tuple[int, ...]  # with its timestamp tokens


@dataclass(frozen=True)
class WindowEnd:
    avg_logprob: float
    no_speech_prob: float
    # If set, the speech from this time on has not been transcribed, and the caller reads it in another window. It is
    # over 0, and is only given with `segment_times`.
    resume_s: float | None = None
    truncated: bool = False  # the token limit ended the window, and not the model
    generated_tokens: int = 0


@dataclass(frozen=True)
class WindowDelta:
    """What a window has added to its transcript. Nothing is ever taken back.

    With `segment_times`, text comes a whole segment at a time. Without, it comes as it is sampled, and there are no
    segments. Words come with the last delta.
    """

    language: str  # as given or detected
    text: str = ""
    tokens: tuple[int, ...] = ()  # those of `text`, with no timestamps or special tokens
    logprobs: tuple[TokenLogprob, ...] = ()  # one for each of `tokens`, if they were asked for
    segments: tuple[Segment, ...] = ()
    words: tuple[TimedWord, ...] = ()
    end: WindowEnd | None = None  # set in the last delta, and in no other


WindowFlow = Callable[[WindowRequest, Any], AsyncIterator[WindowDelta]]  # takes the model's `Stages`


@dataclass(frozen=True)
class Recognizer:
    """What a family gives to the transcription task."""

    flow: WindowFlow
    # Raises `BadRequest` for a language, translation, keywords, word times or token limit that the model cannot honour.
    # It does not read the wave.
    check: Callable[[WindowRequest], None]
    languages: Mapping[str, str]  # English names in lower case, by code: {"en": "english"}
    translates: bool
    has_word_times: bool
