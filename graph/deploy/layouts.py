"""The ways for replicas to share too few GPUs that Ray keeps to, whatever the order in which they start or restart.

A replica cannot ask Ray for a certain GPU, only for a fraction of one. The raylet puts it on the fullest GPU that has
that much left, and Serve spreads replicas over the nodes, so on several nodes it may get any GPU with room. The
fractions here therefore say nothing about memory. They are chosen so that only the intended replicas fit together.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

SPARE = 0.01  # stays free on a shared GPU, for light stages and for models that are added later
SLOT = 0.02  # the share of a replica on a reserved GPU; more than SPARE, so that it fits only where it has a slot


@dataclass(frozen=True)
class Demand:
    """What one stage needs."""

    name: str  # its address
    weight: float  # of each replica's memory, relative to the other stages
    min_replicas: int = 1
    initial_replicas: int = 1
    max_replicas: int = 1
    ranks: int = 1
    share: float | None = None  # if the config states `num_gpus`

    @property
    def config_key(self) -> str:
        """Where its model's config has its settings."""
        return f"stages.{self.name.rpartition('/')[2]}"

    @property
    def processes(self) -> int:
        return self.max_replicas * self.ranks

    @property
    def scales(self) -> bool:
        return self.min_replicas < self.max_replicas


@dataclass(frozen=True)
class Placement:
    """What one stage asks of Ray, and where that puts it."""

    share: float  # of a GPU, for each replica and rank
    max_replicas: int
    where: str  # for the log
    neighbours: frozenset[str] = frozenset()  # the stages that may be on a GPU of its, itself included
    reserved: tuple[float, ...] = ()  # shares to take before its replicas start; each leaves room for them alone


@dataclass(frozen=True)
class Layout:
    placements: dict[str, Placement]
    idle: int  # GPUs that may stay unused with every replica running
    peak: float  # the most weight that a shared GPU may get
    doubled: float  # the weight of replicas that share a GPU with their own stage, though there is another GPU
    holds_when_scaled_down: bool  # with fewer replicas too, no GPU is idle while two heavy ones share another


def best_layout(
    stages: Sequence[Demand], gpus: int, *, one_node: bool, residents: Sequence[Demand] = (), alone: bool = True
) -> Layout | None:
    """`residents` have stated shares, and are together on one of the GPUs. Unless `alone`, others need further GPUs."""
    stages = sorted(stages, key=lambda stage: (stage.ranks == 1, -stage.weight))  # ranks are never doubled up
    layouts = [*_one_shared_gpu(stages, gpus, residents)] if one_node else []
    if not residents:
        layouts += _equal_shares(stages, gpus, one_node) if one_node or alone else []
        layouts += _one_main_replica_each(stages, gpus)
        layouts += [] if one_node else _one_stage_on_all(stages, gpus)
    return min(layouts, key=_cost, default=None)


def _cost(layout: Layout) -> tuple[int, float, bool]:
    """A second replica on a stage's GPU takes memory and adds little speed, so it counts twice."""
    return layout.idle, layout.peak + layout.doubled, not layout.holds_when_scaled_down


def _one_shared_gpu(stages: Sequence[Demand], gpus: int, residents: Sequence[Demand]) -> Iterator[Layout]:
    """On one node, whole GPUs go to the heaviest stages, and all fractions gather on the one that is left.

    One stage may have several replicas on each of its GPUs, or some on the shared one. Its replicas would gather too,
    so its GPUs are first reserved but for a slot for each replica. They are then the fullest, and are filled first.
    """
    for spread in (None, *(stage for stage in stages if stage.ranks == 1)):
        others = [stage for stage in stages if stage is not spread]
        for count in range(len(others) + 1):
            alone, sharing = others[:count], others[count:]
            left = gpus - 1 - _processes(alone)
            if spread is None or left == spread.processes:
                if spread or not left:
                    yield from _with_shared_gpu([*alone, spread] if spread else alone, sharing, residents, gpus)
            elif 0 < left < spread.processes:
                for kept in range(left, spread.processes + 1):
                    yield from _with_shared_gpu(alone, sharing, residents, gpus, spread, _evenly(kept, left))


