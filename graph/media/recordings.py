"""Decodes a recording of up to some hours, a block at a time, to one channel."""

import asyncio
import io
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from graph.media.losses import Losses
from graph.media.trailing_data import JOINED, WavLayout, has_recording_after, unread_sound, wav_layout
from graph.media.truncation import is_incomplete, stated_frames
from stages.errors import BadRequest
from stages.requests.context import MAX_RECORDING_S
from stages.requests.speech import Wave

# No playlist is among them, which FFmpeg would follow to other files.
FORMATS = "wav,w64,aiff,au,caf,flac,mp3,aac,ac3,amr,ogg,mp4,webm,asf,avi,flv,mpeg,mpegts"
# Large packets, and no search for a compressed stream within the PCM, which would take 2 ms for each second.
WAV_OPTIONS = {"max_size": "65536", "max_probe_packets": "0"}
RATES = (1000, 1_000_000)
# A short recording is decoded once and kept, if its samples take little more memory than its file.
KEPT_S, KEPT_SIZES = 60, 4
BLOCK_S = 16  # decoded in one turn on a thread
GAP_S = 0.25  # a longer jump in the file's timestamps is silence, so that the times stay those of its video
LOST_S, LOST_SHARE = 0.25, 0.002  # that may be undecodable; players skip a bad frame or a tag in the middle too
OPEN_ENDED = ("mp3", "aac", "ac3", "flac", "ogg", "matroska,webm", "flv", "mpeg", "mpegts")  # read until packets stop
OPPOSED = -0.5  # a channel with this correlation to the loudest one is in opposite phase
CHECKED_FRAMES = 1000  # in one turn, so that a short recording never waits for the whole of a long one
DECODERS = ThreadPoolExecutor(4, "decode-recording")
T = TypeVar("T")


