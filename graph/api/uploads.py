"""Turns the pictures and videos that clients send into upright sRGB pixels, at the size that the model wants."""

import asyncio
import contextlib
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

from graph.api.media import bytes_of
from graph.config import Config
from stages.errors import BadRequest
from stages.messages import Pixels
from stages.sizes import Size, Sizes
from stages.video.messages import Clip, ClipLimits
from stages.video.reading import read_clip

MAX_SOURCES = 16
MAX_PIXELS = 8192 * 8192
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
STILL_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")  # pictures in a video's container
VIDEO_READERS = ThreadPoolExecutor(4, "video-reader")  # bounds their memory, and leaves the other threads free


async def load_sources(given: Sequence[Any], sizes: Sizes, config: Config) -> list[tuple[Size, Pixels]]:
    """Each source's own size, and its resized pixels."""
    if len(given) > MAX_SOURCES:
        raise BadRequest("image", f"at most {MAX_SOURCES} pictures may be given, got {len(given)}")
    sources: list[tuple[Size, Pixels]] = []
    for item in given:
        sources.append(await asyncio.to_thread(_prepare, await bytes_of(item, "image", config), sizes))
        if sum(pixels.size // 3 for _, pixels in sources) > sizes.source_pixels:
            raise BadRequest("image", f"once resized, the pictures may have {sizes.source_pixels} pixels in all")
    return sources


async def load_clip(data: bytes, limits: ClipLimits) -> tuple[Size, Clip]:
    """The video's own size, and what the model keeps of it."""
    return await asyncio.wrap_future(VIDEO_READERS.submit(read_clip, data, limits))


def is_picture(data: bytes) -> bool:
    """Whether a file begins as a picture does, even one that `load_sources` will refuse."""
    try:
        Image.open(io.BytesIO(data), formats=FORMATS)
    except Exception as error:
        return not isinstance(error, Image.UnidentifiedImageError) or data[4:12] in STILL_BRANDS
    return True


def _prepare(data: bytes, sizes: Sizes) -> tuple[Size, Pixels]:
    too_large = BadRequest("image", f"may have at most {MAX_PIXELS} pixels")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        upright = _to_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise BadRequest("image", f"is not a picture in one of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadRequest("image", f"is damaged or cut off ({error})") from None
    size = Size(*upright.size)
    return size, np.asarray(upright.resize(sizes.for_source(size), Image.Resampling.LANCZOS))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)).convert("RGB")
    profile, alpha = image.info.get("icc_profile"), None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image, alpha = image.convert("RGB"), image.getchannel("A")
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # a broken profile is no reason to refuse the picture
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image.convert("RGB")
    return image if alpha is None else Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
