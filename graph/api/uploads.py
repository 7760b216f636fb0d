"""Turns the pictures and videos that clients send into upright sRGB pixels, at the size that the model wants."""

import asyncio
import contextlib
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, TiffImagePlugin

from graph.api.media import bytes_of
from graph.config import Config
from stages.errors import BadRequest
from stages.messages import Pixels
from stages.sizes import Size, Sizes
from stages.transparency import background_for, flatten
from stages.video.messages import Clip, ClipLimits
from stages.video.reading import read_clip

MAX_SOURCES = 16
MAX_PIXELS = 8192 * 8192
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
STILL_BRANDS = (b"ftypheic", b"ftypheix", b"ftypmif1")  # pictures in a video's container
TIFF_PREVIEW_OR_MASK = 0b101  # bits of NewSubfileType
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
    """Whether a file begins as a picture does, even one that `load_sources` will refuse. An animated GIF is a video."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        return not (image.format == "GIF" and _has_more_frames(image))
    except Exception as error:
        return not isinstance(error, Image.UnidentifiedImageError) or data[4:12] in STILL_BRANDS


def _prepare(data: bytes, sizes: Sizes) -> tuple[Size, Pixels]:
    too_large = BadRequest("image", f"may have at most {MAX_PIXELS} pixels")
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if _has_more_frames(image):
            raise BadRequest("image", "has several frames or pages, and only one could be used; send that one alone")
        upright = _to_rgb(ImageOps.exif_transpose(image))
    except BadRequest:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise BadRequest("image", f"is not a picture in one of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadRequest("image", f"is damaged or cut off ({error})") from None
    size = Size(*upright.size)
    return size, np.asarray(upright.resize(sizes.for_source(size), Image.Resampling.LANCZOS))


def _has_more_frames(image: Image.Image) -> bool:
    """A camera's JPEG (MPO) and a TIFF may also hold previews or masks of their one picture."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return True
    image.seek(1)
    is_page = not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & TIFF_PREVIEW_OR_MASK
    image.seek(0)
    return is_page


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    profile, alpha, background = image.info.get("icc_profile"), None, None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        image, alpha, background = image.convert("RGB"), image.getchannel("A"), background_for(image)
    if profile:
        with contextlib.suppress(ImageCms.PyCMSError):  # a broken profile is no reason to refuse the picture
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image if alpha is None else flatten(image, alpha, background)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Grey in 16 bits, which `convert` would clip to white, or in floats up to 1, which it would round to black."""
    values = np.asarray(image)
    if image.mode == "F":
        return (image.point(lambda value: value * 255 + 0.5) if values.max() <= 1 else image).convert("L")
    grey = Image.fromarray((values.clip(0, 65535) >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey
