"""The pictures, audio and video that a flow takes and gives. A picture is a PIL image, and the others are files."""

import io
import math
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any

from PIL import Image
from pydantic import WithJsonSchema

from graph.media.pictures import MAX_PIXELS, read_picture
from graph.media.uploads import Uploads
from stages.errors import BadRequest, GenerationFailed
from stages.flow.image_file import encode_image_file
from stages.flow.png import COLOUR_TYPES
from stages.messages import Pixels
from stages.sizes import Size, Sizes

Media = Image.Image | os.PathLike[str] | bytes | str
MEDIA_FIELDS = {"image", "mask", "mask_image", "control_image", "ref_audio", "input_reference", "video", "file"}
MAX_TOTAL_PIXELS = 4 * MAX_PIXELS  # of one request's pictures
AS_SENT = Sizes(Size(1, 1), 1, (1, MAX_PIXELS), None, math.inf, MAX_TOTAL_PIXELS)
# How a file begins, with its extension and media type. MP3 and AAC may have no header but that of their first frame.
FILE_TYPES = (
    (rb"RIFF....WAVE", "wav", "audio/wav"),
    (rb"fLaC", "flac", "audio/flac"),
    (rb"OggS", "opus", "audio/ogg"),
    (rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb][\x10-\xef]", "mp3", "audio/mpeg"),
    (rb"\xff[\xf1\xf9][\x40-\x7f]", "aac", "audio/aac"),
    (rb"....ftypM4A", "m4a", "audio/mp4"),
    (rb"....ftyp(?!avi|hei|mif)", "mp4", "video/mp4"),
    (rb"\x1a\x45\xdf\xa3", "webm", "video/webm"),
    (rb"\x89PNG", "png", "image/png"),
    (rb"\xff\xd8\xff", "jpeg", "image/jpeg"),
    (rb"RIFF....WEBP", "webp", "image/webp"),
    (rb"GIF8", "gif", "image/gif"),
)


def media_schema(media_type: str) -> dict[str, Any]:
    return {"type": "string", "format": "data-url", "contentMediaType": media_type}


# To a flow these are `bytes`. They tell OpenAPI and the playground what kind of file a parameter or a result is.
Audio = Annotated[bytes, WithJsonSchema(media_schema("audio/*"))]
Video = Annotated[bytes, WithJsonSchema(media_schema("video/*"))]


def file_type(data: bytes) -> tuple[str, str]:
    """Its extension and its media type."""
    known = ((extension, kind) for start, extension, kind in FILE_TYPES if re.match(start, data, re.DOTALL))
    return next(known, ("bin", "application/octet-stream"))


def encode_picture(image: Image.Image, kind: str = "png", quality: int = 100) -> bytes:
    if image.mode == "F" or (image.mode.startswith("I") and (kind, image.mode) != ("png", "I;16")):
        raise GenerationFailed(f"a picture in the mode {image.mode} cannot be sent as {kind}; scale it to L or RGB")
    if kind != "png" or image.mode not in (*COLOUR_TYPES, "1", "P", "I;16"):
        image = image.convert("RGBA" if image.has_transparency_data and kind != "jpeg" else "RGB")
    return encode_image_file(image, kind, quality)


async def read_pictures(uploads: Uploads, given: Sequence[tuple[str, Any]]) -> list[Image.Image]:
    """Each field's picture, upright and at its own size: in RGB, or in RGBA if it has transparency."""
    pictures: list[Image.Image] = []

    def read(data: bytes, sizes: Sizes) -> tuple[Size, Pixels]:
        alphas = []

        def split(image: Image.Image) -> Image.Image:
            alphas.append((image := image.convert("RGBA")).getchannel("A"))
            return image.convert("RGB")

        has_alpha = (data if isinstance(data, Image.Image) else Image.open(io.BytesIO(data))).has_transparency_data
        size, pixels = read_picture(data, sizes, split if has_alpha else None)
        pictures.append(Image.fromarray(pixels))
        for alpha in alphas:
            pictures[-1].putalpha(alpha)
        return size, pixels

    total = 0
    for field, item in given:
        upload = await uploads.add_picture(await uploads.fetch(item, field), AS_SENT, field, read)
        if (total := total + math.prod(upload.size)) > MAX_TOTAL_PIXELS:
            raise BadRequest(field, f"a request's pictures may have {MAX_TOTAL_PIXELS} pixels in all")
    await uploads.decode()
    return pictures
