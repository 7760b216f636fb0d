"""The operator's settings: read from YAML and arguments, checked once, then frozen."""

import difflib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationError

from graph.scaling_config import ClusterKeys, ScalingKeys
from graph.service_config import ServiceKeys
from stages.errors import BadSetup
from stages.flow.cache_config import CacheConfig

# Beside the packages in a checkout; inside this one in a wheel.
SHIPPED = next(
    (folder for folder in [Path(__file__).parent / "configs"] if folder.is_dir()), Path(__file__).parents[1] / "configs"
)

Name = Annotated[str, Field(min_length=1)]
Names = Annotated[
    tuple[Name, ...], BeforeValidator(lambda given: given.split(",") if isinstance(given, str) else given)
]


def _from_json(given: Any) -> Any:
    """On the command line, a mapping arrives as text."""
    return json.loads(given) if isinstance(given, str) else given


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
    num_gpus: float | None = Field(
        default=None, ge=0, le=1
    )  # for each replica and rank; None leaves it to the placement

    @property
    def ranks(self) -> int:
        return (self.cfg_parallel_size or 1) * (self.ulysses_degree or 1)


class ModelConfig(Settings):
    """One model, with any voice beside it."""

    model: Name | None = None
    served_model_name: Name | None = None
    speech_model: Name | None = None  # None is the default voice if no model is named; "none" is none
    aligner: Name | None = None  # None is the speech model's usual one; "none" is none
    load_format: Literal["auto", "dummy"] = "auto"
    loras: Annotated[dict[Name, Path], BeforeValidator(_from_json)] = {}
    stages: dict[str, StageConfig] = {}


class Config(ModelConfig, ClusterKeys, ServiceKeys):
    models: Annotated[tuple[ModelConfig, ...], BeforeValidator(_from_json)] = ()  # beside `model`, or in its place
    voices_dir: Path | None = None  # for uploaded voices; None is the user's data folder
    num_gpus: int | None = Field(default=None, ge=0)  # to place the stages on; None counts this machine's
    allowed_media_hosts: Names = ()
    max_body_mb: int = Field(default=64, ge=1)
    max_wait_s: float = Field(default=600, gt=0)  # of work ahead, past which a request is refused
    max_requests: int = Field(default=1024, ge=1)  # of one model on one ingress, running or waiting
    deadline_s: float | None = Field(default=None, gt=0)
    max_retries: int = Field(default=2, ge=0, le=10)
    admin_key: SecretStr | None = None  # with none, weights cannot be updated
    weights_dir: Path | None = None  # from which an update may name files
    weights_store: Path | None = None  # in which the server keeps its copy of updates; None is the temporary folder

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
        values = {**_read(str(name)), **values}
    values["admin_key"] = str(values.get("admin_key") or os.environ.get("STAGEGRAPH_ADMIN_KEY", "")) or None
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        if first["type"] != "extra_forbidden":
            raise BadSetup(f"{key}: {first['msg']}, got {first['input']!r}") from None
        known = list(StageConfig.model_fields) if len(first["loc"]) > 1 else ["config", *Config.model_fields]
        if "cache_config" in first["loc"][:-1]:
            known = list(CacheConfig.model_fields)
        close = difflib.get_close_matches(str(first["loc"][-1]), known, 1)
        hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
        raise BadSetup(f"{key}: unknown config key; {hint}") from None


def _read(name: str) -> dict[str, Any]:
    candidates = (Path(name).expanduser(), SHIPPED / name, SHIPPED / f"{name}.yaml")
    path = next((path for path in candidates if path.is_file()), None)
    if path is None:
        shipped = ", ".join(sorted(path.stem for path in SHIPPED.glob("*.yaml")))
        raise BadSetup(f"config: {name!r} is neither a file nor a shipped config ({shipped})")
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise BadSetup(f"config: cannot read {path}: {error}") from None
    if not isinstance(content, dict | None):
        raise BadSetup(f"config: {path} must hold keys and values")
    return content or {}
