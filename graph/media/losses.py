"""Counts the sound that damage has taken from a file. FFmpeg passes over bytes that it cannot parse, with no error."""

import collections
from typing import IO, Any

from graph.media.trailing_data import STRAY_BYTES, tag_bytes

# These formats are bare frames with no times, so only their bytes show a hole. A larger packet holds more than a frame.
FRAME_BYTES = {"mp3": 1729, "ac3": 3840, "aac": 768}  # AAC's is for each channel
# In these a jump in time may also be a pause or a splice, so it is a loss only if bytes are missing there too.
INTERLEAVED = ("matroska", "flv", "mpeg")
HOLE_PACKETS = 10  # a parser may give this many more before the time jumps
BLOCK_BYTES = 2**20


class Losses:
    """It is told of every packet of the file, and then of whether each of the sound track's could be decoded."""

    def __init__(self, file: IO[bytes], kind: str, channels: int) -> None:
        self.file, self.kind = file, kind
        self.frame_bytes = FRAME_BYTES.get(kind, 0) * (max(channels, 2) if kind == "aac" else 1)
        self.first: Any = None  # the sound's first packet
        self.end = 0  # of the last packet that was of use
        self._last: Any = None
        self._lost_s = 0.0
        self._used_bytes = 0
        self._holes = collections.deque([0], HOLE_PACKETS)  # the bytes skipped before each of the sound's last packets

    def passed(self, packet: Any) -> None:
        if self.frame_bytes or not packet.size:
            return
        is_laced = packet.pos is None or (self._last is not None and packet.pos == self._last.pos)
        position = self.end if is_laced else packet.pos
        if self.end and (hole := position - self.end) > STRAY_BYTES:
            self._holes[-1] += hole
        size = packet.size if self.kind != "flac" else 1  # its last packet takes in whatever follows
        self.end, self._last = max(self.end, position + size), packet
        self._used_bytes += packet.size

    def decoded(self, packet: Any, *, failed: bool) -> None:
        if not packet.size:
            return
        self.first = packet if self.first is None else self.first
        self._holes.append(0)
        if not self.frame_bytes:
            self._lost_s += failed and float((packet.duration or 0) * packet.time_base or 0.02)
        elif not failed and packet.size <= self.frame_bytes:
            self._last, self._used_bytes = packet, self._used_bytes + packet.size

    def jumped(self, seconds: float, position_s: float) -> None:
        """The sound's time has jumped ahead, with `position_s` of it before."""
        if self.kind.startswith(INTERLEAVED) and 4 * sum(self._holes) * position_s > seconds * self._used_bytes:
            self._lost_s += seconds

    def finish(self, decoded_s: float) -> float:
        """Returns the seconds that were lost."""
        if self.frame_bytes and self._last is not None:
            start, self.end = self.first.pos or 0, self._end_of(bytes(self._last))
            if (unused := self.end - start - self._used_bytes) > STRAY_BYTES:
                return decoded_s * (unused - tag_bytes(self.file, start, self.end)) / self._used_bytes
        return self._lost_s

    def _end_of(self, frame: bytes) -> int:
        """FFmpeg's position for an AAC packet leaves out the bytes that it has skipped."""
        for start in range(self.file.seek(0, 2) // BLOCK_BYTES * BLOCK_BYTES, -1, -BLOCK_BYTES):
            self.file.seek(start)
            if (found := self.file.read(BLOCK_BYTES + len(frame)).rfind(frame)) >= 0:
                return start + found + len(frame)
        return self.file.seek(0, 2)
