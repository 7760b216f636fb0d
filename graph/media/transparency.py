"""Chooses the background for a picture with transparency, since the models take only RGB. Imports no torch."""

import numpy as np
from PIL import Image

Colour = tuple[int, int, int]
WHITE, DARK, GREY = (255, 255, 255), (24, 24, 24), (128, 128, 128)
MIN_CONTRAST = 40  # in at least one channel, for a pixel to stand out from the background
MAX_HIDDEN = 0.1  # the share of the outline that a background may hide and still be taken
SAMPLE_SIDE = 1024


def background_for(image: Image.Image) -> Colour | None:
    """White, unless that would hide the outline of what this RGBA picture shows. None if it has no outline.

    Only pixels that are partly transparent or lie beside transparency count, so white inside a dark outline does not.
    """
    sample = np.asarray(image.resize([min(side, SAMPLE_SIDE) for side in image.size], Image.Resampling.NEAREST))
    alpha = np.pad(sample[..., 3], 1, mode="edge")
    own = alpha[1:-1, 1:-1]
    least = np.minimum.reduce([own, alpha[:-2, 1:-1], alpha[2:, 1:-1], alpha[1:-1, :-2], alpha[1:-1, 2:]])
    if not (outline := (own > 0) & (least < 255)).any():
        return None
    colours, weights = sample[outline, :3].astype(np.int16), own[outline] * (255.0 - least[outline])

    def hidden(background: Colour) -> float:
        share = np.average(np.abs(colours - np.array(background, np.int16)).max(1) < MIN_CONTRAST, weights=weights)
        return max(float(share), MAX_HIDDEN)

    return min((WHITE, DARK, GREY), key=hidden)


def flatten(image: Image.Image, alpha: Image.Image, background: Colour | None) -> Image.Image:
    flat = Image.new("RGB", image.size, background or WHITE)
    flat.paste(image, mask=alpha)
    return flat
