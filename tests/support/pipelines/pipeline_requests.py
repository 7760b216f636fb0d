"""The requests that the sweeps send to each tiny pipeline, and the stock pipeline's results for them."""

import inspect

import diffusers
import torch

from stages.models.generic.info import image_name
from tests.support.pipelines.pipeline_parity import load_stock, noise_image, stock_pixels

REQUESTS = (
    {"prompt": "a red cat on a mat by the door", "seed": 1, "num_inference_steps": 4, "size": "32x32"},
    {"prompt": "two dogs that run on a beach", "seed": 2, "num_inference_steps": 3, "size": "64x32"},
    {"prompt": "a blue sky over the old town", "seed": 3, "num_inference_steps": 2, "size": "32x64"},
)


def requests_for(signature, mode, case):
    for index, request in enumerate(REQUESTS):
        fields, size = request | case.fields, tuple(map(int, request["size"].split("x")))
        if signature.guidance is not None:
            fields[signature.guidance_name or "guidance_scale"] = 2.5 + index
        if "num_inference_steps" not in signature.defaults:
            del fields["num_inference_steps"]
        if mode != "text":
            fields["image"] = noise_image(*size if signature.redraws_source else (64, 64), seed=index)
        if mode == "mask":
            fields["mask_image"] = noise_image(4, 4).convert("1").convert("RGB").resize(size, 0)
        if "strength" in signature.arguments:
            fields["strength"] = 0.75
        if "_auto_resize" in signature.defaults and mode == "image":  # it would enlarge the image to a megapixel
            return
        yield fields


def stock_for(folder, class_name):
    stock = load_stock(folder)
    if class_name == type(stock).__name__:
        return stock
    kind = getattr(diffusers, class_name)
    sibling = kind(
        **{name: part for name, part in stock.components.items() if name in inspect.signature(kind).parameters}
    )
    sibling.set_progress_bar_config(disable=True)
    return sibling


def reference(stock, signature, fields):
    fields = dict(fields)
    if "max_area" in signature.defaults:
        width, height = map(int, fields["size"].split("x"))
        fields["max_area"] = width * height
    if "height" not in signature.defaults:
        del fields["size"]
    if (name := image_name(signature.defaults)) != "image" and "image" in fields:
        fields[name] = [[fields.pop("image")]]
    if "guidance_schedule" in signature.defaults:  # its default has 45 steps at 7, and then 3 at 3
        fields["guidance_schedule"] = [7.0] * (fields["num_inference_steps"] - 1) + [3.0]
    torch.manual_seed(fields["seed"] + 2**62)  # for what a pipeline samples without its generator
    return stock_pixels(stock, **fields)
