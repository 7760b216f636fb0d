"""A rule-based evaluator: detects the shapes in an image, and checks whether they match a scene.

`python -m training.judge --size 256x256` scores a running server on prompts that the demo never trained on.
"""

import argparse
import base64
import io
import itertools
import random
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import httpx
import numpy as np
from PIL import Image
from scipy import ndimage

from training.pictures import NAMES, silhouette
from training.scenes import COLOURS, SHAPES, Group, Scene, describe, random_scene


class Blob(NamedTuple):
    shape: str | None  # None if it is none of the shapes
    colour: str
    x: float  # of its centre, as a share of the width
    y: float
    side: float  # as a share of the picture's shorter side


def detect_shapes(image: Image.Image) -> tuple[str, list[Blob]]:
    """Returns the background's colour, and every connected region that differs from it."""
    pixels, palette = np.asarray(image.convert("RGB"), np.float32), np.array(list(COLOURS.values()), np.float32)
    background_rgb = np.median(pixels, axis=(0, 1))
    distance = np.linalg.norm(pixels - background_rgb, axis=2)
    labels, _ = ndimage.label(distance > 45)
    blobs = []
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        mask = labels[rows, columns] == label
        if mask.sum() < (min(image.size) / 40) ** 2:
            continue
        shape_rgb = np.median(pixels[rows, columns][mask], axis=0)
        mask &= distance[rows, columns] > np.linalg.norm(shape_rgb - background_rgb) / 2
        fits = {shape: _overlap(mask, shape) for shape in SHAPES}
        best = max(fits, key=fits.__getitem__)
        known = fits[best] > 0.8 and 0.8 < mask.shape[0] / mask.shape[1] < 1.25
        x, y = (columns.start + columns.stop) / 2 / image.width, (rows.start + rows.stop) / 2 / image.height
        colour = NAMES[np.linalg.norm(palette - shape_rgb, axis=1).argmin()]
        blobs.append(Blob(best if known else None, colour, x, y, max(mask.shape) / min(image.size)))
    return NAMES[np.linalg.norm(palette - background_rgb, axis=1).argmin()], blobs


def _overlap(mask: np.ndarray, shape: str) -> float:
    found, ideal = Image.fromarray(mask), silhouette(shape, 128).point(lambda value: 255 * (value > 127))
    a, b = (
        np.asarray(each.crop(each.getbbox()).resize((64, 64), Image.Resampling.NEAREST)) > 0 for each in (found, ideal)
    )
    return float((a & b).sum() / max((a | b).sum(), 1))


def shows(image: Image.Image, scene: Scene) -> bool:
    background, blobs = detect_shapes(image)
    wanted = [group for group in scene.groups for _ in range(group.count)]
    if scene.background not in (None, background) or len(blobs) != len(wanted):
        return False
    return any(
        all(map(_matches, order, wanted)) and (scene.relation is None or _related(order[0], order[1], scene.relation))
        for order in itertools.permutations(blobs)
    )


def _matches(blob: Blob, group: Group) -> bool:
    place = 3 * int(blob.y * 3) + int(blob.x * 3)
    size = "big" if blob.side > 0.25 else "small"
    asked = (group.shape, group.colour, group.place, group.size)
    found = (blob.shape, blob.colour, place, size)
    return blob.shape is not None and all(want in (None, got) for want, got in zip(asked, found, strict=True))


def _related(first: Blob, second: Blob, relation: str) -> bool:
    across, down = second.x - first.x, second.y - first.y
    along, aside = {
        "above": (down, across),
        "below": (-down, across),
        "left": (across, down),
        "right": (-across, down),
    }[relation]
    return along > 2 * abs(aside)


def unseen(seed: int = 1) -> Iterator[tuple[Scene, str]]:
    """Yields distinct held-out scenes, each with a prompt."""
    rng, given = random.Random(seed), set()
    while True:
        scene = random_scene(rng)
        if scene.held_out and scene not in given:
            given.add(scene)
            yield scene, describe(scene, rng)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--size", default="auto")
    parser.add_argument("--count", type=int, default=100)
    args = parser.parse_args()
    right, seconds = 0, []
    for seed, (scene, prompt) in enumerate(itertools.islice(unseen(), args.count)):
        began, body = time.monotonic(), {"prompt": prompt, "size": args.size, "seed": seed}
        reply = httpx.post(f"{args.url}/v1/images/generations", json=body, timeout=600).raise_for_status().json()
        seconds.append(time.monotonic() - began)
        if shows(Image.open(io.BytesIO(base64.b64decode(reply["data"][0]["b64_json"]))), scene):
            right += 1
        else:
            print(f"wrong, with seed {seed}: {prompt}")
    print(f"{right} of {args.count} right at {reply['size']}; median {statistics.median(seconds):.1f} s a picture")


if __name__ == "__main__":
    main()
