"""When each word of a spoken answer is heard, so that an interruption can keep only those before it."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from stages.outputs import Modality, Output
from stages.speech.flow import CHARACTER_S

TRAILING_MARKS = re.compile(r"[^\w\s]*")
WORD = re.compile(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+")  # Chinese and Japanese have no spaces
CHARACTER_BYTES = 30  # roughly, with its share of a word's time


@dataclass
class SpokenSentence:
    text: str  # with any leading space
    start_ms: float
    end_ms: float | None = None  # None until all of its audio has been made
    word_ends: list[tuple[str, int]] = field(default_factory=list)  # from the aligner


class SpokenText:
    """Follows the outputs of the speech flow as they are sent."""

    def __init__(self, speed: float) -> None:
        self.speed, self.length_ms, self.nbytes = speed, 0.0, 0
        self.began_at: float | None = None  # the `time.time()` of its first audio
        self._sentences: dict[int, SpokenSentence] = {}
        self._dry_at = 0.0  # when a client that plays all audio as it comes runs out of it

    def add(self, output: Output) -> None:
        if (index := output.meta.get("segment")) is None:
            return
        sentence = self._sentences.setdefault(index, SpokenSentence(output.text, self.length_ms))
        self.nbytes += CHARACTER_BYTES * len(output.text)
        if output.modality == Modality.TIMESTAMPS:
            sentence.word_ends += [(word, end) for word, _, end in output.data[Modality.TIMESTAMPS].tolist()]
            return
        if seconds := len(output.data[Modality.AUDIO]) / output.meta["sample_rate"]:
            now, self.length_ms = time.time(), self.length_ms + 1000 * seconds
            self.began_at, self._dry_at = self.began_at or now, max(self._dry_at, now) + seconds
        if output.meta.get("ends_segment"):
            sentence.end_ms = self.length_ms

    @property
    def unplayed_ms(self) -> float:
        """Of a client that plays the audio as it comes."""
        return max(1000 * (self._dry_at - time.time()), 0)

    def text_until(self, heard_ms: float) -> str:
        """The words that have ended by then."""
        heard, heard_ms = "", min(heard_ms, self.length_ms)
        for sentence in self._sentences.values():
            if sentence.end_ms is None or sentence.end_ms > heard_ms + 1:  # clients count whole milliseconds
                ends = _aligned_ends(sentence) if sentence.word_ends else self._estimated_ends(sentence)
                return heard + sentence.text[: max((size for size, end_ms in ends if end_ms <= heard_ms), default=0)]
            heard += sentence.text
        return heard

    def _estimated_ends(self, sentence: SpokenSentence) -> Iterator[tuple[int, float]]:
        """Without word times, each character takes the same time."""
        size = max(len(sentence.text), 1)
        usual_end_ms = max(sentence.start_ms + 1000 * size * CHARACTER_S / self.speed, self.length_ms + 1)
        each_ms = ((sentence.end_ms or usual_end_ms) - sentence.start_ms) / size
        return ((word.end(), sentence.start_ms + word.end() * each_ms) for word in WORD.finditer(sentence.text))


def _aligned_ends(sentence: SpokenSentence) -> Iterator[tuple[int, float]]:
    """For each word, where it ends in the text and in the audio."""
    size = 0
    for word, end_ms in sentence.word_ends:
        if (at := sentence.text.find(word, size)) >= 0:
            size = at + len(word)
            marks = TRAILING_MARKS.match(sentence.text, size)
            yield marks.end() if marks else size, end_ms
