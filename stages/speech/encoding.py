"""Writes audio files in the formats that clients ask for."""

import asyncio
import io
import struct
from typing import IO, Any, Literal

from stages.outputs import Modality, Output
from stages.requests.speech import Wave
from stages.speech.audio import to_pcm

Format = Literal["wav", "pcm", "flac", "mp3", "opus", "aac"]
MEDIA_TYPES = {
    **{name: f"audio/{name}" for name in ("wav", "pcm", "flac", "aac")},
    **{"mp3": "audio/mpeg", "opus": "audio/ogg"},
}
CODECS = {  # container, codec and bit rate
    "flac": ("flac", "flac", 0),
    "mp3": ("mp3", "libmp3lame", 64_000),
    "opus": ("ogg", "libopus", 48_000),
    "aac": ("adts", "aac", 64_000),
}


class _UnseekableSink:
    """Hides `seek` from FFmpeg, so that it never rewrites bytes that have been streamed."""

    def __init__(self, buffer: IO[bytes]) -> None:
        self.write = buffer.write


class AudioEncoder:
    """Encodes one audio file incrementally.

    If it is not `streamed`, `finish` returns the whole file, and the header states its length.
    """

    def __init__(self, kind: str, rate: int, *, streamed: bool = True, file: IO[bytes] | None = None) -> None:
        self.kind, self.rate, self.streamed = kind, rate, streamed
        self._buffer, self._samples_in = file or io.BytesIO(), 0
        self._stream: Any = None
        if kind == "wav":
            self._buffer.write(_wav_header(rate, None))
        elif kind in CODECS:
            import av

            container, codec, bits = CODECS[kind]
            sink: Any = _UnseekableSink(self._buffer) if streamed else self._buffer
            options = {"fflags": "+bitexact+flush_packets", "page_duration": "100000"}
            self._file = av.open(sink, "w", container, container_options=options)
            self._stream = self._file.add_stream(codec, 48_000 if kind == "opus" else rate, layout="mono")
            self._stream.bit_rate = min(bits, 4 * rate)

    def add(self, wave: Wave) -> bytes:
        if self._stream is None:
            self._buffer.write(to_pcm(wave).tobytes())
        elif len(wave):
            import av

            frame = av.AudioFrame.from_ndarray(to_pcm(wave)[None], "s16", "mono")
            frame.sample_rate, frame.pts = self.rate, self._samples_in
            self._samples_in += len(wave)
            self._file.mux(self._stream.encode(frame))
        return self._drain() if self.streamed else b""

    async def add_output(self, output: Output) -> bytes:
        """Encodes one delta from a flow and returns the new bytes. The last delta also finishes the file."""
        if output.modality != Modality.AUDIO:
            return b""
        wave = output.data[Modality.AUDIO]
        piece = self.add(wave) if self._stream is None else await asyncio.to_thread(self.add, wave)
        return piece + self.finish() if output.finish_reason else piece

    def finish(self) -> bytes:
        self.close()
        return self._drain()

    def close(self) -> int:
        """Completes the file, rewinds it and returns its size. For a caller that passed its own `file`."""
        if self._stream is not None:
            self._file.mux(self._stream.encode(None))
            self._file.close()
        size = self._buffer.seek(0, io.SEEK_END)
        if self.kind == "wav" and not self.streamed and size < 2**32:
            self._buffer.seek(0)
            self._buffer.write(_wav_header(self.rate, size - len(_wav_header(self.rate, None))))
        self._buffer.seek(0)
        return size

    def _drain(self) -> bytes:
        self._buffer.seek(0)
        written = self._buffer.read()
        self._buffer.seek(0)
        self._buffer.truncate()
        return written


def encode(wave: Wave, kind: str, rate: int) -> bytes:
    if kind == "wav":
        return _wav_header(rate, 2 * len(wave)) + to_pcm(wave).tobytes()
    encoder = AudioEncoder(kind, rate, streamed=False)
    return encoder.add(wave) + encoder.finish()


def _wav_header(rate: int, size: int | None) -> bytes:
    outer, inner = (2**32 - 1,) * 2 if size is None else (36 + size, size)
    layout = struct.pack("<IHHIIHH", 16, 1, 1, rate, 2 * rate, 2, 16)
    return b"RIFF" + struct.pack("<I", outer) + b"WAVEfmt " + layout + b"data" + struct.pack("<I", inner)
