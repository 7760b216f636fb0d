"""The step cache's settings, with vLLM-Omni's names and defaults. Imports no torch."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class CacheConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    Fn_compute_blocks: int = Field(
        default=1, ge=0, description="The first blocks, which always run. Only a static mask can do with 0."
    )
    Bn_compute_blocks: int = Field(default=0, ge=0, description="The last blocks, which always run.")
    max_warmup_steps: int = Field(default=4, ge=0, description="The first steps, which are always computed.")
    residual_diff_threshold: float = Field(
        default=0.24,
        ge=0,
        description="A step is skipped if the first blocks' residual has changed by less than this. 0 turns the cache "
        "off.",
    )
    max_continuous_cached_steps: int = Field(
        default=3, ge=-1, description="The most steps to skip in a row, or -1 for no limit."
    )
    max_cached_steps: int = Field(default=-1, ge=-1, description="The most steps to skip in all, or -1 for no limit.")
    enable_taylorseer: bool = Field(default=False, description="Extrapolates the cached result with TaylorSeer.")
    taylorseer_order: int = Field(default=1, ge=1, le=4, description="The order of that extrapolation.")
    scm_steps_mask_policy: Literal["slow", "medium", "fast", "ultra"] | None = Field(
        default=None, description="A mask of the steps that must be computed. It is used at 4, 6, and 8 or more steps."
    )
    scm_steps_policy: Literal["dynamic", "static"] = Field(
        default="dynamic", description="`static` skips all steps outside the mask, up to the limits that you state."
    )
    num_inference_steps: int | None = Field(
        default=None, description="Accepted and unused, since each request has its own step count."
    )
    force_refresh_step_hint: int | None = Field(
        default=None, ge=1, description="Resets the cache after this many steps."
    )
    force_refresh_step_policy: Literal["once", "repeat"] = Field(
        default="once", description="Whether that reset happens once or repeats."
    )

    @model_validator(mode="after")
    def _can_decide(self) -> Self:
        if not self.Fn_compute_blocks and not (self.scm_steps_mask_policy and self.scm_steps_policy == "static"):
            raise ValueError("Fn_compute_blocks may be 0 only with scm_steps_mask_policy and a static scm_steps_policy")
        return self
