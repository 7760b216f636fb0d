"""Square RGB images of the kinds that compress differently, each made by a function of its side."""

import numpy as np
from PIL import Image, ImageDraw


def noise(side):
    return Image.fromarray(np.random.default_rng(0).normal(128, 40, (side, side, 3)).clip(0, 255).astype(np.uint8))


def shapes(side):
    image = Image.new("RGB", (side, side), "white")
    ImageDraw.Draw(image).circle((side / 3, side / 3), side / 4, "red")
    ImageDraw.Draw(image).regular_polygon((side * 2 / 3, side * 2 / 3, side / 4), 3, 10, "navy")
    return image


def text(side):
    image = Image.new("RGB", (side, side), "ivory")
    for top in range(0, side, 32):
        line = f"The quick brown fox jumps over the lazy dog, and does so {top**2} more times before dusk"
        ImageDraw.Draw(image).text((5, top), line[top % 7 :], "black", font_size=26)
    return image


def photograph(side):
    from skimage.data import astronaut

    return Image.fromarray(astronaut()).resize((side, side), Image.Resampling.LANCZOS)


SAMPLES = {make.__name__: make for make in (noise, shapes, text, photograph)}
