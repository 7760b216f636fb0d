"""The step cache's settings, with vLLM-Omni's names and defaults. Imports no torch."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class CacheConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    Fn_compute_blocks: int = Field(default=1, ge=1)
    Bn_compute_blocks: int = Field(default=0, ge=0)
    max_warmup_steps: int = Field(default=4, ge=0)
    residual_diff_threshold: float = Field(default=0.24, ge=0)
    max_continuous_cached_steps: int = Field(default=3, ge=-1)  # -1 is no limit
    max_cached_steps: int = Field(default=-1, ge=-1)
    enable_taylorseer: bool = False
    taylorseer_order: int = Field(default=1, ge=1, le=4)
    scm_steps_mask_policy: Literal["slow", "medium", "fast", "ultra"] | None = None
    scm_steps_policy: Literal["dynamic", "static"] = "dynamic"
    num_inference_steps: int | None = None  # accepted and unused: each request's own count is taken
    force_refresh_step_hint: int | None = Field(default=None, ge=1)
    force_refresh_step_policy: Literal["once", "repeat"] = "once"
