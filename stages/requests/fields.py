"""What the fields of all routes share: strict values, and errors that name the field."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from stages.errors import BadRequest
from stages.requests.json_limits import from_json

SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?(e[-+]?[0-9]{1,2})?", re.I | re.A)
MAX_OPTION_CHARACTERS = 4096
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


def without_nulls(value: Any, field: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise BadRequest(field, "must be a JSON object")
    return {key: item for key, item in value.items() if item is not None}


def by_name(given: Iterable[tuple[str, Any]], aliases: Mapping[str, str]) -> dict[str, Any]:
    """Each field under its own name, wherever it stood and whichever alias it had."""
    fields: dict[str, Any] = {}
    for name, value in given:
        if aliases.get(name, name) in fields:
            raise BadRequest(name, "is given twice, in two places or under two names")
        fields[aliases.get(name, name)] = value
    return fields


def scalar(value: Any) -> Any:
    """A form has only text, and a model option has no schema here to say that it is a number or a boolean."""
    return from_json(value.lower(), "body") if isinstance(value, str) and SCALAR.fullmatch(value) else value


def option_value(value: Any, field: str) -> Any:
    """A model option as JSON would give it. In a form, a list or an object is JSON text or repeated fields."""
    if isinstance(value, str) and value.startswith(("[", "{")) and len(value) <= MAX_OPTION_CHARACTERS:
        return from_json(value, field)
    return [*map(scalar, value)] if isinstance(value, list) else scalar(value)


def _brief(value: Any) -> str:
    if isinstance(value, str) and len(value) > 40:
        return f"{len(value)} characters"
    return repr(value)[:40] if isinstance(value, str | int | float) else f"a {type(value).__name__}"
