"""Validates the options in `extra_params`, which have the reference code's names. Imports no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from stages.errors import BadRequest

Scale = Annotated[float, Field(ge=0, le=20)]
Share = Annotated[float, Field(ge=0, le=1)]
MAX_STEPS = 200


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @classmethod
    def read(cls, options: Mapping[str, Any], **defaults: Any) -> Self:
        """Validates the options, with `defaults` for those that are not given."""
        try:
            return cls.model_validate(defaults | dict(options))
        except ValidationError as error:
            first = error.errors()[0]
            name = ".".join(part for part in first["loc"] if isinstance(part, str))
            cause = first["msg"].removeprefix("Value error, ")
            raise BadRequest(f"extra_params.{name}", f"{cause}, got {first['input']!r:.80}") from None


class Guidance(Options):
    """CFG and schedule options. A family's subclass restricts the fields and sets their defaults."""

    cfg_text_scale: Scale
    cfg_interval: tuple[Share, Share] = (0.4, 1.0)
    cfg_renorm_min: Share = 0.0
    cfg_renorm_type: str = "global"
    timestep_shift: float = Field(ge=0.01, le=100)

    @field_validator("cfg_interval")
    @classmethod
    def _in_order(cls, interval: tuple[float, float]) -> tuple[float, float]:
        if interval[0] > interval[1]:
            raise ValueError("must be [low, high] with 0 <= low <= high <= 1")
        return interval

    @property
    def scales(self) -> tuple[float, ...]:
        """The CFG scale of each branch after the conditional one."""
        return (self.cfg_text_scale,) if self.cfg_text_scale > 1 else ()
