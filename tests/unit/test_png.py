"""The PNG encoder, against Pillow's decoder and encoder."""

import io
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from stages.flow import png
from tests.support.api_client import encode_image
from tests.support.sample_images import SAMPLES, noise


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
@pytest.mark.parametrize("size", [(1, 1), (1, 70), (301, 517), (140_000, 2)])
@pytest.mark.parametrize("levels", [3, 256])  # few levels make ties between the filter's neighbours
def test_the_pixels_come_back_exactly(mode, size, levels):
    values = np.random.default_rng(0).integers(levels, size=size[0] * size[1] * len(mode), dtype=np.uint8)
    data = png.encode_png(Image.frombytes(mode, size, values.tobytes()))
    Image.open(io.BytesIO(data)).verify()  # checks each chunk's CRC
    decoded = Image.open(io.BytesIO(data))
    assert (decoded.mode, decoded.size) == (mode, size)
    assert decoded.tobytes() == values.tobytes()


def test_the_chunks_hold_one_complete_zlib_stream():
    """Pillow stops at the last row, so it does not check the stream's end or its checksum."""
    file, stream = io.BytesIO(png.encode_png(noise(400))[8:]), b""
    while head := file.read(8):
        body = file.read(int.from_bytes(head[:4]) + 4)[:-4]
        stream += body * (head[4:] == b"IDAT")
    assert len(zlib.decompress(stream)) == 400 * (1 + 400 * 3)


def test_the_bytes_do_not_depend_on_the_cores(monkeypatch):
    files = set()
    for cores in (1, 7):
        with ThreadPoolExecutor(cores) as workers:
            monkeypatch.setattr(png, "_workers", workers)
            monkeypatch.setattr(png.os, "cpu_count", lambda cores=cores: cores)
            files.add(png.encode_png(noise(600)))
    assert len(files) == 1


@pytest.mark.parametrize("kind", SAMPLES)
def test_files_are_about_as_small_as_pillows(kind):
    image = SAMPLES[kind](768)
    assert len(png.encode_png(image)) < 1.15 * len(encode_image(image, compress_level=1))
