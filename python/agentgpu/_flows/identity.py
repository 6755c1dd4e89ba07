"""A call's arguments in a form that is equal in every process, to recognise the call and to show it."""

import dataclasses
import datetime
import decimal
import enum
import hashlib
import json
import pathlib
import uuid
from collections import deque
from collections.abc import Mapping
from typing import Any

import pydantic

SHOWN_CHARS_MAX = 2000
_TEXTS = (
    datetime.date,
    datetime.time,
    datetime.timedelta,
    decimal.Decimal,
    pathlib.PurePath,
    uuid.UUID,
    range,
)


def _stand_in(value: object) -> Any:
    """A handle, such as a connection, counts only by its class. An iterator is not used up."""
    if isinstance(value, pydantic.BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {one.name: getattr(value, one.name, None) for one in dataclasses.fields(value)}
    if isinstance(value, set | frozenset):
        return sorted(value, key=_to_json)
    if isinstance(value, Mapping | deque):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if isinstance(value, bytes | bytearray):
        return f"<{len(value)} bytes, {hashlib.blake2b(value, digest_size=8).hexdigest()}>"
    if isinstance(value, enum.Enum):
        return value.name
    return str(value) if isinstance(value, _TEXTS) else f"<{type(value).__name__}>"


_to_json = json.JSONEncoder(default=_stand_in, skipkeys=True, separators=(",", ":"), sort_keys=True).encode
_in_order = json.JSONEncoder(default=_stand_in, skipkeys=True, separators=(",", ":")).encode


def as_text(arguments: Mapping[str, Any]) -> str:
    try:
        return _to_json(arguments)
    except (RecursionError, TypeError, ValueError):
        return _to_json({name: json.loads(_text_of(one)) for name, one in arguments.items()})


def _text_of(value: object) -> str:
    try:
        return _in_order(value)  # Keys of several types can't be sorted.
    except (RecursionError, TypeError, ValueError):  # It contains itself.
        return _in_order(f"<{type(value).__name__}>")


def digest(*parts: str) -> str:
    return hashlib.blake2b("\0".join(parts).encode(errors="surrogatepass"), digest_size=10).hexdigest()


def shown(text: str, is_whole: bool = False) -> Mapping[str, Any] | str:
    """From what `as_text` gives."""
    if is_whole or len(text) <= SHOWN_CHARS_MAX:
        arguments: Mapping[str, Any] = json.loads(text)
        return arguments
    return cut(text)


def cut(text: str) -> str:
    return (
        text if len(text) <= SHOWN_CHARS_MAX else f"{text[:SHOWN_CHARS_MAX]}… [of {len(text):,} characters]"
    )
