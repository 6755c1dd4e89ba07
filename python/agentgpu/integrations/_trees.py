"""The user's values as JSON that names their classes, for where there is no type hint."""

import dataclasses
import datetime
import decimal
import enum
import pathlib
import uuid
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import pydantic

from agentgpu._flows import classes, values
from agentgpu.errors import InvalidError, RunError
from agentgpu.integrations import _plain

SCALARS = frozenset({str, int, float, bool, type(None)})
_SEQUENCES: dict[str, type] = {one.__name__: one for one in (tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {one.__name__: one for one in (dict, OrderedDict, Counter)}
_FACTORIES: dict[str, Any] = {one.__name__: one for one in (list, dict, set, int, float, str)}
_TEXTS: dict[str, type] = {
    one.__name__: one
    for one in (
        bytes, datetime.date, datetime.datetime, datetime.time, datetime.timedelta, decimal.Decimal,
        type(pathlib.Path()), uuid.UUID,
    )
}  # fmt: skip
_TEXT_MODULES = "ipaddress", "fractions", "zoneinfo", "pydantic.networks"
"""Pydantic has a text for their classes."""


class UnstorableError(Exception):
    def __init__(self, value: object) -> None:
        self.value = value


def _refuse(value: Any) -> Any:
    raise UnstorableError(value)


class _Writer:
    def __init__(self, place_of: Callable[[object], Any], takes_plain: bool, takes_private: bool) -> None:
        self._place_of, self._takes_plain, self._takes_private = place_of, takes_plain, takes_private
        self._open: set[int] = set()

    def write(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if id(value) in self._open:  # It contains itself.
            return self._handle(value)
        self._open.add(id(value))
        try:
            return self._write(value)
        finally:
            self._open.remove(id(value))

    def _write(self, value: Any) -> Any:
        kind = type(value)
        name = kind.__name__
        if kind is list:
            return self._all(value)
        if _SEQUENCES.get(name) is kind:  # A set's order differs from process to process.
            return {name: self._all(value) if kind is tuple else sorted(self._all(value), key=repr)}
        if _MAPPINGS.get(name) is kind:
            return {name: self._pairs(value)}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {name: self._pairs(value), "of": value.default_factory.__name__}
        if kind is deque:
            return {name: self._all(value), "of": value.maxlen}
        if _TEXTS.get(name) is kind:
            return {name: values.adapter(kind).dump_json(value).decode()}
        if isinstance(value, enum.Enum):
            return {"member": self.write(value.value), "class": classes.path_of(kind)}
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return {"row": self._all(value), "class": classes.path_of(kind)}
        if is_record(value):
            if not self._can_copy(value):
                return self._handle(value)  # It may only have moved.
            fields = self._fields(value)
            given = {"given": sorted(value.model_fields_set)} if isinstance(value, pydantic.BaseModel) else {}
            return {"fields": fields, "class": classes.path_of(kind), **given}
        if kind.__module__ in _TEXT_MODULES and "@" not in str(value):  # An address may have a password.
            with suppress(InvalidError):
                return {"text": values.dump("", value, lambda: kind), "class": classes.path_of(kind)}
        try:
            return self._handle(value)
        except UnstorableError:
            if not self._takes_plain or not is_plain(value) or _plain.has_secret(fields_of(value)):
                raise
            if not self._can_copy(value):
                raise
        return {"object": self._fields(value), "class": classes.path_of(kind)}

    def _fields(self, value: object) -> dict[str, Any]:
        left_out = self._left_out_of(value)
        return {name: self.write(one) for name, one in fields_of(value).items() if name not in left_out}

    def _can_copy(self, value: object) -> bool:
        return all(_has_default(type(value), name) for name in self._left_out_of(value))

    def _left_out_of(self, value: object) -> list[str]:
        fields = {} if self._takes_private else fields_of(value)
        return [name for name, one in fields.items() if is_private(name) and may_be_secret((), {name: one})]

    def _all(self, items: Iterable[Any]) -> list[Any]:
        return [self.write(one) for one in list(items)]  # A tool's thread may be changing it.

    def _pairs(self, mapping: Any) -> list[Any]:
        return [[self.write(key), self.write(one)] for key, one in list(mapping.items())]

    def _handle(self, value: object) -> Any:
        return {"handle": self._place_of(value)}


def write(value: Any, place_of: Callable[[object], Any] = _refuse, takes_plain: bool = False) -> Any:
    """What has no JSON form, such as a connection or a secret, is a handle: only its place is written.

    With `takes_plain`, an object of a plain class that has no place is written field by field.
    A private field that may hold a secret is left out.
    """
    return _Writer(place_of, takes_plain, takes_private=False).write(value)


def whole(value: Any, takes_private: bool = True) -> list[Any] | None:
    """A list of the value's one tree, or None if it has a handle."""
    try:
        return [_Writer(_refuse, False, takes_private).write(value)]
    except UnstorableError:
        return None


def read(tree: Any, find: Callable[[Any], object] = _refuse) -> Any:
    """`find` gives the handle in a place."""
    if type(tree) is list:
        return [read(one, find) for one in tree]
    if type(tree) is not dict:
        return tree
    if "class" in tree:
        return _instance(tree, find)
    name = next(one for one in tree if one != "of")
    if name == "handle":
        return find(read(tree[name]))
    if name in _TEXTS:
        return values.adapter(_TEXTS[name]).validate_json(tree[name])
    parts = read(tree[name], find)
    if name == "deque":
        return deque(parts, tree["of"])
    if name == "defaultdict":
        return defaultdict(_FACTORIES[tree["of"]], parts)
    return _SEQUENCES[name](parts) if name in _SEQUENCES else _MAPPINGS[name](dict(parts))


def is_private(name: object) -> bool:
    return isinstance(name, str) and name.startswith("_")


def may_be_secret(names: Iterable[object], parts: dict[str, Any]) -> bool:
    """Of these parts of a private field, which those names lead to."""
    return any(map(_plain.may_name_secret, names)) or not _holds_only_data(parts, _plain.may_name_secret)


def _has_default(kind: type, name: str) -> bool:
    if issubclass(kind, pydantic.BaseModel):
        return name in kind.__private_attributes__
    if (field := getattr(kind, "__dataclass_fields__", {}).get(name)) is not None:
        if field.compare and kind.__hash__ not in (None, object.__hash__):  # As a key, it would be another.
            return False
        return field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
    return hasattr(kind, name) and type(getattr(kind, name)) is not MemberDescriptorType


def is_record(value: object) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, pydantic.BaseModel) or type(value) is SimpleNamespace


def is_plain(value: Any) -> bool:
    """It is of a plain class, and holds data. A library's object, or a mapping, must show that it does."""
    kind: type = type(value)  # A proxy's `__class__` may run code.
    if (origin := _plain.origin_of(kind)) is None:
        return False
    if origin == "own" and not isinstance(value, Mapping):
        return True
    fields = fields_of(value)
    if origin != "own" and (_plain.has_secret(fields) or all(map(is_private, fields))):
        return False
    if origin != "doubtful" and all(map(_may_be_data, fields.values())):
        return True
    return _holds_only_data(value)


def _holds_only_data(value: Any, is_secret: Callable[[object], bool] = _plain.names_secret) -> bool:
    """Nothing in it is a handle or a secret. Those are seldom deep, so this goes level by level."""
    due, seen = [value], {id(value)}
    for one in due:
        kind: Any = type(one)
        if issubclass(kind, list | tuple | set | frozenset | deque):
            parts, named = list(one), dict(zip(getattr(kind, "_fields", ()), one, strict=False))
        elif issubclass(kind, dict):
            named = dict(one)
            parts = [*named, *named.values()]
        elif is_record(one) or (_plain.origin_of(kind) and not _plain.is_named_as_handle(kind)):
            named = fields_of(one)
            parts = [*named.values()]
        elif whole(one) is None:
            return False
        else:
            continue
        if _plain.has_secret(named) or any(map(is_secret, named)):
            return False
        new = {id(part): part for part in parts if type(part) not in SCALARS and id(part) not in seen}
        seen.update(new)
        due += new.values()
    return True


def _may_be_data(value: Any) -> bool:
    if type(value) in SCALARS or isinstance(value, list | tuple | dict | set | deque) or is_record(value):
        return True
    kind: type = type(value)
    return _plain.origin_of(kind) in ("own", "installed") or whole(value) is not None


def fields_of(value: Any) -> dict[str, Any]:
    """Its attributes, wherever its class keeps them."""
    if isinstance(value, pydantic.BaseModel):
        return {**vars(value), **(value.model_extra or {}), **(value.__pydantic_private__ or {})}
    fields = dict(getattr(value, "__dict__", ()))
    fields.pop("__orig_class__", None)
    for name in _slots_of(value.__class__):
        if hasattr(value, name):
            fields[name] = getattr(value, name)
    return fields


def has_only_dict(value: Any) -> bool:
    """Its fields are those of `vars`."""
    if isinstance(value, pydantic.BaseModel):
        return value.__pydantic_extra__ is None and value.__pydantic_private__ is None
    if isinstance(value, Collection) or _slots_of(value.__class__):
        return False
    return hasattr(value, "__dict__") and "__orig_class__" not in vars(value)


@lru_cache(256)
def _slots_of(kind: type) -> list[str]:
    members = (one for base in kind.__mro__ if "__slots__" in vars(base) for one in vars(base).items())
    return [name for name, one in members if type(one) is MemberDescriptorType and not name.startswith("__")]


def set_field(value: Any, name: str, field: Any) -> None:
    """No validator runs again, and a frozen class does not object."""
    if isinstance(value, pydantic.BaseModel):
        if name in type(value).model_fields:
            value.model_fields_set.add(name)
        elif name in value.__private_attributes__ or value.model_extra is not None:
            return setattr(value, name, field)
    return object.__setattr__(value, name, field)


def _instance(tree: Any, find: Callable[[Any], object]) -> Any:
    kind = classes.find(object, tree["class"], exactly=True)
    if kind is None:
        raise RunError(f"a stored value is a {tree['class'][-1][1]}, and no such class is imported")
    if "text" in tree:
        return values.load(tree["text"], lambda: kind)
    if "member" in tree and issubclass(kind, enum.Enum):
        return kind(read(tree["member"], find))
    if "row" in tree and issubclass(kind, tuple):
        return tuple.__new__(kind, read(tree["row"], find))
    fields = {name: read(one, find) for name, one in tree.get("fields", tree.get("object", {})).items()}
    if issubclass(kind, pydantic.BaseModel):
        private = {name: fields.pop(name) for name in kind.__private_attributes__ if name in fields}
        value, fields = kind.model_construct(set(tree["given"]), **fields), private
    elif kind is SimpleNamespace:
        value = SimpleNamespace()
    elif hasattr(kind, "__dataclass_fields__"):
        value = object.__new__(kind)
        for new in dataclasses.fields(kind):  # The class may have gained them since.
            if new.name not in fields and new.default_factory is not dataclasses.MISSING:
                fields[new.name] = new.default_factory()
            elif new.name not in fields and new.default is not dataclasses.MISSING:
                fields[new.name] = new.default
    elif "object" in tree and _plain.origin_of(kind):
        value = object.__new__(kind)
    else:
        raise RunError(f"a stored value is a {kind.__name__}, which is now another kind of class")
    for name, one in fields.items():
        set_field(value, name, one)
    return value
