"""What the fields of all routes share: strict values, and errors that name the field."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from stages.errors import BadRequest

Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]


class Fields(BaseModel):
    """None leaves the choice to the model."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("must not be a boolean")
        return value

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ")
            if first["type"] != "missing":
                cause += f", got {_brief(first['input'])}"
            raise BadRequest(str(first["loc"][0]) if first["loc"] else "body", cause) from None


def _brief(value: Any) -> str:
    if isinstance(value, str) and len(value) > 40:
        return f"{len(value)} characters"
    return repr(value)[:40] if isinstance(value, str | int | float) else f"a {type(value).__name__}"