def _with_shared_gpu(
    alone: Sequence[Demand],
    sharing: Sequence[Demand],
    residents: Sequence[Demand],
    gpus: int,
    spread: Demand | None = None,
    slots: Sequence[int] = (),
) -> Iterator[Layout]:
    """`slots` are the replicas of `spread` on each of its own GPUs. Its others are on the shared GPU."""
    overflow = spread.processes - sum(slots) if spread else 0
    on_shared = {stage: stage.processes for stage in (*sharing, *residents)}
    on_shared |= {spread: overflow} if spread and overflow else {}
    # A little more stays free than on a reserved GPU, so that a reserved slot is always the tighter fit.
    room = 1 - SPARE - (overflow + 0.2) * SLOT * bool(spread) - sum((s.share or 0) * s.processes for s in residents)
    share = round_down(room / max(1, _processes(sharing)))
    smallest = min([share, *(stage.share or 0 for stage in residents)])
    if not on_shared or any(stage.ranks > 1 for stage in on_shared):
        return
    if share <= 0 or (slots and smallest <= max(slots) * SLOT + SPARE * 1.1):
        return

    def sharers(stage: Demand) -> frozenset[str]:
        return frozenset(other.name for other, count in on_shared.items() if count > (other is stage))

    shared_gpu = f"the GPU shared by {_listed([stage.name for stage in on_shared])}"
    placements = {stage.name: own_gpus(stage) for stage in alone}
    for stage in sharing:
        where = (
            shared_gpu if len(on_shared) > 1 else "one GPU for all its replicas" if sharers(stage) else "its own GPU"
        )
        placements[stage.name] = Placement(share, stage.max_replicas, where, sharers(stage))
    peak = sum(stage.weight * count for stage, count in on_shared.items())
    doubled = sum(_doubled(stage, 1, gpus) for stage in sharing)
    heavy = _heavy([*alone, *on_shared, *filter(None, [spread])])
    crowded = sum(count for stage, count in on_shared.items() if stage in heavy) > 1
    may_idle = any(stage.scales for stage in alone)
    if spread:
        where = f"{len(slots)} GPU(s) of its own for {sum(slots)} replica(s)"
        where += f", and {shared_gpu} for {overflow} more" * bool(overflow)
        neighbours = (sharers(spread) if overflow else frozenset()) | ({spread.name} if max(slots) > 1 else set())
        placements[spread.name] = Placement(SLOT, spread.max_replicas, where, neighbours, _reserving(slots, SLOT))
        peak = max(peak, spread.weight * max(slots) * (max(slots) > 1))
        doubled += _doubled(spread, len(slots) + bool(overflow), gpus)
        if max(slots) > 1:
            crowded |= spread in heavy
            may_idle |= spread.max_replicas - spread.min_replicas >= min(slots)
        elif spread.min_replicas < len(slots):  # while one of its GPUs is idle, none of its replicas is on the shared
            may_idle |= sum(count for stage, count in on_shared.items() if stage in heavy - {spread}) > 1
    yield Layout(placements, 0, peak, doubled, not (crowded and may_idle))


def _equal_shares(stages: Sequence[Demand], gpus: int, one_node: bool) -> Iterator[Layout]:
    """Several GPUs each take the same number of replicas, of whichever stages.

    On several nodes no other stage can have a whole GPU, since the fractions might first touch every one.
    """
    for count in range(len(stages) if one_node else 1):
        alone, sharing = stages[:count], stages[count:]
        left, processes = gpus - _processes(alone), _processes(sharing)
        if not 0 < left < processes or any(stage.ranks > 1 for stage in sharing):
            continue
        each = math.ceil(processes / left)
        if (share := round_down((1 - SPARE) / each)) <= SPARE:
            continue
        where = f"{left} GPU(s) shared by {_listed([stage.name for stage in sharing])}, up to {each} replicas on each"
        names = frozenset(stage.name for stage in sharing)
        placements = {stage.name: own_gpus(stage) for stage in alone}
        placements |= {stage.name: Placement(share, stage.max_replicas, where, names) for stage in sharing}
        weights = [stage.weight for stage in sharing for _ in range(stage.processes)]
        fewest = math.ceil(sum(stage.min_replicas for stage in sharing) / each)
        yield Layout(
            placements,
            idle=left - math.ceil(processes / each),
            peak=sum(weights[:each]),
            doubled=sum(_doubled(stage, math.ceil(stage.processes / each), gpus) for stage in sharing),
            holds_when_scaled_down=fewest == left and not any(stage.scales for stage in alone),
        )


