"""A flow's arguments and results as JSON. A value is stored only if it comes back as it was."""

import json
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from pathlib import PosixPath
from typing import Any, TypeAlias
from uuid import UUID

import pydantic

from agentgpu._flows import classes
from agentgpu._storage import records
from agentgpu._storage.records import Record
from agentgpu.errors import InvalidError

Hint: TypeAlias = Callable[[], Any]
"""Gives a type, or None. Most values are plain JSON, and never need it."""

SCALARS = frozenset({str, int, float, bool, type(None)})
_STANDARD: dict[str, type] = {
    one.__name__: one for one in (bytes, date, datetime, Decimal, PosixPath, time, timedelta, UUID)
}
_TEXT = frozenset({str})
_from_json = json.JSONDecoder().raw_decode
_CONFIG = pydantic.ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")


def no_hint() -> None:
    return None


def dump(what: str, value: Any, hint: Hint = no_hint) -> Record:
    """Its `text` is the value itself if that is a str, and else JSON, which `as` says how to read."""
    if type(value) is str:
        return {"text": value}
    if _is_plain(value, (list,)):
        return {"text": _to_json(value), "as": "json"}
    with suppress(Exception):  # The hint, its validators and the value's comparison are the user's.
        if (wanted := hint()) is not None:
            return {"text": _dump_as(adapter(wanted), value), "as": "hinted"}
    with suppress(Exception):
        if _STANDARD.get(name := type(value).__name__) is type(value):
            return {"text": _dump_as(adapter(type(value)), value), "as": name}
        if isinstance(value, pydantic.BaseModel):
            text = _dump_as(adapter(type(value)), value)
            return {"text": text, "as": "model", "class": classes.path_of(type(value))}
    if _is_plain(value, (list, tuple)):
        return {"text": _to_json(value), "as": "json"}
    raise InvalidError(
        f"{what} can't be stored: this {type(value).__name__} would not come back from JSON as it is. "
        "Use plain JSON or a pydantic model, or give it an exact type hint that pydantic can validate"
    )


def load(record: Record, hint: Hint = no_hint) -> Any:
    form, text = record.get("as"), record["text"]
    if form is None:
        return text
    wanted = hint() if form == "hinted" else _STANDARD.get(form)
    if form == "model":
        wanted = classes.find(pydantic.BaseModel, record["class"], exactly=True)
        if wanted is None:
            raise InvalidError(f"a stored value is a {record['class'][-1][1]}, and no such class is imported")
    return (
        _from_json(text.lstrip())[0] if wanted is None else adapter(wanted).validate_json(text, by_name=True)
    )


def adapter(hint: Any) -> pydantic.TypeAdapter[Any]:
    try:
        return _adapter(hint)
    except TypeError:  # It can't be hashed.
        return _adapter.__wrapped__(hint)


@lru_cache(1024)
def _adapter(hint: Any) -> pydantic.TypeAdapter[Any]:
    try:
        return pydantic.TypeAdapter(hint, config=_CONFIG)
    except pydantic.PydanticUserError:  # A class has a config of its own.
        return pydantic.TypeAdapter(hint)


def _to_json(value: Any) -> str:
    return records.encode(value).decode()


def _dump_as(kind: pydantic.TypeAdapter[Any], value: Any) -> str:
    text = kind.dump_json(value, by_alias=True, round_trip=True, warnings="error").decode()
    if (copy := kind.validate_json(text, by_name=True)) != value or type(copy) is not type(value):
        raise ValueError("it comes back changed")
    return text


def _is_plain(value: Any, lists: tuple[type, ...]) -> bool:
    """By exact types: an enum's member equals its text, but is none."""
    try:
        return type(value) in SCALARS or _has_plain_parts(value, lists)
    except RecursionError:
        return False


def _has_plain_parts(value: Any, lists: tuple[type, ...]) -> bool:
    if type(value) is dict:
        if not _TEXT.issuperset(map(type, value)):
            return False
        value = value.values()
    elif type(value) not in lists:
        return False
    if SCALARS.issuperset(map(type, value)):
        return True
    return all(type(part) in SCALARS or _has_plain_parts(part, lists) for part in value)
