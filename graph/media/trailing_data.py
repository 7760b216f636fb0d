"""Finds sound that lies past the end that a file's headers state. FFmpeg stops at that end, with no error.

It comes from a recorder that was interrupted before it wrote its lengths, or from files that were joined with `cat`.
"""

import io
import itertools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Literal

from graph.media.truncation import MAX_BOXES, UNKNOWN_SIZE, mp4_boxes, stated_end

STRAY_BYTES = 1024  # more than any header or padding between two packets, or after the last
SCANNED_BYTES = 2**17  # past a packet, in which the rest of its page or cluster must end
BARE_FRAMES = 8  # that decode in a row are no accident
WAV_HEADER = re.compile(rb"WAVE(?:fmt |ds64|JUNK|bext|LIST)")
ID3 = re.compile(rb"ID3[\x02-\x04]\0")
TAG = re.compile(ID3.pattern + rb"|APETAGEX")
FRAGMENT = re.compile(rb"moof....mfhd", re.DOTALL)
# The first bytes of a container, which nothing else holds by chance.
CONTAINER = re.compile(
    rb"R(?:IFF|F64)....(?:WAVE|AVI )|riff\x2e\x91\xcf\x11|FORM....AIF[FC]|caff\0\x01\0\0|\.snd\0\0\0|\0\0\0.ftyp"
    rb"|\x30\x26\xb2\x75\x8e\x66|OggS\0\x02|fLaC[\0\x80]\0\0\x22|\x1a\x45\xdf\xa3.{1,8}\x42\x86|FLV\x01.\0\0\0\x09",
    re.DOTALL,
)
STREAM_HEADER = re.compile(rb"\0\0\x01\xba.{8,17}\0\0\x01[\xbb-\xef]|#!AMR", re.DOTALL)  # MPEG and AMR
SYNC_WORD = re.compile(rb"\xff[\xfb\xf3\xe3\xf1\xf9]|\x0b\x77")  # of MP3, AAC and AC-3; a PCM sample may equal one
CHUNK_NAME = re.compile(rb"[\w\xa9][\w ]{3}|\(c\) ")
JOINED = "is several recordings joined end to end; send each alone, or convert them to one"
OVERRUN = "is damaged: it holds more sound than its header states"


@dataclass(frozen=True)
class Chunks:
    """How a format lays out its top level."""

    first: int  # the first one's position
    header: str  # a `struct` format, of a name and a size
    samples: bytes = b""  # the name of the one that holds uncompressed sound
    alignment: int = 1
    counts_header: bool = False


WAV = Chunks(12, "<4sI", b"data", 2)
CHUNKED = {
    b"FORM": Chunks(12, ">4sI", b"SSND", 2),
    b"caff": Chunks(8, ">4sQ", b"data"),
    b"riff": Chunks(40, "<4s12xQ", b"data", 8, counts_header=True),
}


@dataclass(frozen=True)
class WavLayout:
    start: int  # of the samples
    stop: int
    overruns: bool  # whether they go on past their stated end
    plain_rate: int | None  # if they are 16-bit PCM of one channel


def wav_layout(file: IO[bytes], size: int) -> WavLayout | Literal["joined"] | None:
    """None for any other file, and for one whose header is broken."""
    if (head := _read(file, 0, 36))[:4] not in (b"RIFF", b"RF64") or head[8:12] != b"WAVE":
        return None
    rate = None
    for name, start, stop in _chunks(file, size, WAV):
        if name == b"fmt " and stop - start >= 16:
            codec, channels, stated_rate, _, block, bits = struct.unpack("<HHIIHH", _read(file, start, 16).ljust(16))
            rate = stated_rate if (codec, channels, block, bits) == (1, 1, 2, 16) else None
        elif name == WAV.samples:
            stop = start + int.from_bytes(head[28:36], "little") if head.startswith(b"RF64") else stop
            rest = _rest(file, size, WAV, stop)
            if _begins_recording(file, size, rest):
                return "joined"
            has_ended = rest > stop + 1 and abs(rest - 8 - int.from_bytes(head[4:8], "little")) <= 1
            if stop > size or (not has_ended and _is_sound(file, size, rest)):
                is_joined = _find(file, start, WAV_HEADER) >= 0
                return "joined" if is_joined else WavLayout(start, size, stop <= size, rate)
            return WavLayout(start, stop, False, rate)
    return None


def unread_sound(file: IO[bytes], size: int) -> str | None:
    """The cause for which an AIFF, CAF, W64, AU, AVI, WMA or MP4 file cannot be read whole, if there is one."""
    head, samples_end = _read(file, 0, 8192), None
    if chunks := CHUNKED.get(head[:4]):
        samples_end = next((stop for name, _, stop in _chunks(file, size, chunks) if name == chunks.samples), size)
        rest = _rest(file, size, chunks, samples_end)
    elif head.startswith(b".snd"):
        rest = samples_end = int.from_bytes(head[4:8]) + int.from_bytes(head[8:12])
    elif head.startswith(b"\x30\x26\xb2\x75") and stated_end(head) > 0:
        rest = stated_end(head)
    elif head[8:12] == b"AVI " and 0 < (stated := int.from_bytes(head[4:8], "little")) < UNKNOWN_SIZE:
        rest = 8 + stated + stated % 2
    elif head[4:8] == b"ftyp":
        rest = _end_of_boxes(file, size)
        if not _begins_recording(file, size, rest) and _find(file, rest, FRAGMENT) >= 0:
            return "is damaged: some of its fragments cannot be reached"
    else:
        return None
    if _begins_recording(file, size, rest):
        return JOINED
    return OVERRUN if samples_end and rest - samples_end < 8 and _is_sound(file, size, rest) else None


