"""Resamples streamed audio and changes its tempo, with FFmpeg's filters."""

import contextlib
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.requests.speech import Samples, Wave


class StreamingResampler:
    """Converts one clip, chunk by chunk. The first chunk sets the input sample rate."""

    def __init__(self, rate: int, tempo: float = 1.0) -> None:
        self.rate, self.tempo = rate, tempo
        self._graph: Any = None
        self._samples_in = 0

    def add(self, samples: Samples) -> Wave:
        if not len(samples.wave) or (samples.rate, self.tempo) == (self.rate, 1):
            return samples.wave
        import av

        self._graph = self._graph or self._build(samples.rate)
        frame = av.AudioFrame.from_ndarray(np.array(samples.wave, np.float32)[None], "flt", "mono")
        frame.sample_rate, frame.pts = samples.rate, self._samples_in
        self._samples_in += frame.samples
        return self._push(frame)

    def finish(self) -> Wave:
        return self._push(None) if self._graph else np.empty(0, np.float32)

    def _build(self, rate: int) -> Any:
        import av

        graph = av.filter.Graph()
        graph.threads = 1  # or each open stream would keep a thread for every core
        nodes = [graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate))]
        if self.tempo != 1:  # one atempo filter sounds good only from 0.5x to 2x, so larger changes chain two
            passes = 1 if 0.5 <= self.tempo <= 2 else 2
            nodes += [graph.add("atempo", f"{self.tempo ** (1 / passes):.6f}") for _ in range(passes)]
        nodes += [graph.add("aformat", f"sample_fmts=flt:sample_rates={self.rate}"), graph.add("abuffersink")]
        graph.link_nodes(*nodes).configure()
        return graph

    def _push(self, frame: Any) -> Wave:
        pieces = [np.empty(0, np.float32)]
        self._graph.push(frame)
        with contextlib.suppress(BlockingIOError, EOFError):
            while True:
                pieces.append(self._graph.pull().to_ndarray()[0])
        return np.concatenate(pieces)


def resample(samples: Samples, rate: int) -> Wave:
    resampler = StreamingResampler(rate)
    return np.concatenate([resampler.add(samples), resampler.finish()])


def to_pcm(wave: Wave) -> NDArray[np.int16]:
    return (np.where(np.isnan(wave), 0, wave).clip(-1, 1) * 32767).round().astype("<i2")
