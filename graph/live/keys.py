"""Adds, changes and removes API keys. Only a digest of a secret is stored."""

import asyncio
import contextlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

from pydantic import Field, SecretStr

from graph.config.api_keys import ApiKey, generate_secret, parse_key
from graph.config.key_ring import KeyRing
from graph.live.edit import ChangeFields, Edit
from graph.live.state import State
from graph.live.stored import Stored
from graph.storage.changes import Change
from stages.errors import BadRequest, Conflict, NotFound

KIND = "key"


class AddKey(ChangeFields):
    name: str
    key: SecretStr | None = None  # the secret. By default a new key gets a random one, and a replaced key keeps its own
    models: list[str] | str | None = None
    requests_per_minute: int | None = Field(None, ge=1)
    max_in_flight: int | None = Field(None, ge=1)
    replace: bool = False

    @classmethod
    def from_request(cls, given: Mapping[str, Any]) -> Self:
        """No error quotes the secret."""
        if not isinstance(given.get("key", ""), str):
            raise BadRequest("key", "must be a string")
        for name in sorted(given.keys() - cls.model_fields.keys()):
            raise BadRequest(name, f"is not a field of a key; they are {', '.join(cls.model_fields)}")
        return cls.checked(given)


def stated(state: State, model: str | None, name: str) -> dict[str, Any] | None:
    return key.model_dump(mode="json", exclude_none=True) if (key := _find(state, name)) else None


async def add(edit: Edit, fields: AddKey) -> Change:
    if (old := _find(edit.state, fields.name)) and not fields.replace:
        raise Conflict(f"name: there is a key {fields.name!r} already; set replace to give it these settings")
    secret = SecretStr(generate_secret()) if fields.key is None else fields.key
    if not all(33 <= ord(letter) <= 126 for letter in secret.get_secret_value()):
        raise BadRequest("key", "may have only ASCII letters, digits and signs, since it is sent in a header")
    if secret == edit.runtime.config.admin_key:
        raise BadRequest("key", "must not be the admin key")
    try:
        key = await asyncio.to_thread(parse_key, fields.model_dump(exclude={"replace"}) | {"key": secret})
    except ValueError as error:
        raise BadRequest(str(error)) from None
    for name in sorted({*(key.models or ())} - {*edit.state.models, *edit.runtime.config.aliases}):
        raise BadRequest("models", f"this server has only {', '.join(edit.state.models)}, got {name!r}")
    if fields.key is None and old:
        key = key.model_copy(update={"digest": old.digest, "sha256": old.sha256})
    elif fields.key is None:
        edit.reply["key"] = secret.get_secret_value()
    if not edit.state.keys:
        edit.reply["notice"] = "A key is now needed. `stagegraph assign` gives one the jobs that were made with none."
    (ring := KeyRing(edit.state.keys)).put(key)
    edit.state = replace(edit.state, keys=ring.keys)
    revoked = (old.digest,) if old and old.digest != key.digest else ()
    return Change(KIND, None, fields.name, key.model_dump(mode="json"), revoked=revoked)


async def remove(edit: Edit, model: str | None, name: str) -> Change:
    if (old := _find(edit.state, name)) is None:
        raise NotFound(f"name: this server has no key {name!r}")
    if len(edit.state.keys) == 1:
        raise Conflict("name: this is the last key, and no client could call the server without it; add another first")
    edit.state = without_secrets(edit.state, [old.digest])
    return Change(KIND, None, name, None, revoked=(old.digest,))


def restored(configured: State, stored: Stored) -> tuple[State, list[Change]]:
    """The state with the stored changes of keys, and those of them that the config has overruled."""
    ring, made, overruled = KeyRing(without_secrets(configured, stored.revoked).keys), [], []
    for change in (each for each in stored.changes if each.kind == KIND):
        in_config, value = stated(configured, None, change.name), change.value
        if value and in_config != change.stated:
            # An entry that was edited, but still has a secret that the change took away, gives only its limits.
            is_old = in_config is not None and in_config["digest"] in change.revoked
            value = {**(in_config or {}), "digest": value["digest"]} if is_old else None
        with contextlib.suppress(Conflict):  # the config has given its secret to another name
            if value:
                ring.put(ApiKey.model_validate(value))
            if value or not change.value:
                made += [change] if value or not ring.find(change.name) else []
                continue
        overruled.append(change)
    return replace(configured, keys=ring.keys, changes=tuple(made)), overruled


def without_secrets(state: State, digests: Collection[str]) -> State:
    return replace(state, keys=tuple(key for key in state.keys if key.digest not in digests))


def _find(state: State, label: str) -> ApiKey | None:
    return next((key for key in state.keys if key.label == label), None)
