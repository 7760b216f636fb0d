"""The operator's settings: read from YAML and arguments, checked once, then frozen."""

import contextlib
import difflib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, SecretStr, ValidationError

from graph.config import files
from graph.config.defaults import Defaults
from graph.config.network import NetworkKeys
from graph.config.scaling import ClusterKeys, ScalingKeys
from graph.config.service import ServiceKeys
from stages.cache_config import CacheConfig
from stages.errors import BadSetup

SHIPPED = files.SHIPPED
OMNI_KEYS = {"stage_args", "base_config", "pipeline", "async_chunk", "connectors", "platforms", "forced_aligner"}
log = logging.getLogger("ray.serve")

Name = Annotated[str, Field(min_length=1)]
Revision = Annotated[str, Field(pattern=r"^\w[\w.+-]*(/\w[\w.+-]*)*$")]
Names = Annotated[
    tuple[Name, ...], BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given)
]


def _from_json(given: Any) -> Any:
    """On the command line, a mapping arrives as text."""
    return json.loads(given) if isinstance(given, str) else given


def _listed(given: Any) -> Any:
    """One number, or several joined by commas, stand for a list."""
    return str(given).split(",") if isinstance(given, str | int) else given


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Settings(Strict):
    """Keys for one stage or, at the top level, for every stage that has them. None is not given."""

    enforce_eager: bool | None = None
    step_timeout_s: float | None = Field(default=None, gt=0)
    engine: Literal["builtin", "vllm"] | None = None
    max_num_seqs: int | None = Field(default=None, ge=1, le=512)
    kv_cache_tokens: int | None = Field(default=None, ge=1)
    hold_for_backlog: bool | None = None
    speculative_tokens: int | None = Field(default=None, ge=0, le=31)
    deterministic: bool | None = None
    quantization: Literal["none", "fp8", "int8"] | None = None
    cache_backend: Literal["none", "cache_dit"] | None = None
    cache_config: Annotated[CacheConfig | None, BeforeValidator(_from_json)] = None
    enable_cpu_offload: bool | None = None
    enable_layerwise_offload: bool | None = None
    vae_use_tiling: bool | None = None
    cfg_parallel_size: int | None = Field(default=None, ge=1, le=4)
    ulysses_degree: int | None = Field(default=None, ge=1, le=16)

    def given(self) -> dict[str, Any]:
        return {name: value for name in Settings.model_fields if (value := getattr(self, name)) is not None}


class StageConfig(Settings, ScalingKeys):
    num_gpus: float | None = Field(default=None, ge=0, le=1)  # for each replica and rank; None is the placement's
    env: dict[Name, Annotated[str, BeforeValidator(str)]] = {}  # of its processes

    @property
    def ranks(self) -> int:
        return (self.cfg_parallel_size or 1) * (self.ulysses_degree or 1)


class ModelConfig(Settings):
    """One model, with any voice beside it."""

    model: Name | None = None
    revision: Revision | None = None  # of a hub id: a branch, tag or commit; None is its default branch
    served_model_name: Name | None = None
    speech_model: Name | None = None  # None is the default voice if no model is named; "none" is none
    speech_model_revision: Revision | None = None
    aligner: Name | None = None  # None is the speech model's usual one; "none" is none
    aligner_revision: Revision | None = None
    load_format: Literal["auto", "dummy"] = "auto"
    loras: Annotated[dict[Name, Path], BeforeValidator(_from_json)] = {}
    defaults: Annotated[Defaults, BeforeValidator(_from_json)] = Defaults()
    stages: Annotated[dict[str, StageConfig], BeforeValidator(_from_json)] = {}


class Config(ModelConfig, ClusterKeys, NetworkKeys, ServiceKeys):
    models: Annotated[tuple[ModelConfig, ...], BeforeValidator(_from_json)] = ()  # beside `model`, or in its place
    voices_dir: Path | None = None  # for uploaded voices; None is the user's data folder
    num_gpus: int | None = Field(default=None, ge=0)  # to place the stages on; None counts them
    devices: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_listed)] = ()  # this machine's GPUs to use
    allowed_media_hosts: Names = ()
    max_body_mb: int = Field(default=64, ge=1)
    max_decode_mb: int = Field(default=2048, ge=1)  # on one ingress, for uploads that are decoded or wait for a stage
    max_wait_s: float = Field(default=600, gt=0)  # of work ahead, past which a request is refused
    max_requests: int = Field(default=1024, ge=1)  # of one model on one ingress, running or waiting
    deadline_s: float | None = Field(default=None, gt=0)
    drain_timeout_s: float = Field(default=600, ge=0, le=86_400)  # for open requests to finish at a shutdown
    max_retries: int = Field(default=2, ge=0, le=10)
    admin_key: SecretStr | None = None  # with none, weights cannot be updated
    weights_dir: Path | None = None  # from which an update may name files
    weights_store: Path | None = None  # in which the server keeps its copy of updates; None is the temporary folder

    @property
    def stated_gpus(self) -> int | None:
        counts = [count for count in (self.num_gpus, len(set(self.devices)) or None) if count is not None]
        return min(counts, default=None)

    @property
    def sections(self) -> list[ModelConfig]:
        """Those of `models` take the top level's `load_format` unless they have their own."""
        usual = {"load_format": self.load_format}
        listed = [
            each if "load_format" in each.model_fields_set else each.model_copy(update=usual) for each in self.models
        ]
        return listed if listed and self.model is None else [self, *listed]


def load_config(args: Mapping[str, Any]) -> Config:
    """Arguments win over the file that `config` names."""
    values = dict(args)
    if (name := values.pop("config", None)) is not None:
        stored = _read(files.find(str(name)), values)
        for key in values.keys() & stored.keys() & {"stages", "defaults"}:
            with contextlib.suppress(ValueError):  # reported below
                values[key] = files.merged(stored[key], _from_json(values[key]))
        values = stored | values
    values["admin_key"] = str(values.get("admin_key") or os.environ.get("STAGEGRAPH_ADMIN_KEY", "")) or None
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] != "extra_forbidden":
            raise BadSetup(f"{key}: {first['msg']}, got {first['input']!r}") from None
        known = _keys_beside(first["loc"])
        close = difflib.get_close_matches(str(first["loc"][-1]), known, 1)
        hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
        raise BadSetup(f"{key}: unknown config key; {hint}") from None


def _read(path: Path, args: Mapping[str, Any]) -> dict[str, Any]:
    content = files.read(path)
    if content.keys().isdisjoint(OMNI_KEYS) and not isinstance(content.get("stages"), list):
        return content
    from graph.config.vllm_omni import translate  # which needs this module's keys

    values, lines = translate(path, content, args)
    for line in lines:
        log.info("%s", line)
    return values


def _keys_beside(location: Sequence[Any]) -> list[str]:
    holders: dict[str, type[BaseModel]] = {"cache_config": CacheConfig, "defaults": Defaults}
    holders |= {"stages": StageConfig, "models": ModelConfig}
    holder = next((holder for name, holder in holders.items() if name in location[:-1]), None)
    return list(holder.model_fields) if holder else ["config", *Config.model_fields]
