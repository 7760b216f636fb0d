"""The base class of VAE stages, which decode latents to an image file of exactly the requested size."""

from abc import abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from stages.contract import Job, StageOptions
from stages.flow.image_file import encode_image_file
from stages.messages import DecodeRequest, Encoding, Latents, Picture
from stages.runtime import TorchStage
from stages.sizes import Frame, Size

LARGE_CANVAS = 1280 * 1280


@dataclass(kw_only=True, eq=False)
class DecodeJob(Job):
    message: DecodeRequest


def fit_to_frame(image: Image.Image, frame: Frame) -> Image.Image:
    if frame.scaled:
        return ImageOps.fit(image, frame.size, Image.Resampling.BICUBIC)
    left, top = (image.width - frame.size.width) // 2, (image.height - frame.size.height) // 2
    return image.crop((left, top, left + frame.size.width, top + frame.size.height))


def encode_image(image: Image.Image, request: DecodeRequest) -> Picture:
    image, encoding = fit_to_frame(image, request.frame), request.encoding
    if encoding.format == "raw":
        return Picture(image.tobytes())
    return Picture(encode_image_file(image, encoding.format, encoding.quality), request.latents.preview)


class PictureDecoder(TorchStage[DecodeJob]):
    def __init__(self, options: StageOptions) -> None:
        super().__init__(options)
        self.encoders = ThreadPoolExecutor(2)  # encodes PNG or JPEG while the GPU decodes the next image

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """Decodes normalised latents to an image (1, 3, height, width) in [-1, 1]."""

    def open(self, message: DecodeRequest) -> DecodeJob:
        return DecodeJob(message=message, step_cost=message.latents.values.size)

    def step(self, jobs: Sequence[DecodeJob]) -> None:
        for job in jobs:
            request = job.message
            picture = self.decode(self.runtime.tensor(request.latents.values, self.runtime.dtype))[0]
            if not picture.isfinite().all():
                raise FloatingPointError("the model gave a picture with values that are not finite")
            pixels = ((picture * 0.5 + 0.5).clamp(0, 1).float() * 255).round().to(torch.uint8)
            image = Image.fromarray(pixels.permute(1, 2, 0).contiguous().cpu().numpy())
            job.outputs.append(self.encoders.submit(encode_image, image, request))
            job.done = 1
            if image.width * image.height > LARGE_CANVAS:
                self.recover()  # frees gigabytes of workspace for the other stages on this GPU

    def rehearse_picture(self, side: int, shape: Sequence[int]) -> None:
        """Warms up by decoding a square image from zero latents of this shape."""
        size = Size(side, side)
        self.run_alone(DecodeRequest(Latents(np.zeros(shape, np.float32)), Frame(size, size), Encoding()))
