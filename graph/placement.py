"""Decides each stage's share of a GPU. Ray then picks the cards."""

import math
import os
import subprocess
from collections.abc import Mapping, Sequence

from graph.config import StageConfig
from stages.contract import StageSpec
from stages.errors import BadSetup

RANK_SHARE = 0.6


def count_gpus() -> int:
    """This machine's NVIDIA cards, as far as CUDA_VISIBLE_DEVICES shows them."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    cards = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return cards
    return min(cards, sum(name.strip() not in ("", "-1", "NoDevFiles") for name in visible.split(",")))


def place(stages: Sequence[StageSpec], configs: Mapping[str, StageConfig], gpus: int) -> dict[str, float]:
    """GPUs for each replica and rank, by stage. Replicas are dealt heaviest first, each to the lightest card.

    A stage that scales is given room for its most replicas.
    """
    shares = {name: config.num_gpus for name, config in configs.items() if config.num_gpus is not None}
    counts = {name: config.most_replicas * config.ranks for name, config in configs.items()}
    split = [name for name, config in configs.items() if gpus and config.ranks > 1 and name not in shares]
    ranks, stated = sum(counts[name] for name in split), sum(share * counts[name] for name, share in shares.items())
    if split and ranks > gpus - stated:
        raise BadSetup(f"stages.{split[0]}: its {ranks} ranks need a GPU each, and {gpus - stated:g} are free")
    # Two ranks cannot share a card, and with over half of one each, they will not.
    crowded = bool(split) and ranks > gpus - stated - 1
    shares |= dict.fromkeys(split, RANK_SHARE if crowded else 1.0)
    rest = [stage for stage in stages if stage.name not in shares]
    if not gpus or not rest:
        return {stage.name: shares.get(stage.name, 0.0) for stage in stages}
    free = round(1 - RANK_SHARE if crowded else gpus - stated - ranks, 4)
    if free <= 0:
        raise BadSetup(f"stages.{rest[0].name}.num_gpus: the other stages take all {gpus} GPU(s); state this one too")
    cards: list[list[StageSpec]] = [[] for _ in range(max(1, math.floor(free)))]
    for stage in sorted(rest, key=lambda stage: -stage.weight):
        for _ in range(configs[stage.name].most_replicas):
            min(cards, key=lambda card: sum(other.weight for other in card)).append(stage)
    for stage in rest:
        crowd = max(len(card) for card in cards if stage in card)
        shares[stage.name] = math.floor(min(free, 1) / crowd * 100) / 100
    return {stage.name: shares[stage.name] for stage in stages}


def in_words(share: float, ranks: int) -> str:
    place = "the CPU" if share == 0 else "its own GPU" if share == 1 else f"{share:g} of a GPU"
    return place if ranks == 1 else f"{place} for each of {ranks} ranks"
