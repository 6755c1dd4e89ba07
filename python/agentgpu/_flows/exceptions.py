"""A step's exception as JSON, and a copy of it from that. The copy is the same in every process."""

import json
from contextlib import suppress
from typing import Any

import pydantic_core

from agentgpu._flows import classes, values
from agentgpu._storage.records import Record

_TEXT_CHARS_MAX = 100_000
_DEPTH_MAX = 8


def dump(error: BaseException, depth: int = 0) -> Record:
    record: Record = {"class": classes.path_of(type(error)), "text": _text(error)}
    with suppress(Exception):  # Its class is the user's.
        if isinstance(error, pydantic_core.ValidationError):
            record |= {"title": error.title, "errors": json.loads(error.json(include_context=False))}
        elif isinstance(error, BaseExceptionGroup):
            parts = [dump(one, depth + 1) for one in error.exceptions] if depth < _DEPTH_MAX else []
            record |= {"message": error.message, "parts": parts}
        else:
            arguments: Any = _builtin_base(type(error)).__reduce__(error)[1]
            record["args"] = [_dump_part(one) or {"text": _text(one)} for one in arguments]
            fields = {name: _dump_part(one) for name, one in vars(error).items()}
            record["fields"] = {name: one for name, one in fields.items() if one is not None}
    return record


def load(record: Record, kind: type | None = None) -> Exception:
    """`kind` is its class, if that is at hand. One that is no `Exception` comes back as a `RuntimeError`."""
    kind = kind or classes.find(Exception, record["class"])
    if kind is None or not issubclass(kind, Exception) or kind is StopIteration:
        return RuntimeError(f"{record['class'][-1][1]}: {record['text']}".removesuffix(": "))
    for one in kind.__mro__:
        with suppress(Exception):
            return _build(one, record)
    return Exception(record["text"])


def _build(kind: Any, record: Record) -> Exception:
    if kind is pydantic_core.ValidationError:
        lines: list[Any] = [
            {"type": pydantic_core.PydanticCustomError(one["type"], one["msg"]), "loc": tuple(one["loc"])}
            | {"input": one["input"]}
            for one in record["errors"]
        ]
        return pydantic_core.ValidationError.from_exception_data(record["title"], lines)
    arguments = [values.load(one) for one in record["args"]] if "args" in record else [record["text"]]
    if "parts" in record:
        arguments = [record["message"], [load(one) for one in record["parts"]]]
    error = _make(kind, arguments, record)
    if _text(error) == record["text"]:
        return error
    # Its `__str__` needs what could not be stored.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return _make(type(kind.__name__, (kind,), names | {"__str__": _fixed(record["text"])}), arguments, record)


def _make(kind: Any, arguments: list[Any], record: Record) -> Exception:
    """Its own constructor may take anything."""
    base = _builtin_base(kind)
    error: Exception = base.__new__(kind, *arguments)
    assert isinstance(error, Exception)
    base.__init__(error, *arguments)
    vars(error).update({name: values.load(one) for name, one in record.get("fields", {}).items()})
    return error


def _fixed(text: str) -> Any:
    return lambda _: text


def _builtin_base(kind: type) -> Any:
    return next(one for one in kind.__mro__ if one.__module__ == "builtins")


def _dump_part(value: Any) -> Record | None:
    with suppress(Exception):
        return values.dump("", value)
    return None


def _text(value: object) -> str:
    try:
        return str(value)[:_TEXT_CHARS_MAX]
    except Exception:
        return type(value).__name__
