"""Turns the configuration into one checked plan for each stage, before anything is deployed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from safetensors import SafetensorError

from graph.config import Config, StageConfig
from graph.placement import count_gpus, place
from stages.ar.choice import check_options
from stages.contract import Model, StageOptions, StageSpec
from stages.errors import BadSetup
from stages.weights.names import Scaling, lora_file
from stages.weights.store import fresh_folder


@dataclass(frozen=True)
class Plan:
    spec: StageSpec
    options: StageOptions
    replicas: int
    share: float  # of a GPU, for each rank
    holds: bool  # new work, while the stage that it feeds has a backlog


def plan(config: Config, *models: Model) -> list[Plan]:
    tuning = _tuning(config, models)
    specs = [replace(spec, checkpoint=spec.checkpoint or model.checkpoint) for model in models for spec in model.stages]
    configs = _stage_configs(config, specs)
    shares = place(specs, configs, count_gpus() if config.num_gpus is None else config.num_gpus)
    plans = []
    for spec in specs:
        assert spec.checkpoint is not None
        stage, share = configs[spec.name], shares[spec.name]
        given = stage.given()
        shared = spec.feeds is not None and 0 < share < 1 and 0 < shares[spec.feeds.stage] < 1
        holds = given.pop("hold_for_backlog", shared)
        if given.get("quantization") == "none":
            del given["quantization"]
        options = StageOptions(spec.checkpoint, gpu=share > 0, **given, **(tuning if spec.trainable else {}))
        _check(spec, options)
        plans.append(Plan(spec, options, stage.num_replicas, share, holds))
    return plans


def _tuning(config: Config, models: Sequence[Model]) -> dict[str, Any]:
    """The options of a stage whose weights can change."""
    if not any(spec.trainable for model in models for spec in model.stages):
        for key in (key for key in ("loras", "weights_dir", "weights_store") if getattr(config, key)):
            raise BadSetup(f"{key}: no stage of this model takes LoRAs or weight updates")
        return {}
    for key in ("weights_dir", "weights_store"):
        if (folder := getattr(config, key)) and not (config.admin_key and folder.expanduser().is_dir()):
            raise BadSetup(f"{key}: {folder} must be a folder, and admin_key must be set")
    loras = {name: lora_file(path.expanduser().resolve()) for name, path in config.loras.items()}
    for name, file in loras.items():
        try:
            Scaling.stored_with(file)
        except (OSError, ValueError, SafetensorError) as error:
            raise BadSetup(f"loras.{name}: cannot use {file}: {error}") from None
    store = fresh_folder(config.weights_store) if config.admin_key else None
    return {"loras": {name: str(file) for name, file in loras.items()}, "store": store}


def _keys(spec: StageSpec) -> set[str]:
    return {"enforce_eager", *spec.settings} | ({"hold_for_backlog"} if spec.feeds else set())


def _stage_configs(config: Config, specs: list[StageSpec]) -> dict[str, StageConfig]:
    """Each stage's own keys, over those of the top level that it has."""
    keys, general = {spec.name: _keys(spec) for spec in specs}, config.given()
    for key in sorted(general.keys() - set().union(*keys.values())):
        raise BadSetup(f"{key}: no stage of this model has this setting")
    for name, stage in config.stages.items():
        if name not in keys:
            raise BadSetup(f"stages.{name}: this model has no such stage; its stages are {', '.join(keys)}")
        for key in sorted(stage.given().keys() - keys[name]):
            raise BadSetup(f"stages.{name}.{key}: this stage has no such setting")
    configs = {}
    for spec in specs:
        stage = config.stages.get(spec.name, StageConfig())
        if spec.cpu_only and stage.num_gpus:
            raise BadSetup(f"stages.{spec.name}.num_gpus: this stage runs only on the CPU")
        values = {key: general[key] for key in keys[spec.name] & general.keys()} | stage.given()
        configs[spec.name] = stage.model_copy(update=values | ({"num_gpus": 0} if spec.cpu_only else {}))
    return configs


def _check(spec: StageSpec, options: StageOptions) -> None:
    check_options(options)
    if options.speculative_tokens and (options.deterministic or options.engine != "builtin"):
        raise BadSetup("speculative_tokens: needs the built-in engine, and cannot go with deterministic")
    if options.enable_cpu_offload and options.ranks > 1:
        raise BadSetup("enable_cpu_offload: cannot go with several ranks; enable_layerwise_offload can")
    if options.cache and (always := options.cache.Fn_compute_blocks + options.cache.Bn_compute_blocks) >= spec.blocks:
        raise BadSetup(
            f"cache_config: Fn_compute_blocks and Bn_compute_blocks add up to {always}, "
            f"which leaves none of the {spec.blocks} blocks of stage {spec.name} to skip"
        )