def has_recording_after(file: IO[bytes], position: int) -> bool:
    """For a format that states no end, past its last packet. Bare frames have no header, so some are decoded."""
    if CONTAINER.search(rest := _read(file, position, SCANNED_BYTES)):
        return True
    return len(rest) >= 8 * STRAY_BYTES and _has_bare_frames(rest[len(rest) // 2 :])


def tag_bytes(file: IO[bytes], start: int, stop: int) -> int:
    """How much of this span the ID3 and APE tags that begin in it take, with their cover art."""
    count = 0
    while 0 <= (found := _find(file, start, TAG)) < stop:
        start = max(_after_tags(file, found), found + 1)
        count += min(start, stop) - found
    return count


def _read(file: IO[bytes], position: int, count: int) -> bytes:
    file.seek(min(position, 2**62))
    return file.read(count)


def _chunks(file: IO[bytes], size: int, chunks: Chunks, position: int = 0) -> Iterator[tuple[bytes, int, int]]:
    """Each one's name and the span of its content, which for the last may go past the file's end."""
    position = position or chunks.first
    for _ in range(MAX_BOXES):
        # The padding byte may have any value, and some writers leave it out.
        aligned = position + -position % chunks.alignment
        places = (aligned, position) if chunks.alignment == 2 and aligned != position else (aligned,)
        if not (found := [chunk for place in places if (chunk := _chunk_at(file, chunks, place))]):
            return
        name, start, position = next((chunk for chunk in found if chunk[2] <= size), found[0])
        yield name, start, position


def _chunk_at(file: IO[bytes], chunks: Chunks, position: int) -> tuple[bytes, int, int] | None:
    width = struct.calcsize(chunks.header)
    if len(header := _read(file, position, width)) < width or not CHUNK_NAME.fullmatch(header[:4]):
        return None
    name, length = struct.unpack(chunks.header, header)
    start = position + width
    return name, start, max(start, length + (position if chunks.counts_header else start))


def _rest(file: IO[bytes], size: int, chunks: Chunks, position: int) -> int:
    """Where the chunks that follow the samples end."""
    for _, _, stop in _chunks(file, size, chunks, position):
        if stop > size + 1 or _begins_recording(file, size, position):
            break
        position = stop
    return position


def _end_of_boxes(file: IO[bytes], size: int) -> int:
    """Where the whole boxes of the first MP4 file end."""
    end = 0
    for kind, start, stop in mp4_boxes(file, size):
        if stop > size or (start and kind == b"ftyp"):
            break
        end = stop
    return end


def _after_tags(file: IO[bytes], position: int) -> int:
    for _ in range(16):
        head = _read(file, position, 32).ljust(32, b"\0")
        if ID3.match(head):
            position += 10 + sum((byte & 0x7F) << 7 * (3 - place) for place, byte in enumerate(head[6:10]))
        elif head.startswith(b"APETAGEX"):  # a header, or else a footer
            position += 32 + int.from_bytes(head[12:16], "little") * bool(head[23] & 0x20)
        elif head.startswith(b"TAG"):
            position += 128
        else:
            break
    return position


def _begins_recording(file: IO[bytes], size: int, position: int) -> bool:
    if size - (position := _after_tags(file, position)) < STRAY_BYTES:
        return False
    head = _read(file, position, 32)
    if any(CONTAINER.match(head, padding) for padding in range(8)) or STREAM_HEADER.match(head):
        return True
    return SYNC_WORD.match(head) is not None and _has_bare_frames(_read(file, position, SCANNED_BYTES))


def _has_bare_frames(data: bytes) -> bool:
    import av

    try:
        with av.open(io.BytesIO(data), "r", options={"format_whitelist": "mp3,aac,ac3"}) as container:
            packets = itertools.islice(container.demux(audio=0), 2, 2 + BARE_FRAMES)
            return sum(len(packet.decode()) for packet in packets) >= BARE_FRAMES
    except (av.FFmpegError, IndexError, ValueError):
        return False


def _is_sound(file: IO[bytes], size: int, position: int) -> bool:
    """Whether more than tags and padding follow."""
    file.seek(min(position := _after_tags(file, position), size))
    return size - position >= STRAY_BYTES and any(block.strip(b"\0") for block in iter(lambda: file.read(2**16), b""))


def _find(file: IO[bytes], position: int, pattern: re.Pattern[bytes]) -> int:
    """Its first place from there on, or -1."""
    while len(block := _read(file, position, SCANNED_BYTES)) > 16:
        if found := pattern.search(block):
            return position + found.start()
        position += len(block) - 16
    return -1
