"""The scenes that the demo can generate, and the prompt templates that describe them."""

import random
import re
import zlib
from dataclasses import dataclass

COLOURS = {
    "red": (220, 40, 40),
    "orange": (245, 140, 25),
    "yellow": (245, 220, 45),
    "green": (45, 170, 70),
    "blue": (40, 85, 220),
    "purple": (135, 50, 185),
    "pink": (245, 135, 190),
    "white": (244, 244, 244),
    "black": (18, 18, 18),
    "grey": (128, 128, 128),
}
SHAPES = ("circle", "square", "triangle", "star", "diamond")

# Places are the nine slots of a 3x3 lattice, row by row.
PLACES = (
    ("top left", "upper left", "top-left"),
    ("top",),
    ("top right", "upper right", "top-right"),
    ("left",),
    ("centre", "center", "middle"),
    ("right",),
    ("bottom left", "lower left", "bottom-left"),
    ("bottom",),
    ("bottom right", "lower right", "bottom-right"),
)
RELATIONS = {
    "above": ("above", "above", "over", "on top of"),
    "below": ("below", "below", "under", "beneath", "underneath"),
    "left": ("left of", "to the left of", "on the left of"),
    "right": ("right of", "to the right of", "on the right of"),
}
COUNTS = (
    ("a", "a", "a", "an", "one", "1", "a single", "the", ""),
    *zip(("two", "three", "four", "five"), "2345", strict=True),
)
SIZES = {"small": ("small", "little", "tiny"), "big": ("big", "large")}
OPENINGS = ("draw", "a picture of", "an image of", "a drawing of", "please draw", "there is", "show me")
JOINS = ("and", "and", ", and", ",", "with", "next to", "beside")
BACKDROPS = ("on a {} background", "on a {} background", "on {}", "against a {} background", ", {} background")
UNKNOWN = "xyzzy"  # stands for every word outside the vocabulary


@dataclass(frozen=True)
class Group:
    """Shapes of one kind. None means that the prompt leaves it open."""

    shape: str | None
    colour: str | None
    count: int = 1
    size: str | None = None
    place: int | None = None


@dataclass(frozen=True)
class Scene:
    groups: tuple[Group, ...]
    relation: str | None = None  # of the first group to the second
    background: str | None = None

    @property
    def held_out(self) -> bool:
        """One in ten of the scenes that name a background or two groups is never trained on."""
        rich = self.background is not None or len(self.groups) > 1
        return rich and zlib.crc32(repr(self).encode()) % 10 == 0


def random_scene(rng: random.Random) -> Scene:
    background, *colours = rng.sample(list(COLOURS), 3)
    if rng.random() < 0.1:
        colours[1] = colours[0]
    kinds = [(rng.choice(SHAPES), colour if rng.random() < 0.97 else None) for colour in colours]
    sizes = [rng.choice((None, None, None, None, "small", "big")) for _ in kinds]
    places, relation = rng.sample(range(9), 2), None
    match rng.choices(("one", "related", "several", "mixed", "placed", "open"), (20, 28, 20, 20, 10, 2))[0]:
        case "one":
            groups = [Group(*kinds[0], 1, sizes[0], rng.choice((None, places[0], places[0])))]
        case "related":
            groups = [Group(*kind, 1, size) for kind, size in zip(kinds, sizes, strict=True)]
            relation = rng.choice(list(RELATIONS))
        case "several":
            groups = [Group(*kinds[0], rng.randint(2, 5))]
        case "mixed":
            groups = [Group(*kind, rng.choice((1, 1, 2, 3))) for kind in kinds]
        case "placed":
            groups = [Group(*kind, place=place) for kind, place in zip(kinds, places, strict=True)]
        case _:
            groups = [Group(None, rng.choice((None, colours[0])))]
    return Scene(tuple(groups), relation, rng.choice((None, background)))


def describe(scene: Scene, rng: random.Random, *, noise: float = 0.0) -> str:
    """A prompt for the scene. `noise` is the chance of an unknown word at each gap."""
    join = rng.choice(RELATIONS[scene.relation] if scene.relation else JOINS)
    text = f" {join} ".join(_phrase(group, rng) for group in scene.groups)
    if scene.background:
        backdrop = rng.choice(BACKDROPS).format(scene.background)
        text = f"{text} {backdrop}" if rng.random() < 0.9 else f"{backdrop.lstrip(', ')} , {text}"
    if rng.random() < 0.2:
        text = f"{rng.choice(OPENINGS)} {text}"
    text = text.replace("grey", rng.choice(("grey", "gray"))) + rng.choice(("", "", "", " ."))
    words = []
    for word in [*text.split(), ""]:
        while rng.random() < noise:
            words.append(rng.choice((UNKNOWN, UNKNOWN, UNKNOWN, ",")))
        words.append(word)
    return re.sub(r" ([,.])", r"\1", " ".join(words)).strip()


def _phrase(group: Group, rng: random.Random) -> str:
    noun = group.shape + "s" * (group.count > 1) if group.shape else UNKNOWN
    words = [rng.choice(COUNTS[group.count - 1]), group.size and rng.choice(SIZES[group.size]), group.colour, noun]
    if group.place is not None:
        corner = group.place in (0, 2, 6, 8) and rng.random() < 0.4
        words += [rng.choice(("in", "at", "on")), "the", rng.choice(PLACES[group.place]), "corner" * corner]
    return " ".join(word for word in words if word)


def vocabulary() -> list[str]:
    """Every word that `describe` uses, and the numbers that name a grid."""
    rng = random.Random(0)
    text = " ".join(describe(random_scene(rng), rng) for _ in range(5000))
    return sorted({*re.findall(r"\w+|[^\w\s]", text), *map(str, range(1, 25))} - {UNKNOWN})
