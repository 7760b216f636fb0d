"""Decides which stages share a replica, from the config's `colocate`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graph.config.scaling import ScalingSettings
from graph.config.schema import ModelConfig, StageConfig
from graph.deploy.layouts import Placement
from stages.contract import StageSpec
from stages.errors import BadSetup

Group = tuple[str, ...]  # the addresses of the stages of one deployment
REPLICA_KEYS = frozenset({*ScalingSettings.model_fields, "num_gpus", "env"})  # they are for a process, not a stage


def listed_groups(section: ModelConfig, specs: Mapping[str, StageSpec]) -> Iterator[Group]:
    """The groups that a section names. `specs` are its stages, by address."""
    if not isinstance(section.colocate, tuple):
        return
    addresses, seen = {spec.name: key for key, spec in specs.items()}, set[str]()
    for names in section.colocate:
        for name in names:
            if name not in addresses:
                raise BadSetup(f"colocate: this model has no stage {name!r}; its stages are {', '.join(addresses)}")
            if name in seen:
                raise BadSetup(f"colocate: stage {name} is listed twice")
            seen.add(name)
        if len(names) < 2:
            raise BadSetup(f"colocate: a group needs at least two stages, got {list(names)}")
        yield tuple(key for name, key in addresses.items() if name in names)


def automatic_groups(
    section: ModelConfig,
    specs: Mapping[str, StageSpec],
    configs: Mapping[str, StageConfig],
    placements: Mapping[str, Placement],
) -> Iterator[Group]:
    """Groups those of one model's stages that share a device when placed apart, and have no replica keys."""
    groups: list[list[str]] = []
    for key, spec in specs.items():
        if _replica_keys(section, spec) or configs[key].ranks > 1:
            continue
        group = next((each for each in groups if all(_share_a_device(key, other, placements) for other in each)), [])
        if not group:
            groups.append(group)
        group.append(key)
    return (tuple(group) for group in groups if len(group) > 1)


def shared_configs(
    section: ModelConfig, group: Group, specs: Mapping[str, StageSpec], configs: Mapping[str, StageConfig]
) -> dict[str, StageConfig]:
    """The configs of a group's stages. A replica key of any one of them holds for all."""
    stated: dict[str, tuple[str, Any]] = {}
    for key in group:
        name = specs[key].name
        if configs[key].ranks > 1:
            raise BadSetup(f"colocate: stage {name} has several ranks, and so needs a deployment of its own")
        for setting, value in _replica_keys(section, specs[key]).items():
            if (first := stated.setdefault(setting, (name, value)))[1] != value:
                raise BadSetup(f"stages.{name}.{setting}: differs from that of {first[0]}, with which it is colocated")
    values = {setting: value for setting, (_, value) in stated.items()}
    if values.get("autoscaling_config") and values.get("num_replicas", 1) != 1:
        raise BadSetup("colocate: give the stages of a group num_replicas or autoscaling_config, not both")
    if all(specs[key].cpu_only for key in group):
        values["num_gpus"] = 0
    return {key: configs[key].model_copy(update={"num_gpus": None} | values) for key in group}


def group_name(group: Sequence[str]) -> str:
    """An address, such as `piper/talker+code2wav`."""
    return "+".join([group[0], *(key.rpartition("/")[2] for key in group[1:])])


def _replica_keys(section: ModelConfig, spec: StageSpec) -> dict[str, Any]:
    stage = section.stages.get(spec.name, StageConfig())
    return {key: getattr(stage, key) for key in sorted(REPLICA_KEYS & stage.model_fields_set)}


def _share_a_device(first: str, second: str, placements: Mapping[str, Placement]) -> bool:
    if not (placements[first].share or placements[second].share):
        return True
    return second in placements[first].neighbours and first in placements[second].neighbours
