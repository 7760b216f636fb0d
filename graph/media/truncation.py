"""Finds out whether a file lacks data that its own headers state. FFmpeg reads such a file with no error."""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import IO

UNKNOWN_SIZE = 0x7F00_0000  # a WAV file that was written to a pipe states about 2 or 4 GiB
SLACK_BYTES = 64  # some writers count a header twice, or leave out a padding byte
MAX_BOXES = 100_000
ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def is_incomplete(file: IO[bytes], size: int) -> bool:
    """For WAV, AVI, AIFF, CAF, WMA, MP4, Matroska and Ogg. A live recording that states no size counts as complete."""
    file.seek(0)
    head = file.read(8192)
    if head[:4] in (b"RIFF", b"FORM"):
        stated = int.from_bytes(head[4:8], "little" if head[:4] == b"RIFF" else "big")
        return size + SLACK_BYTES < stated + 8 < UNKNOWN_SIZE or (head[8:12] == b"AVI " and _has_bad_chunk(file))
    if head[:4] in (b"RF64", b"caff", b"\x30\x26\xb2\x75"):
        return stated_end(head) > size + SLACK_BYTES or _has_bad_packet(file, head, size)
    if head[:4] == b"\x1a\x45\xdf\xa3":
        return _matroska_end(head) > size
    if head[4:8] == b"ftyp":
        return any(stop > size and kind in (b"mdat", b"moov", b"moof") for kind, _, stop in mp4_boxes(file, size))
    return head[:4] == b"OggS" and _has_bad_page(file)


def stated_frames(file: IO[bytes], first_packet: int) -> int:
    """Of an MP3 file, or 0. FFmpeg's duration is a guess if they are not stated, or if a large tag follows them."""
    file.seek(start := max(first_packet - 1500, 0))
    found = re.search(rb"\0(?:Xing|Info)\0\0\0(.)(....)", file.read(first_packet - start), re.DOTALL)
    return int.from_bytes(found[2]) if found and found[1][0] & 1 else 0


def stated_end(head: bytes) -> int:
    """Of an RF64, CAF or ASF file, or 0 or less if it is unknown."""
    if head.startswith(b"RF64"):
        return int.from_bytes(head[20:28], "little", signed=True)
    if head.startswith(b"caff"):
        return int.from_bytes(head.partition(b"data\0")[2][:7])
    return int.from_bytes(head.partition(ASF_FILE_PROPERTIES)[2][24:32], "little", signed=True)


def mp4_boxes(file: IO[bytes], size: int) -> Iterator[tuple[bytes, int, int]]:
    """Each top-level box's kind and span, which for the last may go past the file's end."""
    position = 0
    for _ in range(MAX_BOXES):
        file.seek(min(position, size))
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        length = long_length if length == 1 else length
        length = length or (size - position) * (kind == b"mdat")  # which then goes on to the file's end
        if length < 8:
            return
        yield kind, position, position + length
        position += length


def _matroska_end(head: bytes) -> int:
    """Where the segment ends, or 0 if its size is unknown."""
    before, _, rest = head.partition(b"\x18\x53\x80\x67")
    if not rest[:1].strip(b"\0"):
        return 0
    width = 9 - rest[0].bit_length()
    unknown = 2 ** (7 * width) - 1
    stated = int.from_bytes(rest[:width]) & unknown
    return 0 if stated == unknown else len(before) + 4 + width + stated


def _has_bad_chunk(file: IO[bytes]) -> bool:
    """Each of an AVI file's frames leads to the next one."""
    position, frames_end = 12, 0
    while file.seek(position) and len(header := file.read(12)) == 12:
        length = int.from_bytes(header[4:8], "little")
        if not re.match(rb"\w[\w ]{3}", header) or position < frames_end < position + length:
            return not frames_end or position + 1024 < frames_end < UNKNOWN_SIZE
        frames_end = position + 8 + length if header[8:] == b"movi" else frames_end
        position += 12 if header[:4] in (b"RIFF", b"LIST") else 8 + length + length % 2
    return False


def _has_bad_packet(file: IO[bytes], head: bytes, size: int) -> bool:
    """An ASF file's packets have one size, and all begin alike."""
    if (packet_bytes := int.from_bytes(head.partition(ASF_FILE_PROPERTIES)[2][76:80], "little")) < 100:
        return False
    file.seek(start := min(int.from_bytes(head[16:24], "little"), size))
    stop, beginning = min(start + int.from_bytes((header := file.read(53))[16:24], "little"), size), header[50:]
    positions = range(start + 50, stop - packet_bytes + 1, packet_bytes)
    return beginning == b"\x82\0\0" and any(file.seek(each) and file.read(3) != beginning for each in positions)


def _has_bad_page(file: IO[bytes]) -> bool:
    """FFmpeg skips a page that is cut or has a wrong checksum. Ogg's is zlib's CRC with the bits in reverse."""
    file.seek(0)
    while (header := file.read(27)).startswith(b"OggS"):
        sizes = file.read(header[-1])
        page = header[:22] + bytes(4) + header[26:] + sizes + file.read(sum(sizes))
        checksum = zlib.crc32(page.translate(BITS_REVERSED), 0xFFFFFFFF) ^ 0xFFFFFFFF
        if checksum.to_bytes(4).translate(BITS_REVERSED) != header[22:26]:
            return True
    return b"OggS" in file.read(2**20)  # anything else after the last page is a tag or padding