def _one_main_replica_each(stages: Sequence[Demand], gpus: int) -> Iterator[Layout]:
    """Each GPU goes to one replica or rank, but for `SPARE`. All the other stages together fit in that."""
    for first in stages:
        main: list[Demand] = []
        for stage in dict.fromkeys([first, *stages]):
            main += [stage] * (_processes([*main, stage]) <= gpus)
        light = [stage for stage in stages if stage not in main]
        if not main or not light or not (placements := in_spare_room(light, main)):
            continue
        for stage in main:
            placements[stage.name] = joined_by(own_gpus(stage), [each.name for each in light])
        may_idle = any(stage.scales for stage in main)
        yield Layout(
            placements,
            idle=gpus - _processes(main),
            peak=max(stage.weight for stage in main) + sum(stage.weight * stage.processes for stage in light),
            doubled=sum(_doubled(stage, 1, gpus) for stage in light),
            holds_when_scaled_down=not may_idle or _heavy(stages).isdisjoint(light),
        )


def _one_stage_on_all(stages: Sequence[Demand], gpus: int) -> Iterator[Layout]:
    """A stage with more replicas than there are GPUs has slots reserved on each. The other stages fit in `SPARE`."""
    for spread in (stage for stage in stages if stage.ranks == 1 and stage.processes > gpus):
        light, slots = [stage for stage in stages if stage is not spread], _evenly(spread.processes, gpus)
        # As large as can be: Ray picks a node by the sum of what its GPUs have left, which must not look like a slot.
        share = round_down(0.45 / max(slots))
        if share <= SPARE or (placements := in_spare_room(light, [spread])) is None:
            continue
        where = f"{gpus} GPU(s), up to {max(slots)} replicas on each"
        where += f", which {_listed([stage.name for stage in light])} may join" if light else ""
        names = frozenset(stage.name for stage in stages)
        placements[spread.name] = Placement(share, spread.max_replicas, where, names, _reserving(slots, share))
        yield Layout(
            placements,
            idle=0,
            peak=spread.weight * max(slots) + sum(stage.weight * stage.processes for stage in light),
            doubled=sum(_doubled(stage, 1, gpus) for stage in light),
            holds_when_scaled_down=spread.max_replicas - spread.min_replicas < min(slots),
        )


def own_gpus(stage: Demand, share: float = 1.0) -> Placement:
    each = f" for each of {stage.ranks} ranks" if stage.ranks > 1 else " for each replica" * (stage.max_replicas > 1)
    return Placement(share, stage.max_replicas, "its own GPU" + each)


def joined_by(whole: Placement, names: Sequence[str]) -> Placement:
    """Whole GPUs, but for the room that these stages need."""
    where = f"{whole.where.replace('its own', 'a separate')}, which {_listed(names)} may join"
    return Placement(1 - SPARE, whole.max_replicas, where, frozenset(names))


def in_spare_room(
    stages: Sequence[Demand], hosts: Sequence[Demand], room: float = SPARE
) -> dict[str, Placement] | None:
    """Shares that together take half of the room on one GPU, so that they keep no other replica from starting."""
    share = round_down(room / 2 / max(1, _processes(stages)))
    if not share or any(stage.ranks > 1 for stage in stages):
        return None
    where = f"a GPU of {_listed([host.name for host in hosts], 'or')}"
    names = frozenset(stage.name for stage in (*stages, *hosts))
    return {stage.name: Placement(share, stage.max_replicas, where, names) for stage in stages}


def round_down(share: float) -> float:
    """Ray counts in ten-thousandths."""
    return math.floor(share * 10_000 + 1e-6) / 10_000


def _processes(stages: Sequence[Demand]) -> int:
    return sum(stage.processes for stage in stages)


def _heavy(stages: Sequence[Demand]) -> set[Demand]:
    """Those with over half the weight of the heaviest."""
    return {stage for stage in stages if 2 * stage.weight > max(other.weight for other in stages)}


def _doubled(stage: Demand, used: int, gpus: int) -> float:
    return stage.weight * (min(stage.processes, gpus) - used)


def _evenly(replicas: int, gpus: int) -> list[int]:
    return [(replicas + index) // gpus for index in range(gpus)]


def _reserving(slots: Sequence[int], share: float) -> tuple[float, ...]:
    return tuple(round_down(1 - SPARE - count * share) for count in slots)


def _listed(names: Sequence[str], word: str = "and") -> str:
    return f"{', '.join(names[:-1])} {word} {names[-1]}" if len(names) > 1 else names[0]
