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
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import pydantic

SHOWN_CHARS_MAX = 2000
_SIMPLE = frozenset({str, int})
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


def _without_defaults(value: object) -> Any:
    """So that a class can gain a field."""
    plain = _stand_in(value)
    if isinstance(value, pydantic.BaseModel):
        defaults = {name: one.default for name, one in type(value).model_fields.items()}
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        defaults = {one.name: one.default for one in dataclasses.fields(value)}
    else:
        return plain
    return {name: one for name, one in plain.items() if not _is_same(one, defaults.get(name, ...))}


def _is_same(value: object, default: object) -> bool:
    return value is default or (
        type(value) is type(default) in (str, int, float, list, dict, tuple) and value == default
    )


_to_json = json.JSONEncoder(default=_stand_in, skipkeys=True, separators=(",", ":"), sort_keys=True).encode
_lasting = json.JSONEncoder(
    default=_without_defaults, skipkeys=True, separators=(",", ":"), sort_keys=True
).encode
_in_order = json.JSONEncoder(default=_stand_in, skipkeys=True, separators=(",", ":")).encode


def as_text(arguments: Mapping[str, Any]) -> str:
    try:
        return _to_json(arguments)
    except (RecursionError, TypeError, ValueError):
        return _to_json({name: json.loads(_text_of(one)) for name, one in arguments.items()})


def of_arguments(given: Sequence[Any], named: Mapping[str, Any]) -> str:
    """As the caller wrote them, so that the function may rename its parameters."""
    try:
        if not named and _SIMPLE.issuperset(map(type, given)):  # The same text, in half the time.
            return f"[[{','.join([str(one) if type(one) is int else _to_json(one) for one in given])}],{{}}]"
        return _lasting((given, named))
    except (RecursionError, TypeError, ValueError):
        return as_text({**{str(place): one for place, one in enumerate(given)}, **named})


def of_function(function: Callable[..., Any]) -> tuple[str, str]:
    """What tells it from others of its name, and for a lambda the plain values that it has closed over."""
    owner = getattr(function, "__self__", None)
    if owner is not None and not isinstance(owner, ModuleType):
        return (owner if isinstance(owner, type) else type(owner)).__name__, ""
    if type(function) is not FunctionType or function.__name__ != "<lambda>":
        return "", ""
    code, held = function.__code__, list(function.__defaults__ or ())
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It has no value yet.
            held.append(cell.cell_contents)
    constants = sorted({one for one in code.co_consts if type(one) is str})
    names = ", ".join(sorted({*code.co_names, *code.co_freevars}))
    return names, of_arguments([*constants, *(one for one in held if type(one) in (str, int, float))], {})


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
