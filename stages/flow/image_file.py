"""Encodes an image as a PNG, JPEG or WebP file without holding the GIL, so that other threads can launch kernels."""

import io
import os

from PIL import Image

from stages.flow.png import COLOUR_TYPES, encode_png


def encode_image_file(image: Image.Image, kind: str, quality: int) -> bytes:
    if kind == "png" and image.mode in COLOUR_TYPES:
        return encode_png(image)
    # Pillow's JPEG encoder releases the GIL only if it writes to a file descriptor.
    with os.fdopen(os.memfd_create("image"), "w+b") if hasattr(os, "memfd_create") else io.BytesIO() as file:
        image.save(file, kind, quality=quality)
        file.seek(0)
        return file.read()
