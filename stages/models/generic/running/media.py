"""Turns a request's pixels into a pipeline's inputs, and a pipeline's result into the file that was asked for."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from diffusers.image_processor import VaeImageProcessor
from PIL import Image

from stages.arrays import host_copy
from stages.flow.decoder import fit_to_frame
from stages.flow.image_file import encode_image_file
from stages.messages import Picture, Pixels
from stages.models.generic.info import image_argument
from stages.models.generic.messages import Delivery, PipelineCall
from stages.requests.video import Video
from stages.sizes import Frame, Size
from stages.video.mp4 import Mp4Writer


def image_arguments(call: PipelineCall) -> dict[str, Any]:
    def image(pixels: Pixels) -> Image.Image:
        whole = Image.fromarray(pixels)
        return _on_canvas(whole, call.delivery.frame) if call.fit_images else whole

    controls = [_on_canvas(Image.fromarray(each), call.delivery.frame) for each in call.control_images]
    arguments = image_argument(call.image_name, [*map(image, call.images)], as_list=call.as_list)
    if call.control_name:
        arguments[call.control_name] = controls if len(controls) > 1 else controls[0]
    return arguments | ({} if call.mask is None else {"mask_image": image(call.mask)})


def rounding_on_device(processor: Any) -> Any:
    """A copy of an image or video processor that gives the same PIL images, and moves bytes to the host, not floats."""
    kind, stock = type(processor), VaeImageProcessor
    if (kind.pt_to_numpy, kind.numpy_to_pil) != (stock.pt_to_numpy, stock.numpy_to_pil):
        return processor

    def pt_to_numpy(images: torch.Tensor) -> Pixels:
        return host_copy((images.float() * 255).round().byte().permute(0, 2, 3, 1)).numpy()

    def numpy_to_pil(images: Pixels) -> list[Image.Image]:
        return [Image.fromarray(each[..., 0] if each.shape[-1] == 1 else each) for each in images]

    own = copy.copy(processor)
    own.pt_to_numpy, own.numpy_to_pil = pt_to_numpy, numpy_to_pil
    return own


def encode_file(batch: Sequence[Any], delivery: Delivery) -> Picture | Video:
    """Takes a pipeline's `images` or `frames`."""
    if len(batch) != 1:
        raise ValueError(f"the pipeline gave {len(batch)} results for one prompt")
    if delivery.frames is None:
        return _picture(_as_image(batch[0]), delivery)
    size, frames = delivery.frame.size, batch[0][: delivery.frames]
    writer = Mp4Writer(size, delivery.fps)
    if delivery.sound is not None:
        writer.set_sound(
            delivery.sound[:, : round(len(frames) / delivery.fps * delivery.sample_rate)], delivery.sample_rate
        )
    for image in map(_as_image, frames):
        writer.add(np.asarray(fit_to_frame(image.convert("RGB"), _frame_of(image, delivery.frame)))[None])
    return Video(writer.finish(), size, len(frames), delivery.fps)


def _picture(image: Image.Image, delivery: Delivery) -> Picture:
    frame, encoding, notices = _frame_of(image, delivery.frame), delivery.encoding, list(delivery.notices)
    if frame.scaled:
        notices.append(f"The pipeline chose the size {frame.canvas}, and its image was scaled to {frame.size}.")
    if delivery.flagged:
        notices.append("The model's safety checker flagged an image, and replaced it.")
    image = fit_to_frame(image, frame)
    if encoding.format == "raw":
        data = image.convert("RGBA" if encoding.keeps_alpha and image.mode == "RGBA" else "RGB").tobytes()
    else:
        image = image.convert("RGB") if encoding.format == "jpeg" else image
        data = encode_image_file(image, encoding.format, encoding.quality)
    return Picture(data, delivery.preview, notice=" ".join(notices) or None, flagged=delivery.flagged)


def _frame_of(image: Image.Image, frame: Frame) -> Frame:
    """Some pipelines generate at a size of their own choice, whatever they are asked for."""
    return frame if image.size == frame.canvas else Frame(frame.size, Size(*image.size), scaled=True)


def _as_image(value: Any) -> Image.Image:
    """A few pipelines give arrays from 0 to 1, or tensors with the channels first, though they are asked for PIL."""
    if isinstance(value, Image.Image):
        return value
    pixels = value.movedim(0, -1).float().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)
    return Image.fromarray(pixels if pixels.dtype == np.uint8 else (pixels.clip(0, 1) * 255).round().astype(np.uint8))


def _on_canvas(image: Image.Image, frame: Frame) -> Image.Image:
    """Resizes to the result's size, and repeats the edges into the margin that will be cropped from the result."""
    pixels = np.asarray(image.resize(frame.size, Image.Resampling.LANCZOS))
    spare = frame.canvas.height - frame.size.height, frame.canvas.width - frame.size.width
    return Image.fromarray(np.pad(pixels, [*((each // 2, each - each // 2) for each in spare), (0, 0)], "edge"))
