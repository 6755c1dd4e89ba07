"""Takes the user's models, dataclasses and enums apart, and builds them again with their own classes.

LangGraph's serializer gives a dict or None, and no error, for a class that it can't import or may not load.
"""

import dataclasses
import importlib
import sys
import typing
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from pydantic import BaseModel

from agentgpu._flows import classes
from agentgpu._flows.calls import UnfitError

_LIBRARIES = "langgraph", "langchain", "langchain_core"


def is_typed(kind: Any) -> bool:
    """Whether the class has fields, or members, that its instances can be built from."""
    return isinstance(kind, type) and (
        issubclass(kind, BaseModel | Enum) or dataclasses.is_dataclass(kind) or _is_named_tuple(kind)
    )


def is_the_users(kind: Any) -> bool:
    return is_typed(kind) and kind.__module__.partition(".")[0] not in _LIBRARIES


def fields_of(value: Any) -> dict[str, Any]:
    if isinstance(value, Enum):
        return {"value": value.value}
    if isinstance(value, BaseModel):
        names = {name for name, one in type(value).model_fields.items() if not one.exclude}
        return {name: one for name, one in vars(value).items() if name in names} | (value.model_extra or {})
    if dataclasses.is_dataclass(value):
        return {one.name: getattr(value, one.name) for one in dataclasses.fields(value)}
    return dict(value._asdict())


def build(kind: Any, fields: dict[str, Any]) -> Any:
    """Validators have had their say, and might change a value again."""
    try:
        if issubclass(kind, BaseModel):
            needed = {
                name for name, one in kind.model_fields.items() if one.is_required() and not one.exclude
            }
            if missing := needed - fields.keys():
                raise TypeError(f"it has no {min(missing)!r}")
            return kind.model_construct(**fields)
        if not dataclasses.is_dataclass(kind):
            return kind(**fields)
        known = [one for one in dataclasses.fields(kind) if one.name in fields]
        value = typing.cast(Any, kind)(**{one.name: fields[one.name] for one in known if one.init})
    except (TypeError, ValueError) as error:
        raise UnfitError(f"a stored {kind.__name__} does not fit that class as it is now: {error}") from error
    for one in known:
        object.__setattr__(value, one.name, fields[one.name])
    return value


def find(path: classes.Path, serde: SerializerProtocol) -> Any:
    module, name = path[-1]
    if module not in sys.modules and _may_load((module, name), serde):
        with suppress(ImportError):
            importlib.import_module(module)
    kind = getattr(sys.modules.get(module), name, None) or classes.find(object, path, exactly=True)
    if not is_typed(kind):
        raise UnfitError(f"a stored value is a {module}.{name}, and this process has no such class")
    if reason := refusal(kind, serde):
        raise UnfitError(reason)
    return kind


def refusal(kind: type, serde: SerializerProtocol) -> str | None:
    if _may_load(kind, serde):
        return None
    return (
        f"LangGraph's strict MessagePack doesn't allow a stored {kind.__name__} to be loaded; "
        f"give Durable `classes=[{kind.__name__}]`"
    )


def for_fields(kind: type, serde: SerializerProtocol) -> SerializerProtocol:
    """A class that is allowed brings those that its annotations name."""
    return serde.with_msgpack_allowlist(_named_by(kind)) if isinstance(serde, JsonPlusSerializer) else serde


def classes_in(annotation: Any) -> list[type]:
    inner = [kind for one in typing.get_args(annotation) for kind in classes_in(one)]
    kind = type(annotation) if isinstance(annotation, Enum) else typing.get_origin(annotation) or annotation
    return [kind, *inner] if is_the_users(kind) else inner


@lru_cache(1024)
def _named_by(kind: type) -> list[type]:
    if issubclass(kind, BaseModel):
        return [inner for one in kind.model_fields.values() for inner in classes_in(one.annotation)]
    with suppress(NameError, TypeError):  # An annotation that is only text allows nothing.
        return [inner for one in typing.get_type_hints(kind).values() for inner in classes_in(one)]
    return []


def _may_load(kind: type | tuple[str, str], serde: SerializerProtocol) -> bool:
    return not isinstance(serde, JsonPlusSerializer) or serde.with_msgpack_allowlist([kind]) is serde


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_asdict")
