"""Encodes a PNG file on several cores, by filtering and compressing strips of rows separately.

The strips depend only on the image's size, so the file has the same bytes with any number of cores.
"""

import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIGNATURE = b"\x89PNG\r\n\x1a\n"
COLOUR_TYPES = {"L": 0, "RGB": 2, "LA": 4, "RGBA": 6}
PAETH = 4  # the filter type that begins each row
LEVEL = 1  # the default level takes several times as long, for a file about a tenth smaller
ZLIB_HEADER, LAST_BLOCK = b"\x78\x01", b"\x03\x00"  # the last block of the deflate stream is empty
STRIP_BYTES = 128 * 1024

_workers = ThreadPoolExecutor(min(os.cpu_count() or 1, 16), "png")  # zlib and NumPy release the GIL


def encode_png(image: Image.Image) -> bytes:
    """Takes an image with 8 bits a channel and no palette."""
    header = struct.pack(">IIBBBBB", image.width, image.height, 8, COLOUR_TYPES[image.mode], 0, 0, 0)
    channels = len(image.getbands())
    # The filter reads zeros above the first row and left of the first column.
    rows = np.pad(np.asarray(image).reshape(image.height, -1), ((1, 0), (channels, 0)))
    count = max(1, STRIP_BYTES // rows.shape[1])

    def compress(top: int) -> tuple[NDArray[np.uint8], bytes]:
        filtered = _paeth_filter(rows[top : top + count + 1], channels)
        # A sync flush ends on a whole byte, so the strips join into one deflate stream.
        deflate = zlib.compressobj(LEVEL, wbits=-zlib.MAX_WBITS)
        data = deflate.compress(filtered.data) + deflate.flush(zlib.Z_SYNC_FLUSH)
        return filtered, _chunk(b"IDAT", ZLIB_HEADER * (top == 0) + data)

    chunks, checksum = [_chunk(b"IHDR", header)], zlib.adler32(b"")
    for filtered, chunk in _workers.map(compress, range(0, image.height, count)):
        checksum = zlib.adler32(filtered.data, checksum)
        chunks.append(chunk)
    return b"".join([SIGNATURE, *chunks, _chunk(b"IDAT", LAST_BLOCK + checksum.to_bytes(4)), _chunk(b"IEND", b"")])


def _paeth_filter(rows: NDArray[np.uint8], channels: int) -> NDArray[np.uint8]:
    """Filters all but the first row and the first pixel of each row, which serve only as neighbours."""
    left, above, corner = rows[1:, :-channels], rows[:-1, channels:], rows[:-1, :-channels]
    across, down = (np.subtract(each, corner, dtype=np.int16) for each in (above, left))
    # The prediction is the neighbour nearest to left + above - corner. These are their distances from it.
    to_left, to_above, to_corner = np.abs(across), np.abs(down), np.abs(across + down)
    # Multiplying by a mask is several times as fast as `np.where`, and the arithmetic wraps around as PNG's does.
    prediction = corner + (above - corner) * (to_above <= to_corner)
    prediction += (left - prediction) * (to_left <= np.minimum(to_above, to_corner))
    filtered = np.full((len(left), 1 + left.shape[1]), PAETH, np.uint8)
    np.subtract(rows[1:, channels:], prediction, out=filtered[:, 1:])
    return filtered


def _chunk(kind: bytes, data: bytes) -> bytes:
    return len(data).to_bytes(4) + kind + data + zlib.crc32(data, zlib.crc32(kind)).to_bytes(4)
