"""What the fields of all tasks share: one rule of precedence, strict values, and errors that name the field."""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, create_model, field_validator

from stages.errors import BadRequest
from stages.messages import Sampling
from stages.requests.json_limits import from_json

Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Refused = Mapping[str, tuple[Any, ...]]
SCALAR = re.compile(r"true|false|-?(0|[1-9][0-9]{0,19})(\.[0-9]{1,20})?(e[-+]?[0-9]{1,2})?", re.I | re.A)
MAX_OPTION_CHARACTERS = 4096
NESTED = ("extra_body", "extra_params", "extra_args")  # the objects in which clients put further fields


class Fields(BaseModel):
    """The fields of a request, with their types and limits. None leaves the choice to the model."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    ALIASES: ClassVar[Mapping[str, str]] = {"extra_args": "extra_params"}
    # Fields that would change the result and cannot be honoured, each with the values of it that ask for nothing.
    REFUSED: ClassVar[Refused] = {}

    @classmethod
    def parse(
        cls, given: Mapping[str, Any], options: Collection[str] = (), takes: Collection[str] = ()
    ) -> tuple[Self, list[str]]:
        """The checked fields, and the names of the unknown ones.

        `extra_params` wins over the top level and `extra_body`, and they win over the objects of `pop_blocks`.
        The model's own `options` may stand in any of these, and end up in `extra_params`. `takes` names the refused
        fields that this model can honour.
        """
        general = cls.flatten(given)
        extra = without_nulls(general.pop("extra_params", {}), "extra_params")
        layers = {**cls.pop_blocks(general), "": general, "extra_params.": extra}
        values, model_options, ignored = {}, {}, []
        for prefix, layer in layers.items():
            for name, value in layer.items():
                field = cls.ALIASES.get(name, name)
                if name in options and (layer is extra or name not in cls.model_fields):
                    model_options[name] = option_value(value, name)
                elif name in cls.REFUSED and field not in takes:
                    cls.refuse(name, value, prefix)
                elif field in cls.model_fields:
                    values[field] = value
                else:
                    ignored.append(prefix + name)
        return cls.checked({**values, "extra_params": model_options}), ignored

    @classmethod
    def flatten(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of the top level and of `extra_body`, under their own names."""
        given = without_nulls(dict(given), "body")
        general = by_name(
            [*given.items(), *without_nulls(given.get("extra_body", {}), "extra_body").items()], cls.ALIASES
        )
        general.pop("extra_body", None)
        return general

    @classmethod
    def pop_blocks(cls, general: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Takes out any nested objects of fields, and gives each under the prefix that names it in messages."""
        return {}

    @classmethod
    def refuse(cls, name: str, value: Any, prefix: str = "") -> None:
        if value not in (None, "", [], {}, *cls.REFUSED[name]):
            raise BadRequest(prefix + name, "would change the result, and this model and route cannot honour it")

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

    @classmethod
    def checked_part(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Checks the values that are fields, with none required, and passes the others through."""
        optional: dict[str, Any] = {name: (Any, None) for name, info in cls.model_fields.items() if info.is_required()}
        part = create_model(cls.__name__, __base__=cls, **optional).checked(values)
        return {**values, **part.model_dump(exclude_unset=True)}

    @classmethod
    def limits(cls, *names: str) -> dict[str, list[float | None]]:
        """The least and the greatest value of each of these fields."""
        rules = {name: cls.model_fields[name].metadata for name in names}
        return {
            name: [next((getattr(rule, end) for rule in own if hasattr(rule, end)), None) for end in ("ge", "le")]
            for name, own in rules.items()
        }

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("must not be a boolean")
        return value


def seed_of(values: Mapping[str, Any]) -> int:
    return int(values["seed"]) if values.get("seed") is not None else secrets.randbits(32)


def sampling_of(values: Mapping[str, Any]) -> Sampling:
    """Clients turn `top_k` off with 0 or with -1."""
    return Sampling(values.get("temperature", 0), values.get("top_p", 1), max(values.get("top_k", 0), 0))


def model_names(given: Mapping[str, Any]) -> list[Any]:
    """Every value that a request gives for `model`, the top level's first."""
    layers = (given, *map(given.get, NESTED))
    return [layer["model"] for layer in layers if isinstance(layer, Mapping) and layer.get("model") is not None]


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
