"""Writes MP4 that browsers play: H.264 in 4:2:0, with the index ahead of the frames."""

import tempfile
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.sizes import Size

X264 = {"preset": "veryfast", "crf": "17", "x264-params": "cpu-independent=1"}  # or equal frames can differ
# The pixels are sRGB. Untagged, each player would guess the matrix from the size.
COLOUR = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "iec61966-2-1", "color_range": "tv"}
AAC_RATES = (16000, 22050, 24000, 32000, 44100, 48000)  # sound at any other rate is resampled to the last


class Mp4Writer:
    """Encodes frames as they come, so that a long video is never held as pixels. It may be dropped unfinished."""

    def __init__(self, size: Size, fps: float) -> None:
        import av

        if size.width % 2 or size.height % 2:
            raise ValueError(f"H.264 in 4:2:0 has only even sides, got {size}")
        self.size, self._count = size, 0
        self._packets: list[Any] = []
        # To move the index, FFmpeg opens the file again by its name.
        self._scratch = tempfile.NamedTemporaryFile(prefix="stagegraph-", suffix=".mp4")  # noqa: SIM115
        self._file = av.open(self._scratch.name, "w", container_options={"movflags": "+faststart"})
        rate = Fraction(fps).limit_denominator(1001)
        self._stream: Any = self._file.add_stream("libx264", rate, options=X264 | COLOUR)
        self._stream.width, self._stream.height = size
        self._stream.pix_fmt, self._stream.thread_type = "yuv420p", "FRAME"

    def set_sound(self, samples: NDArray[np.float32], rate: int) -> None:
        """Takes the whole track, as (channels, samples) from -1 to 1, in mono or stereo."""
        import av

        layout = {1: "mono", 2: "stereo"}[len(samples)]
        stream: Any = self._file.add_stream("aac", rate if rate in AAC_RATES else AAC_RATES[-1], layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.clip(-1, 1)), "fltp", layout)
        frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        self._packets += stream.encode(frame) + stream.encode(None)

    def add(self, frames: NDArray[np.uint8]) -> None:
        """Takes (frames, height, width, 3)."""
        import av

        if frames.shape[1:] != (self.size.height, self.size.width, 3):
            raise ValueError(f"expected RGB frames of {self.size}, got the shape {frames.shape}")
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
            frame.pts, self._count = self._count, self._count + 1
            self._packets += self._stream.encode(frame)

    def finish(self) -> bytes:
        with self._scratch:
            with self._file:
                self._file.mux(self._packets + self._stream.encode(None))
            return Path(self._scratch.name).read_bytes()