class FileRecording:
    """It is decoded twice, to check it and then to use it, so that neither memory nor disk holds its samples."""

    def __init__(self, file: IO[bytes], rate: int, field: str) -> None:
        self.file, self.rate, self.field = file, rate, field
        self.duration_s = 0.0
        self._kept: list[Wave] | None = None
        self._wav: WavLayout | None = None

    async def check(self) -> None:
        """Reads the whole file, which sets `duration_s`, or raises `BadRequest`."""
        frames = self._frames()
        await _on_thread(lambda: self._begin(frames))
        while not self.duration_s and await _on_thread(lambda: self._skip(frames)):
            pass

    async def waves(self) -> AsyncIterator[Wave]:
        if self._kept is not None:
            yield np.concatenate([np.empty(0, np.float32), *self._kept])
            return
        blocks = self._plain_blocks(self._wav) if self._wav and self._is_plain else self._blocks()
        while (block := await _on_thread(lambda: next(blocks, None))) is not None:
            yield block

    @property
    def _is_plain(self) -> bool:
        """Whether the file holds the wanted samples as they are. Those need no decoder, and cannot be damaged."""
        return self._wav is not None and self._wav.plain_rate == self.rate and self._wav.stop - self._wav.start > 1

    def _begin(self, frames: Iterator[Any]) -> None:
        """Checks the headers, and keeps the samples of a short recording."""
        size = self._check_headers()
        if self._wav and self._is_plain:
            self.duration_s = self._within_limit((self._wav.stop - self._wav.start) // 2 / self.rate)
            self._kept = list(self._plain_blocks(self._wav)) if self.duration_s <= KEPT_S else None
            return
        most = min(KEPT_S, 1 + KEPT_SIZES * size // (4 * self.rate))
        seconds = list(itertools.islice(self._seconds(frames), most + 1))
        self._kept = seconds if len(seconds) <= most else None

    def _check_headers(self) -> int:
        """Returns the file's size."""
        if not (size := self.file.seek(0, io.SEEK_END)):
            raise BadRequest(self.field, "is empty")
        if is_incomplete(self.file, size):
            raise BadRequest(self.field, "is truncated or damaged: part of the data that its headers state is missing")
        if (layout := wav_layout(self.file, size)) == "joined":
            raise BadRequest(self.field, JOINED)
        if cause := unread_sound(self.file, size):
            raise BadRequest(self.field, cause)
        self._wav = layout
        return size

    def _within_limit(self, seconds: float) -> float:
        if seconds > MAX_RECORDING_S + 1:
            raise BadRequest(self.field, f"may last at most {MAX_RECORDING_S // 3600} hours")
        return seconds

    def _plain_blocks(self, wav: WavLayout) -> Iterator[Wave]:
        for start in range(wav.start, wav.stop - 1, step := 4 * BLOCK_S * self.rate):
            self.file.seek(start)
            data = self.file.read(min(step, wav.stop - start))
            yield np.frombuffer(data, "<i2", len(data) // 2) * np.float32(2**-15)

    def _blocks(self) -> Iterator[Wave]:
        seconds = self._seconds(self._frames())
        while block := list(itertools.islice(seconds, BLOCK_S)):
            yield np.concatenate(block)

    def _skip(self, frames: Iterator[Any]) -> bool:
        """Decodes some more frames, and says whether there were any."""
        frame = None
        for frame in itertools.islice(frames, CHECKED_FRAMES):
            if not isinstance(frame, float) and frame.format.name in ("flt", "dbl"):
                self._refuse_nan(frame.to_ndarray())
        return frame is not None

    def _frames(self) -> Iterator[Any]:
        """The decoded frames of the default sound track, and for each gap between them its seconds."""
        import av

        options = {"format_whitelist": FORMATS}
        options |= WAV_OPTIONS | {"ignore_length": str(int(self._wav.overruns))} if self._wav else {}
        self.file.seek(0)
        try:
            with av.open(self.file, "r", container_options=options, metadata_errors="replace") as container:
                if (stream := container.streams.best("audio")) is None:
                    raise BadRequest(self.field, "has no sound: there is no audio track in it")
                yield from self._decoded(container, stream)
        except BadRequest:
            raise
        except (av.FFmpegError, OSError, ValueError, IndexError):
            cause = "is damaged or truncated, or is not a recording such as WAV, MP3, M4A, Ogg, FLAC, WebM or MP4"
            raise BadRequest(self.field, cause) from None

    def _decoded(self, container: Any, stream: Any) -> Iterator[Any]:
        import av

        if stream.codec_context is None:
            raise BadRequest(self.field, "its sound is in a codec that is not supported; convert it to WAV or FLAC")
        kind, origin_s = container.format.name, (container.start_time or 0) / 1e6
        losses, position_s, expected_s = Losses(self.file, kind, stream.channels), 0.0, origin_s
        has_clock = kind not in ("flac", "mpeg", "mpegts")  # in these a jump is damage, or a clock that was reset
        for packet in container.demux():
            losses.passed(packet)
            if packet.stream.index != stream.index:
                continue
            try:
                frames = packet.decode()
            except av.FFmpegError:
                frames = None
            losses.decoded(packet, failed=frames is None)
            for frame in frames or ():
                if not RATES[0] <= frame.sample_rate <= RATES[1]:
                    cause = f"its sample rate must be from {RATES[0]:,} to {RATES[1]:,} Hz, got {frame.sample_rate}"
                    raise BadRequest(self.field, cause)
                time_s, length_s = frame.time or 0, frame.samples / frame.sample_rate
                if time_s - expected_s > GAP_S:
                    losses.jumped(time_s - expected_s, position_s)
                gap_s = time_s - origin_s - position_s if has_clock or not position_s else 0
                gap_s *= gap_s > GAP_S
                position_s, expected_s = self._within_limit(position_s + gap_s + length_s), time_s + length_s
                yield from (float(gap_s), frame) if gap_s else (frame,)
        self._check_end(container, losses, position_s)
        self.duration_s = position_s

    def _check_end(self, container: Any, losses: Losses, decoded_s: float) -> None:
        if (lost_s := losses.finish(decoded_s)) > LOST_S + LOST_SHARE * decoded_s and decoded_s:
            raise BadRequest(self.field, f"is damaged: {lost_s:.1f} s of its sound cannot be decoded")
        if container.format.name in OPEN_ENDED and has_recording_after(self.file, losses.end):
            raise BadRequest(self.field, JOINED)
        if not decoded_s and losses.first is not None:
            raise BadRequest(self.field, "is damaged, or in a codec that is not supported: none of it can be decoded")
        if not decoded_s:
            raise BadRequest(self.field, "has no sound: its audio track is empty")
        if decoded_s < (stated_s := self._stated_seconds(container, losses.first)) - LOST_S:
            cause = f"is truncated or damaged: it has {decoded_s:.1f} s of the {stated_s:.1f} s in its header"
            raise BadRequest(self.field, cause)

    def _stated_seconds(self, container: Any, first_packet: Any) -> float:
        """The length of the sound by the file's header, or 0 where FFmpeg's figure may be a guess or a video's."""
        kind, seconds = container.format.name, (container.duration or 0) / 1e6
        if kind.startswith("matroska") and len(container.streams) == 1:
            return float(seconds - (container.start_time or 0) / 1e6)
        if kind == "mp3":
            return float(
                stated_frames(self.file, first_packet.pos or 0) * first_packet.duration * first_packet.time_base
            )
        return seconds if kind == "flac" else 0

    def _seconds(self, frames: Iterator[Any]) -> Iterator[Wave]:
        """The frames as one channel at the wanted rate, about a second at a time."""
        import av

        mixer = Downmixer()
        # A file that was joined from several may change its rate or channels on the way.
        for form, group in itertools.groupby(frames, _form):
            if form is None:
                for start in range(0, count := round(sum(group) * self.rate), self.rate):
                    yield np.zeros(min(self.rate, count - start), np.float32)
                continue
            resampler = av.AudioResampler("flt", rate=self.rate, frame_size=self.rate)
            for frame in itertools.chain(group, [None]):
                if frame is not None:
                    frame.pts = None
                try:
                    parts = resampler.resample(frame)
                except av.FFmpegError:
                    raise BadRequest(self.field, f"its sound cannot be converted from {form[2]}") from None
                for part in parts:
                    self._refuse_nan(samples := part.to_ndarray().reshape(part.samples, -1))
                    yield mixer.mix(samples)

    def _refuse_nan(self, samples: NDArray[Any]) -> None:
        if not np.abs(samples).max(initial=0) < 1e12:
            raise BadRequest(self.field, "is damaged: it holds samples that are not numbers")


async def _on_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(DECODERS, work)


def _form(frame: Any) -> tuple[int, str, str] | None:
    return None if isinstance(frame, float) else (frame.sample_rate, frame.format.name, frame.layout.name)


class Downmixer:
    """A plain mean would cancel channels in opposite phase, and would weaken speech that only one channel has."""

    def __init__(self) -> None:
        self.signs = np.ones(0)

    def mix(self, samples: NDArray[Any]) -> Wave:
        """Takes float32 (samples, channels)."""
        if samples.shape[1] == 1:
            return samples[:, 0]
        channels = np.ascontiguousarray(samples.T)
        centred = channels - channels.mean(1, keepdims=True)
        levels = np.sqrt(np.einsum("cs,cs->c", centred, centred, dtype=np.float64))
        if not levels[loudest := levels.argmax()]:
            return channels.mean(0)
        alike = np.einsum("cs,s->c", centred, centred[loudest], dtype=np.float64)
        signs = np.where(alike < OPPOSED * levels * levels[loudest], -1.0, 1.0)
        # The loudest channel changes from block to block, and that must not turn the wave over.
        self.signs = -signs if len(self.signs) == len(signs) and signs @ self.signs < 0 else signs
        weights = self.signs * levels[loudest] / levels.sum()
        return np.einsum("c,cs->s", weights.astype(np.float32), channels)
